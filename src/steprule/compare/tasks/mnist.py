"""The Nadam paper's image task, reconstructed: two convolutions and a dense layer on MNIST."""

from functools import partial
from typing import NamedTuple

from steprule.compare import datasets
from steprule.compare.running.trial import Trial
from steprule.compare.tasks import Task
from steprule.extras import needs_extra

with needs_extra("torch"):
    import torch
    from torch import nn

BATCH = 64
HELD_OUT = 5000


class Size(NamedTuple):
    first: int
    second: int
    dense: int
    reports: int


SIZES = {"reduced": Size(8, 16, 128, reports=4), "full": Size(32, 64, 512, reports=20)}


def prepare(size: str, folder: datasets.Folder) -> Task:
    (images, labels), test = datasets.mnist(folder)
    training = datasets.Images(images[:-HELD_OUT], labels[:-HELD_OUT])
    return partial(train, SIZES[size], training, datasets.Images(images[-HELD_OUT:], labels[-HELD_OUT:]), test)


def network(size: Size) -> nn.Module:
    # Pooling and ReLU commute, and pooling first is cheaper.
    return nn.Sequential(
        *(nn.Conv2d(1, size.first, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(size.first, size.second, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(7 * 7 * size.second, size.dense), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(size.dense, 10),
    ).to(memory_format=torch.channels_last)


def train(
    size: Size, training: datasets.Images, validation: datasets.Images, test: datasets.Images, trial: Trial
) -> None:
    torch.manual_seed(trial.seeds.weights)
    model = network(size)
    optimizer = trial.optimizer.torch(model.parameters())
    torch.manual_seed(trial.seeds.dropout)
    images, labels = map(torch.from_numpy, training)
    for step, batch in trial.batches(len(labels), BATCH):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(_scaled(images[batch])), labels[batch])
        trial.report(step, train_loss=loss)
        loss.backward()
        optimizer.step()
        if trial.due(step, size.reports if trial.final else 1):
            trial.report(step, **evaluate(model, validation, "val"))
    if trial.final:
        trial.report(trial.steps, **evaluate(model, test, "test"))


@torch.no_grad()
def evaluate(model: nn.Module, examples: datasets.Images, split: str) -> dict[str, torch.Tensor]:
    images, labels = map(torch.from_numpy, examples)
    model.eval()
    logits = torch.cat([model(_scaled(batch)) for batch in images.split(100)])
    model.train()
    return {
        f"{split}_loss": nn.functional.cross_entropy(logits, labels),
        f"{split}_error": (logits.argmax(dim=1) != labels).double().mean(),
    }


def _scaled(images: torch.Tensor) -> torch.Tensor:
    return images.unsqueeze(1) / 255 - 0.5
