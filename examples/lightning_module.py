"""steprule's NAdam under Lightning, with mixed precision, clipping and checkpoints."""

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_language_model import BATCH, SAVE_EVERY, STEPS, make_model, make_text, parse_arguments
from torch.utils.data import DataLoader

import steprule.torch as optim


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = make_model()

    def training_step(self, batch):
        loss = self.network(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = optim.NAdam(self.parameters(), lr=1e-2)
        schedule = optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(folder, resume=None):
    saver = ModelCheckpoint(folder, "checkpoint-{step}", auto_insert_metric_name=False, save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        max_epochs=STEPS // SAVE_EVERY,
        callbacks=saver,
        logger=False,
    )
    model = LanguageModel()
    trainer.fit(model, DataLoader(make_text(), BATCH), ckpt_path=resume)
    return model.network, trainer.optimizers[0]


if __name__ == "__main__":
    _, optimizer = train(**vars(parse_arguments(__doc__)))
    print(optimizer.explain())
