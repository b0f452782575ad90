"""A Lightning task with a tuned warm-up: steprule compare compare_lightning.py:task --steps 300 --tune warmup=1:100"""

import logging

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
pixels = pixels.float() / 16
training, validation = TensorDataset(pixels[:1400], labels[:1400]), (pixels[1400:], labels[1400:])


class Classifier(lightning.LightningModule):
    def __init__(self, trial):
        super().__init__()
        self.trial = trial
        self.network = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))

    def loss(self, x, y):
        return torch.nn.functional.cross_entropy(self.network(x.to(self.device)), y.to(self.device))

    def training_step(self, batch):
        return self.loss(*batch)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        if self.trial.due(self.global_step):
            self.trial.report(self.global_step, val_loss=self.loss(*validation))

    def configure_optimizers(self):
        optimizer = self.trial.optimizer.torch(self.parameters())
        warmup, steps = self.trial.settings["warmup"], self.trial.steps
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / warmup, 1 - done / steps))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def task(trial):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(trial.seeds.weights)
    batches = [batch.tolist() for _, batch in trial.batches(len(training), size=32)]
    # Barebones turns off logs, checkpoints and the progress bar, which hundreds of runs would only fight over.
    trainer = lightning.Trainer(max_steps=trial.steps, devices=1, barebones=True)
    trainer.fit(Classifier(trial), DataLoader(training, batch_sampler=batches))
