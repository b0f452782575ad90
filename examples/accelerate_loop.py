"""steprule's NAdam in a loop of your own under Accelerate, with mixed precision, clipping and checkpoints."""

from accelerate import Accelerator
from tiny_language_model import BATCH, STEPS, make_model, make_text, parse_arguments
from torch.utils.data import DataLoader

import steprule.torch as optim


def train(folder, resume=None):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    model = make_model()
    # The optimizer clips inside its step, so the loop needs no accelerator.clip_grad_norm_.
    optimizer = optim.NAdam(model.parameters(), lr=1e-2, max_grad_norm=1.0)
    schedule = optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, STEPS)
    model, loader, wrapped = accelerator.prepare(model, DataLoader(make_text(), BATCH), optimizer)
    accelerator.register_for_checkpointing(schedule)
    if resume:
        accelerator.load_state(resume)
    while schedule.last_epoch < STEPS:
        for batch in loader:
            loss = model(**batch).loss
            accelerator.backward(loss)
            wrapped.step()
            wrapped.zero_grad()
            schedule.step()
        accelerator.print(f"step {schedule.last_epoch}: loss {loss:.3f}, gradient norm {optimizer.grad_norm:.3f}")
        accelerator.save_state(folder / f"checkpoint-{schedule.last_epoch}")
    return model, optimizer


if __name__ == "__main__":
    _, optimizer = train(**vars(parse_arguments(__doc__)))
    print(optimizer.explain())
