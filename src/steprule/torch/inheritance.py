"""Lets our classes derive from torch's, for `isinstance`, with neither side's behaviour lost in silence."""

from typing import TYPE_CHECKING, Any

import torch

from steprule.torch.optimizer import RuleOptimizer

# torch's step calls these, and ours does not.
_NEVER_CALLED = (
    "_init_group",
    "_optimizer_step_code",
    "_accelerator_graph_capture_health_check",
    "_cuda_graph_capture_health_check",
    "profile_hook_step",
)


class _PastTorchsAlgorithm(torch.optim.Optimizer):
    """Stands between RuleOptimizer and a class such as torch.optim.Adam, and takes `super()` past the latter.

    Its constructor knows none of our settings, and its `__setstate__` would rewrite our state and groups.
    """

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._next_base().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._next_base().__setstate__(state)

    def _next_base(self) -> Any:
        """torch.optim.Optimizer, or a user's mixin that derives from it."""
        algorithms = [base for base in type(self).__mro__ if _is_algorithm(base)]
        last: Any = algorithms[-1] if algorithms else _PastTorchsAlgorithm
        return super(last, self)


class DropIn(RuleOptimizer, _PastTorchsAlgorithm):
    """The base of every class. List it before torch's: `class Adam(constructors.Adam, DropIn, torch.optim.Adam)`."""

    _step_supports_amp_scaling: bool

    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        if isinstance(given.get("lr"), dict):
            raise _bypassed(type(self))
        _refuse_ignored_overrides(type(self))
        super()._configure(params, given)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not hasattr(self, "_engine"):
            raise _bypassed(type(self))
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _refuse_ignored_overrides(type(self))
        super().__setstate__(state)

    # A type checker that saw this would accept any misspelt attribute.
    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name in _NEVER_CALLED:
                raise _ignored(f"This {type(self).__name__}", name)
            super().__setattr__(name, value)


def _is_algorithm(cls: type) -> bool:
    """Whether this is torch's own Adam, SGD or the like."""
    return cls.__module__.startswith("torch.optim") and cls is not torch.optim.Optimizer


def _refuse_ignored_overrides(cls: type) -> None:
    bases = [base for base in cls.__mro__ if base is not torch.optim.Optimizer and not _is_algorithm(base)]
    for base in bases:
        for name in _NEVER_CALLED:
            if name in vars(base):
                raise _ignored(base.__name__, name)
    for base in bases[bases.index(_PastTorchsAlgorithm) + 1 :]:
        if any(map(_is_algorithm, base.__mro__)):
            raise TypeError(
                f"{base.__name__}'s step and __init__ would never run: "
                f"list it before steprule's class in the bases of {cls.__name__}"
            )


def _bypassed(cls: type) -> TypeError:
    return TypeError(
        f"{cls.__name__} was given a dict of defaults in the manner of Optimizer.__init__, which skips steprule's "
        "set-up. Call super().__init__(params, lr=..., ...), then add settings of your own to defaults and the groups"
    )


def _ignored(owner: str, method: str) -> TypeError:
    return TypeError(
        f"{owner} overrides {method}, which steprule's step never calls. Move that code into an override of step "
        "or into register_step_pre_hook, where it may also fill in self.state, or use torch.optim's class"
    )
