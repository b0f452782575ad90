"""Builds our optimizers and torch's on equal parameters, for the suites that run on torch."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from steprule.bench.shapes import Shapes
from steprule.bench.timing import OURS, Call, wall_time
from steprule.extras import needs_extra

with needs_extra("torch"):
    import torch

import steprule.torch

Builder = Callable[[Any], Any]


def parameters(shapes: Shapes, device: str = "cpu", dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    """Each with a gradient."""
    params = [torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param).uniform_(-1e-2, 1e-2)
    return params


def builders(name: str, without: Iterable[str] = (), **settings: Any) -> dict[str, Builder]:
    """Ours, and torch's in each of its eager modes. SGD has momentum unless told otherwise."""
    settings = {"momentum": 0.9, **settings} if name == "SGD" else settings
    theirs = getattr(torch.optim, name)
    modes: dict[str, dict[str, bool]] = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
    if "fused" in inspect.signature(theirs).parameters:
        modes["fused"] = {"fused": True}

    def builder(cls: Any, mode: dict[str, bool]) -> Builder:
        return lambda params: cls(params, **settings, **mode)

    peers = {mode: builder(theirs, flags) for mode, flags in modes.items() if mode not in without}
    return {OURS: builder(getattr(steprule.torch, name), {}), **peers}


def arrays_of(optimizer: Any) -> list[list[torch.Tensor]]:
    """For each parameter: its gradient, its weight and its state."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [[param.grad, param, *(x for x in optimizer.state.get(param, {}).values() if x.ndim)] for param in params]


def bytes_moved(optimizer: Any) -> int:
    """A gradient is read. Everything else is read and written."""
    return sum(grad.nbytes + 2 * sum(array.nbytes for array in rest) for grad, *rest in arrays_of(optimizer))


def clock_for(device: str) -> Callable[[Call], float]:
    return wall_time if device == "cpu" else _cuda_time


def _cuda_time(call: Call) -> float:
    """From an idle device until it is idle again, so that time spent in Python counts too."""
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    began.record()
    call()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000
