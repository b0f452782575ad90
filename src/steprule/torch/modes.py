"""Puts torch's global modes aside while the optimizer works on weights and state."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import torch
from torch.nn.parameter import is_lazy

from steprule.engine.inputs import Group
from steprule.torch.dispatch import outside_compiler
from steprule.torch.gathered import drop_gathered_copies


def all_params(groups: Iterable[Group]) -> list[torch.Tensor]:
    return [param for group in groups for param in group["params"]]


def must_leave_inference(params: Iterable[torch.Tensor]) -> bool:
    """What is made in inference mode can never change outside it. That is no loss if the weights were made there."""
    return torch.is_inference_mode_enabled() and not any(not is_lazy(each) and each.is_inference() for each in params)


@contextmanager
def without_autograd(params: Iterable[torch.Tensor]) -> Iterator[None]:
    # Leaving inference mode switches gradients on.
    with torch.inference_mode(False) if must_leave_inference(params) else nullcontext(), torch.no_grad():
        yield


def between_steps[Method: Callable[..., Any]](method: Method) -> Method:
    """For an optimizer's method that reads or makes state."""

    @outside_compiler
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        with without_autograd(all_params(self.param_groups)):
            return method(self, *args, **kwargs)

    return cast(Method, wrapper)


@contextmanager
def replacing_weights(params: list[torch.Tensor]) -> Iterator[None]:
    """FSDP2 and autocast each keep copies of weights, and would go on using them."""
    with without_autograd(params):
        drop_gathered_copies(params)
        try:
            yield
        finally:
            torch.clear_autocast_cache()
