"""The constructors that steprule.torch and steprule.numpy share. The defaults shown are the torch convention's."""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import Any, ClassVar, Literal, TypedDict, TypeVar, Unpack, cast

from steprule.rules import RULES, Rule

Convention = Literal["torch", "keras", "optax", "keras_legacy", "tf1", "textbook"]
# A tensor in torch, or a schedule in NumPy.
Rate = float | Any
Betas = tuple[Rate, Rate]
Init = TypeVar("Init", bound=Callable[..., None])


class Options(TypedDict, total=False):
    """What every optimizer takes beyond torch's arguments."""

    convention: Convention
    state_dtype: Any
    max_grad_norm: float | None
    max_grad_value: float | None
    accumulate: int
    lazy: bool
    step_in_backward: bool


def _configures(init: Init) -> Init:
    """Passes on only the arguments that the caller gave, so that the convention can fill in the rest."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def configure(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        optimizer, params, options = given.pop("self"), given.pop("params"), given.pop("options", {})
        optimizer._configure(params, {"convention": "torch", **given, **options})

    return cast(Init, configure)


class Custom:
    rule: ClassVar[Rule]
    from_rule_module: ClassVar[str]

    @_configures
    def __init__(self, params: Any, lr: Rate = None, **options: Any) -> None:
        """Takes the rule's settings by name."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time.
        return _blank, (self.from_rule_module, self.rule), self.__getstate__()


class SGD:
    rule: ClassVar[Rule] = RULES["sgd"]

    @_configures
    def __init__(
        self, params: Any, lr: Rate = 1e-3, momentum: float = 0, dampening: float = 0, weight_decay: Rate = 0,
        nesterov: bool = False, *, maximize: bool = False, foreach: bool | None = None, differentiable: bool = False,
        fused: bool | None = None, capturable: bool = False, decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:  # fmt: skip
        """Gradient descent, with classical or Nesterov momentum."""


class Adagrad:
    rule: ClassVar[Rule] = RULES["adagrad"]

    @_configures
    def __init__(
        self, params: Any, lr: Rate = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, foreach: bool | None = None, *,
        maximize: bool = False, differentiable: bool = False, fused: bool | None = None, capturable: bool = False,
        decoupled_weight_decay: bool = False, **options: Unpack[Options],
    ) -> None:  # fmt: skip
        """Divides by the root of the sum of all squared gradients."""


class RMSprop:
    rule: ClassVar[Rule] = RULES["rmsprop"]

    @_configures
    def __init__(
        self, params: Any, lr: Rate = 1e-2, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0,
        momentum: float = 0, centered: bool = False, capturable: bool = False, foreach: bool | None = None,
        maximize: bool = False, differentiable: bool = False, *, fused: bool | None = None,
        decoupled_weight_decay: bool = False, **options: Unpack[Options],
    ) -> None:  # fmt: skip
        """Divides by the root of a moving average of squared gradients."""


class Adam:
    rule: ClassVar[Rule] = RULES["adam"]

    @_configures
    def __init__(
        self, params: Any, lr: Rate = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0,
        amsgrad: bool = False, *, foreach: bool | None = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None, decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:  # fmt: skip
        """RMSprop with momentum, both corrected for starting at zero."""


class AdamW(Adam):
    rule: ClassVar[Rule] = RULES["adamw"]

    @_configures
    def __init__(
        self, params: Any, lr: Rate = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = True, **options: Unpack[Options],
    ) -> None:  # fmt: skip
        """Adam with decoupled weight decay."""


class Adamax:
    rule: ClassVar[Rule] = RULES["adamax"]

    @_configures
    def __init__(
        self, params: Any, lr: Rate = 2e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0,
        foreach: bool | None = None, *, maximize: bool = False, differentiable: bool = False,
        capturable: bool = False, fused: bool | None = None, decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:  # fmt: skip
        """Adam with a decaying maximum in place of the root mean square."""


class _LookAhead:
    @_configures
    def __init__(
        self, params: Any, lr: Rate = 2e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0,
        momentum_decay: float = 4e-3, decoupled_weight_decay: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:  # fmt: skip
        """Nesterov's look-ahead, over Adam's denominator in NAdam and over Adamax's in NAdamax."""


class NAdam(_LookAhead):
    rule: ClassVar[Rule] = RULES["nadam"]


class NAdamax(_LookAhead):
    rule: ClassVar[Rule] = RULES["nadamax"]


class ClassMaker:
    """A front end's `from_rule`, which gives the optimizer class for any rule: `from_rule(LION)(params, lr=1e-4)`."""

    def __init__(self, module: str, base: type, built_in: list[Any]) -> None:
        self._module, self._base, self._classes = module, base, {cls.rule: cls for cls in built_in}

    def __call__(self, rule: Rule) -> Any:
        if rule not in self._classes:
            self._classes[rule] = type(
                rule.name,
                (Custom, self._base),
                {"rule": rule, "__module__": self._module, "from_rule_module": self._module},
            )
        return self._classes[rule]


def _blank(module: str, rule: Rule) -> Any:
    return object.__new__(import_module(module).from_rule(rule))
