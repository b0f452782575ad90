"""Unusual models, options and machines, and the calls around the step, each beside torch's best mode."""

import copy
import random
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from steprule.bench.contenders import Builder, builders, parameters, torch
from steprule.bench.contenders import has_peer as has_any_peer
from steprule.bench.shapes import SHAPES, Shapes
from steprule.bench.timing import OURS, Call, Cell, race


def has_peer(name: str) -> bool:
    """Most corners have tensors that are not matrices, which Muon refuses."""
    return name != "Muon" and has_any_peer(name)


def _same(params: list[Any]) -> Any:
    return params


def _changed(change: Callable[[Any], Any]) -> Callable[[list[Any]], list[Any]]:
    def arrange(params: list[Any]) -> list[Any]:
        changed = [change(param.detach()).requires_grad_() for param in params]
        for param in changed:
            param.grad = torch.randn_like(param) * 1e-2
        return changed

    return arrange


def _channels_last(weight: Any) -> Any:
    return weight.contiguous(memory_format=torch.channels_last) if weight.ndim == 4 else weight


def _members(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _new_gradients(optimizer: Any, share: float = 1.0) -> None:
    for param in _members(optimizer):
        param.grad = torch.full_like(param, random.gauss(0, 1e-2)) if random.random() < share else None


def _new_settings(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        group["lr"] = random.uniform(1e-4, 1e-3)
        if "betas" in group:
            group["betas"] = (random.uniform(0.85, 0.95), 0.999)


def _new_weights(optimizer: Any) -> None:
    for param in _members(optimizer):
        param.data = param.data.clamp(-1, 1)


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _busy_cores() -> Iterator[None]:
    spin = "import time\nends = time.time() + 120\nwhile time.time() < ends: pass"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(torch.get_num_threads())]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def _after_a_batch() -> Callable[[Any], Any]:
    data = torch.utils.data.TensorDataset(torch.randn(4096, 784))
    sampler = torch.utils.data.RandomSampler(data, num_samples=10**9)
    batches = iter(torch.utils.data.DataLoader(data, batch_size=64, sampler=sampler, num_workers=2))
    return lambda optimizer: next(batches)


@dataclass
class Corner:
    shapes: Shapes
    arrange: Callable[[list[Any]], Any] = _same
    # Gives the untimed work to do before each step.
    before: Callable[[], Callable[[Any], Any]] | None = None
    surroundings: Callable[[], AbstractContextManager[Any]] = nullcontext
    # torch's fused mode refuses some corners, and is wrong in others.
    without: tuple[str, ...] = ()
    only: str | None = None
    refused_by: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)


_MLP, _MOBILE, _POLICY = SHAPES["mlp"], SHAPES["mobilenet"], SHAPES["policy"]
_CORNERS = {
    "one scalar": Corner([()]),
    "10,000 tiny tensors": Corner([(8,)] * 10_000),
    "one huge, many small": Corner([(4000, 4000), *[(32,)] * 300]),
    "1,000 groups": Corner([(256,)] * 1000, lambda params: [{"params": [param]} for param in params]),
    "200 groups on a schedule": Corner(
        [(256,)] * 200, lambda params: [{"params": [param]} for param in params], lambda: _new_settings
    ),
    "a schedule": Corner(_MLP, before=lambda: _new_settings),
    "a tensor learning rate": Corner(_MLP, without=("foreach",), settings={"lr": torch.tensor(1e-3)}),
    "channels_last": Corner(_MOBILE, _changed(_channels_last)),
    "transposed": Corner(_MLP, _changed(lambda weight: weight.t().contiguous().t())),
    "views with gaps": Corner([(256, 1024)] * 8, _changed(lambda weight: weight[:, :512]), without=("fused",)),
    "every other element": Corner([(256, 1024)] * 8, _changed(lambda weight: weight[:, ::2]), without=("fused",)),
    "four columns of a matrix": Corner([(4096, 64)] * 8, _changed(lambda weight: weight[:, :4]), without=("fused",)),
    "float64": Corner(_MOBILE, _changed(torch.Tensor.double)),
    "complex": Corner(
        _MLP, _changed(lambda weight: weight.to(torch.complex64)), without=("fused",), refused_by=("Adafactor",)
    ),
    "AMSGrad": Corner(_MOBILE, only="Adam", settings={"amsgrad": True}),
    "centered, momentum": Corner(_MOBILE, only="RMSprop", settings={"centered": True, "momentum": 0.9}),
    "no momentum": Corner(_MOBILE, only="SGD", settings={"momentum": 0}),
    "new gradients": Corner(_MOBILE, before=lambda: _new_gradients),
    "half the gradients missing": Corner(
        _MOBILE, before=lambda: partial(_new_gradients, share=0.5), without=("fused",)
    ),
    "weights replaced": Corner(_POLICY, before=lambda: _new_weights),
    "one thread": Corner(_MOBILE, surroundings=_one_thread),
    "a busy machine": Corner(SHAPES["lora"], surroundings=_busy_cores),
    "DataLoader workers": Corner(_MLP, before=_after_a_batch),
}


def cells(optimizers: Sequence[str], shapes: Sequence[str], seconds: float) -> Iterator[Cell]:
    for title, corner in _CORNERS.items():
        for name in [corner.only] if corner.only else optimizers:
            if name in corner.refused_by:
                continue
            without = corner.without if name == "SGD" or "missing" not in title else ()
            makers = builders(name, without, **corner.settings)
            built = {mode: make(corner.arrange(parameters(corner.shapes))) for mode, make in makers.items()}
            work = corner.before() if corner.before else None
            before = {mode: partial(work, optimizer) for mode, optimizer in built.items()} if work else None
            with corner.surroundings():
                times = race({mode: optimizer.step for mode, optimizer in built.items()}, seconds, before)
            yield Cell(name, title, times)
    for name in optimizers:
        calls = {mode: _other_calls(make, loads_a_copy=mode == OURS) for mode, make in builders(name).items()}
        for title in calls[OURS]:
            ahead = {mode: each[title][0] for mode, each in calls.items()}
            yield Cell(name, title, race({mode: each[title][1] for mode, each in calls.items()}, seconds, ahead))


def _other_calls(make: Builder, loads_a_copy: bool) -> dict[str, tuple[Call, Call]]:
    """For each call, what to do ahead of it, and the call itself."""
    params = parameters(_MOBILE)
    optimizer = make(params)
    optimizer.step()
    saved, refill = copy.deepcopy(optimizer.state_dict()), partial(_new_gradients, optimizer)
    return {
        "construction": (list, lambda: make(params)),
        "construction and first step": (list, lambda: make(params).step()),
        "state_dict": (list, optimizer.state_dict),
        "load_state_dict": (list, lambda: optimizer.load_state_dict(saved if loads_a_copy else copy.deepcopy(saved))),
        "zero_grad": (refill, optimizer.zero_grad),
    }
