"""Builds our optimizers and torch's on equal parameters, for the suites that run on torch."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from steprule.bench.shapes import Shapes
from steprule.bench.timing import OURS, Call, wall_time
from steprule.extras import needs_extra

with needs_extra("torch"):
    import torch

import steprule.torch

Builder = Callable[[Any], Any]

_MODES = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}
# For optimizers that torch lacks: a label, a module, a class, and the settings under which it does our work.
_OTHER_PEERS: dict[str, list[tuple[str, str, str, dict[str, Any]]]] = {
    "Lamb": [
        ("timm", "timm.optim", "Lamb", {"max_grad_norm": None, "foreach": False}),
        ("timm foreach", "timm.optim", "Lamb", {"max_grad_norm": None, "foreach": True}),
        ("pytorch_optimizer", "pytorch_optimizer", "Lamb", {"weight_decay": 0.01, "foreach": False}),
        ("pytorch_optimizer foreach", "pytorch_optimizer", "Lamb", {"weight_decay": 0.01, "foreach": True}),
    ],
    "Lion": [
        ("lion_pytorch", "lion_pytorch", "Lion", {}),
        ("pytorch_optimizer", "pytorch_optimizer", "Lion", {"foreach": False}),
        ("pytorch_optimizer foreach", "pytorch_optimizer", "Lion", {"foreach": True}),
    ],
    "ScheduleFreeAdamW": [
        ("schedulefree", "schedulefree", "AdamWScheduleFree", {"foreach": False}),
        ("schedulefree foreach", "schedulefree", "AdamWScheduleFree", {"foreach": True}),
    ],
}


def parameters(shapes: Shapes, device: str = "cpu", dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    """Each with a gradient."""
    params = [torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1).requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param).uniform_(-1e-2, 1e-2)
    return params


def has_peer(name: str) -> bool:
    """SparseAdam needs sparse gradients, which only the storage suite has."""
    return name != "SparseAdam" and len(builders(name)) > 1


def builders(name: str, without: Iterable[str] = (), **settings: Any) -> dict[str, Builder]:
    """Ours, torch's in each of its eager modes, and those of other installed libraries. SGD has momentum."""
    settings = {"momentum": 0.9, **settings} if name == "SGD" else settings
    found: dict[str, Builder] = {OURS: partial(getattr(steprule.torch, name), **settings)}
    if theirs := getattr(torch.optim, name, None):
        arguments = inspect.signature(theirs).parameters
        for mode, flags in _MODES.items():
            if mode == "loop" or flags.keys() <= arguments.keys():
                found[mode] = partial(theirs, **settings, **{key: flags[key] for key in flags.keys() & arguments})
    for label, module, class_name, own in _OTHER_PEERS.get(name, ()):
        if find_spec(module.partition(".")[0]):
            found[label] = partial(_ready_to_step, getattr(import_module(module), class_name), **settings, **own)
    return {label: builder for label, builder in found.items() if label not in without}


def _ready_to_step(cls: Callable[..., Any], params: Any, **settings: Any) -> Any:
    optimizer = cls(params, **settings)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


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
