"""steprule's NAdam under Hugging Face's Trainer, with mixed precision, clipping and checkpoints."""

from tiny_language_model import BATCH, SAVE_EVERY, STEPS, make_model, make_text, parse_arguments
from transformers import Trainer, TrainingArguments

import steprule.torch as optim


def train(folder, resume=None):
    settings = TrainingArguments(
        folder,
        use_cpu=True,
        bf16=True,
        max_grad_norm=1.0,
        learning_rate=1e-2,
        weight_decay=0.01,
        per_device_train_batch_size=BATCH,
        max_steps=STEPS,
        save_steps=SAVE_EVERY,
        logging_steps=5,
        report_to="none",
    )
    # Trainer makes the parameter groups, but does not pass its learning rate on.
    optimizer = optim.NAdam, {"lr": settings.learning_rate, "decoupled_weight_decay": True}
    trainer = Trainer(make_model(), settings, train_dataset=make_text(), optimizer_cls_and_kwargs=optimizer)
    trainer.train(resume_from_checkpoint=resume)
    # Accelerate wraps the optimizer.
    return trainer.model, trainer.optimizer.optimizer


if __name__ == "__main__":
    _, optimizer = train(**vars(parse_arguments(__doc__)))
    print(optimizer.explain())
