"""The step inside a training loop: straight after `backward`, on new gradients, with torch's threads still spinning."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from steprule.bench.contenders import builders, clock_for, torch
from steprule.bench.contenders import has_peer as has_peer
from steprule.bench.timing import Cell, race

nn = torch.nn


def _perceptron() -> Any:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


def _transformer() -> Any:
    return nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)))


_MODELS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "training an MLP": (_perceptron, (64, 784)),
    "training a transformer": (_transformer, (4, 16, 256)),
}


def _backward(model: Any, optimizer: Any, batch: Any) -> None:
    optimizer.zero_grad()
    (model(batch) - torch.rand(())).square().mean().backward()


def cells(optimizers: Sequence[str], shapes: Sequence[str], seconds: float, device: str = "cpu") -> Iterator[Cell]:
    for title, (make_model, batch_shape) in _MODELS.items():
        batch = torch.randn(batch_shape, device=device)
        for name in optimizers:
            steps, before = {}, {}
            for mode, make in builders(name, lr=1e-5).items():
                model = make_model().to(device)
                optimizer = make([param for param in model.parameters() if name != "Muon" or param.ndim == 2])
                steps[mode], before[mode] = optimizer.step, partial(_backward, model, optimizer, batch)
            yield Cell(name, title, race(steps, seconds, before, clock_for(device)))
