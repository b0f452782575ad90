"""The constructors that steprule.torch and steprule.numpy share. The defaults shown are the torch convention's."""

import functools
import inspect
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, SupportsFloat, TypedDict, TypeVar, Unpack, cast

from steprule import helptext
from steprule.rules import RULES, Rule

if TYPE_CHECKING:
    from typing import Generic
else:

    class Generic:
        """typing's class would clash in the method resolution order with a user's own generic bases."""

        def __class_getitem__(cls, _: object) -> type:
            return cls


# Each front end says what it takes as parameters, and as a learning rate besides a float.
Params = TypeVar("Params")
Rate = TypeVar("Rate")
Base = TypeVar("Base")


class DType(Protocol):
    """A framework's own object, such as `torch.bfloat16`."""

    @property
    def itemsize(self) -> int: ...


Convention = Literal["torch", "keras", "optax", "keras_legacy", "tf1", "textbook"]
StateDType = Literal["float32", "bfloat16", "int8"] | DType | type | None
WeightRounding = Literal["remainder", "stochastic"]
RateAdjustment = Literal["original", "match_rms_adamw", "spectral_unclamped", "off"]
Number = float | SupportsFloat
Betas = tuple[Number, Number]


class Options(TypedDict, total=False):
    """What every optimizer takes beyond torch's arguments."""

    convention: Convention
    state_dtype: StateDType
    weight_rounding: WeightRounding
    max_grad_norm: float | None
    max_grad_value: float | None
    norm_group: object
    accumulate: int
    ema_decay: Number | None
    lazy: bool
    step_in_backward: bool


class RMSpropOptions(Options, total=False):
    velocity: Literal["plain", "lr", "negative_lr"]


def _configures[Init: Callable[..., None]](init: Init) -> Init:
    """Passes on only the arguments that the caller gave, so that the convention can fill in the rest."""
    signature = inspect.signature(init)

    @functools.wraps(init)
    def configure(*args: Any, **kwargs: Any) -> None:
        given = signature.bind(*args, **kwargs).arguments
        optimizer, params, options = given.pop("self"), given.pop("params"), given.pop("options", {})
        optimizer._configure(params, {"convention": "torch", **given, **options})

    return cast(Init, configure)


class Custom(Generic[Params, Rate]):
    """The constructor of the classes that `from_rule` makes. It takes the rule's settings by name."""

    rule: ClassVar[Rule]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate | None = None, *, convention: str = "torch",
        state_dtype: StateDType = None, **options: Any,
    ) -> None: ...  # fmt: skip

    def __reduce_ex__(self, protocol: Any) -> str | tuple[Any, ...]:
        # Pickle cannot find a class that `from_rule` made, but it can find a user's subclass of one.
        if module := vars(type(self)).get("from_rule_module"):
            return blank_optimizer, (module, self.rule), self.__getstate__()
        return super().__reduce_ex__(protocol)


