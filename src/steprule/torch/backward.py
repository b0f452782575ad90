"""Steps each parameter as its gradient arrives, so that the gradients never all exist at once."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from steprule.engine.engine import Engine

_CONFLICTS = {
    "max_grad_norm": (None, "a global norm needs every gradient before the first update"),
    "accumulate": (1, "the sums would take the memory that it saves"),
    "differentiable": (False, "the update would change weights inside the graph that is being differentiated"),
}


def check_backward_settings(group: Mapping[str, Any]) -> None:
    for name, (allowed, reason) in _CONFLICTS.items():
        if group[name] != allowed:
            raise ValueError(f"step_in_backward cannot be combined with {name}: {reason}")
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError("step_in_backward cannot run on several processes: gradients arrive before they are averaged")


def hook_group(optimizer: Any, group_index: int) -> None:
    """A parameter that is frozen now gets its hook too, and the hooks go when the optimizer does."""
    groups = optimizer.param_groups
    first = sum(len(group["params"]) for group in groups[:group_index])
    seen = set()
    for index, param in enumerate(groups[group_index]["params"]):
        if param not in seen and (param.is_floating_point() or param.is_complex()):
            seen.add(param)
            shared = optimizer._engine
            engine = Engine(
                shared.rule, shared.host, optimizer.defaults, (first + index, group_index, index), shared.router
            )
            trainable = param.requires_grad
            hook = _newest[id(param)] = _Hook(optimizer, group_index, engine)
            handle = param.requires_grad_().register_post_accumulate_grad_hook(hook)
            param.requires_grad_(trainable)
            weakref.finalize(optimizer, handle.remove)


# Each hooked parameter's newest hook. An optimizer that has been replaced may live on until it is collected.
_newest: "weakref.WeakValueDictionary[int, _Hook]" = weakref.WeakValueDictionary()


class _Hook:
    def __init__(self, optimizer: Any, group_index: int, engine: Engine) -> None:
        self.optimizer, self.group_index, self.engine = weakref.ref(optimizer), group_index, engine

    def __call__(self, param: torch.Tensor) -> None:
        optimizer = self.optimizer()
        if optimizer is None or param.grad is None or _newest.get(id(param)) is not self:
            return
        group = optimizer.param_groups[self.group_index]
        check_backward_settings(group)
        # The engine checks all the state that it is given, so it gets only this parameter's.
        state = {param: optimizer.state[param]} if param in optimizer.state else {}
        with torch.no_grad():
            self.engine.step([group], [[param]], [param], [param.grad], state)
        optimizer.state.update(state)
        param.grad = None
