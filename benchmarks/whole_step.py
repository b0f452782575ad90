"""What a whole training step gains: forward, backward and the optimizer, beside torch's fastest mode."""

from collections.abc import Callable
from functools import partial

import torch
from figures import RUNS, print_header, print_row, spread
from torch import nn

import steprule.torch as optim
from steprule.bench.timing import race

SECONDS = 1.5


def perceptron() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def transformer() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(512, 8, 2048, dropout=0.0, batch_first=True) for _ in range(4)))


CASES = {
    "an MLP of 0.1M, 64 examples": (perceptron, (64, 784)),
    "a transformer of 13M, 32 tokens": (transformer, (1, 32, 512)),
    "a transformer of 13M, 512 tokens": (transformer, (8, 64, 512)),
}
# Ours, and torch's fastest mode.
PAIRS = {
    "AdamW": (optim.AdamW, partial(torch.optim.AdamW, fused=True)),
    "NAdam": (optim.NAdam, partial(torch.optim.NAdam, foreach=True)),
}


def training_step(model: nn.Module, make: Callable[..., optim.Optimizer], batch: torch.Tensor) -> Callable[[], None]:
    optimizer = make(model.parameters(), lr=1e-5)

    def step() -> None:
        optimizer.zero_grad()
        (model(batch) - torch.rand(())).square().mean().backward()
        optimizer.step()

    return step


def main() -> None:
    print_header(["Training", *PAIRS])
    for title, (make_model, shape) in CASES.items():
        batch, cells = torch.randn(shape), []
        for ours, theirs in PAIRS.values():
            steps = {
                "ours": training_step(make_model(), ours, batch),
                "torch": training_step(make_model(), theirs, batch),
            }
            gains = [times["torch"] / times["ours"] for times in (race(steps, SECONDS) for _ in range(RUNS))]
            cells.append(spread(gains))
        print_row([title, *cells])


if __name__ == "__main__":
    main()