class SGD(Generic[Params, Rate]):
    """Gradient descent, with classical or Nesterov momentum."""

    rule: ClassVar[Rule] = RULES["sgd"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-3, momentum: float = 0, dampening: float = 0,
        weight_decay: Number = 0, nesterov: bool = False, *, maximize: bool = False, foreach: bool | None = None,
        differentiable: bool = False, fused: bool | None = None, capturable: bool = False,
        decoupled_weight_decay: bool = False, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class Adagrad(Generic[Params, Rate]):
    """Divides by the root of the sum of all squared gradients."""

    rule: ClassVar[Rule] = RULES["adagrad"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-2, lr_decay: float = 0, weight_decay: float = 0,
        initial_accumulator_value: float = 0, eps: float = 1e-10, foreach: bool | None = None, *,
        maximize: bool = False, differentiable: bool = False, fused: bool | None = None, capturable: bool = False,
        decoupled_weight_decay: bool = False, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class RMSprop(Generic[Params, Rate]):
    """Divides by the root of a moving average of squared gradients."""

    rule: ClassVar[Rule] = RULES["rmsprop"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-2, alpha: float = 0.99, eps: float = 1e-8, weight_decay: float = 0,
        momentum: float = 0, centered: bool = False, capturable: bool = False, foreach: bool | None = None,
        maximize: bool = False, differentiable: bool = False, *, fused: bool | None = None,
        decoupled_weight_decay: bool = False, **options: Unpack[RMSpropOptions],
    ) -> None: ...  # fmt: skip


class Adam(Generic[Params, Rate]):
    """RMSprop with momentum, both corrected for starting at zero."""

    rule: ClassVar[Rule] = RULES["adam"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, amsgrad: bool = False, *, foreach: bool | None = None, maximize: bool = False,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = False, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class AdamW(Adam[Params, Rate]):
    """Adam with decoupled weight decay."""

    rule: ClassVar[Rule] = RULES["adamw"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 1e-2, amsgrad: bool = False, *, maximize: bool = False, foreach: bool | None = None,
        capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        decoupled_weight_decay: bool = True, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class Adamax(Generic[Params, Rate]):
    """Adam with a decaying maximum in place of the root mean square."""

    rule: ClassVar[Rule] = RULES["adamax"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 2e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, foreach: bool | None = None, *, maximize: bool = False, differentiable: bool = False,
        capturable: bool = False, fused: bool | None = None, decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class _LookAhead(Generic[Params, Rate]):
    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 2e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, momentum_decay: float = 4e-3, decoupled_weight_decay: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class NAdam(_LookAhead[Params, Rate]):
    """Adam with Nesterov's look-ahead."""

    rule: ClassVar[Rule] = RULES["nadam"]


class NAdamax(_LookAhead[Params, Rate]):
    """Nesterov's look-ahead over Adamax's denominator."""

    rule: ClassVar[Rule] = RULES["nadamax"]


class Lamb(Generic[Params, Rate]):
    """Adam's direction, scaled for each tensor so that the step is a fixed share of the weight's norm."""

    rule: ClassVar[Rule] = RULES["lamb"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-3, bias_correction: bool = True, betas: Betas = (0.9, 0.999),
        eps: float = 1e-6, weight_decay: float = 1e-2, grad_averaging: bool = True, *, trust_clip: bool = False,
        always_adapt: bool = False, maximize: bool = False, foreach: bool | None = None, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None, decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class Muon(Generic[Params, Rate]):
    """Momentum for matrices, with its singular values brought near to 1. Give other parameters a group of AdamW."""

    rule: ClassVar[Rule] = RULES["muon"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: RateAdjustment | None = None, *,
        maximize: bool = False, foreach: bool | None = None, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, decoupled_weight_decay: bool = True, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class RAdam(Generic[Params, Rate]):
    """Momentum alone for the first few steps, and then Adam with a warm-up of its own."""

    rule: ClassVar[Rule] = RULES["radam"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, decoupled_weight_decay: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False, fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class Adadelta(Generic[Params, Rate]):
    """Scales the gradient by the size of recent steps over the size of recent gradients."""

    rule: ClassVar[Rule] = RULES["adadelta"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1.0, rho: float = 0.9, eps: float = 1e-6, weight_decay: float = 0,
        foreach: bool | None = None, *, capturable: bool = False, maximize: bool = False, differentiable: bool = False,
        fused: bool | None = None, decoupled_weight_decay: bool = False, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class ASGD(Generic[Params, Rate]):
    """Gradient descent at a falling rate, which also keeps a running mean of the weights."""

    rule: ClassVar[Rule] = RULES["asgd"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-2, lambd: float = 1e-4, alpha: float = 0.75, t0: float = 1e6,
        weight_decay: float = 0, foreach: bool | None = None, maximize: bool = False, differentiable: bool = False,
        capturable: bool = False, *, fused: bool | None = None, decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class Rprop(Generic[Params, Rate]):
    """Follows the gradient's sign, with a step size for each weight. It suits full batches."""

    rule: ClassVar[Rule] = RULES["rprop"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-2, etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50), *, capturable: bool = False, foreach: bool | None = None,
        maximize: bool = False, differentiable: bool = False, weight_decay: float = 0, fused: bool | None = None,
        decoupled_weight_decay: bool = False, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class SparseAdam(Generic[Params, Rate]):
    """Adam on only the rows that a sparse gradient holds. A dense gradient holds them all."""

    rule: ClassVar[Rule] = RULES["sparseadam"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        maximize: bool = False, *, weight_decay: float = 0, foreach: bool | None = None, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None, decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class Adafactor(Generic[Params, Rate]):
    """Keeps a matrix's second moment as one number for each row and column."""

    rule: ClassVar[Rule] = RULES["adafactor"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-2, beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3), d: float = 1.0, weight_decay: float = 0.0, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, decoupled_weight_decay: bool = True, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class Lion(Generic[Params, Rate]):
    """Moves every weight by the learning rate, against the sign of a blend of momentum and gradient."""

    rule: ClassVar[Rule] = RULES["lion"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-4, betas: Betas = (0.9, 0.99), weight_decay: float = 0.0, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, decoupled_weight_decay: bool = True, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class Ftrl(Generic[Params, Rate]):
    """Solves for each weight from sums over the whole run. An L1 penalty makes weights exactly zero."""

    rule: ClassVar[Rule] = RULES["ftrl"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 1e-3, learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1, l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0, l2_shrinkage_regularization_strength: float = 0.0, beta: float = 0.0,
        weight_decay: float = 0, *, foreach: bool | None = None, maximize: bool = False, capturable: bool = False,
        differentiable: bool = False, fused: bool | None = None, decoupled_weight_decay: bool = True,
        **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class ScheduleFreeAdamW(Generic[Params, Rate]):
    """AdamW with a running mean of the weights in place of a schedule. Evaluate with that mean."""

    rule: ClassVar[Rule] = RULES["schedulefreeadamw"]

    @_configures
    def __init__(
        self, params: Params, lr: float | Rate = 2.5e-3, betas: Betas = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, warmup_steps: int = 0, r: float = 0.0, weight_lr_power: float = 2.0,
        foreach: bool | None = None, *, maximize: bool = False, capturable: bool = False, differentiable: bool = False,
        fused: bool | None = None, decoupled_weight_decay: bool = True, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class ClassMaker(Generic[Base]):
    """A front end's `from_rule`, which gives the optimizer class for any rule: `from_rule(LION)(params, lr=1e-4)`."""

    def __init__(self, front_end: helptext.FrontEnd, base: type[Base], built_in: list[Any]) -> None:
        self._front_end, self._base, self._classes = front_end, base, {cls.rule: cls for cls in built_in}
        for cls in built_in:
            shared = next(parent for parent in cls.__mro__ if parent.__module__ == __name__)
            helptext.document_class(cls, front_end, Options, summary=shared.__doc__)

    def __call__(self, rule: Rule) -> type[Base]:
        if rule not in self._classes:
            module = self._front_end.module
            cls = type(rule.name, (self._base,), {"rule": rule, "__module__": module, "from_rule_module": module})
            helptext.document_class(cls, self._front_end, Options)
            self._classes[rule] = cls
        return self._classes[rule]


def blank_optimizer(module: str, rule: Rule) -> Any:
    """Pickles refer to this function by name."""
    return object.__new__(import_module(module).from_rule(rule))
