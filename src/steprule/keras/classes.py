"""The optimizers, under Keras's names. The defaults shown are Keras's, or torch's where Keras lacks the optimizer."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack, cast

import keras
from keras.src.optimizers.base_optimizer import BaseOptimizer

from steprule.constructors import Convention
from steprule.keras.adafactor import StockAdafactor
from steprule.keras.averaging import Averaged
from steprule.keras.muon import MuonWithAdamW
from steprule.rules import RULES, Rule

if TYPE_CHECKING or keras.config.backend() == "torch":
    from steprule.keras.on_torch import BackendOptimizer
elif keras.config.backend() == "tensorflow":
    from steprule.keras.on_tensorflow import BackendOptimizer
else:
    from steprule.keras.on_jax import BackendOptimizer

type Rate = float | keras.Variable | keras.optimizers.schedules.LearningRateSchedule | Callable[[], Any]
_CLASSES: dict[Rule, type[BackendOptimizer]] = {}


class Options(TypedDict, total=False):
    """What every optimizer takes by name."""

    convention: Convention
    lr: Rate
    decoupled_weight_decay: bool
    maximize: bool
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None
    name: str | None


_SHARED = [
    parameter.replace(annotation=Options.__annotations__[name])
    for name, parameter in inspect.signature(BaseOptimizer.__init__).parameters.items()
    if name in Options.__annotations__
]


def _passes_given[Init: Callable[..., None]](init: Init) -> Init:
    """The defaults in a signature are for reading: the convention fills in what the caller left out.

    `*shared` stands for the arguments that follow `weight_decay` in Keras's base class, from `clipnorm` to `name`.
    """
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(init).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            parameters += _SHARED
        elif parameter.kind is parameter.KEYWORD_ONLY:
            # Keras takes those after `*shared` by position too.
            parameters.append(parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD))
        else:
            parameters.append(parameter)
    signature = inspect.Signature(parameters, return_annotation=None)

    @functools.wraps(init)
    def configure(self: BackendOptimizer, *args: Any, **kwargs: Any) -> None:
        _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        self._configure({name: value for name, value in given if name != "options"} | kwargs)

    vars(configure)["__signature__"] = signature
    return cast(Init, configure)


def _register[Class: type[BackendOptimizer]](cls: Class) -> Class:
    _CLASSES[cls.rule] = cls
    # A user's rule that takes a built-in one's name must not replace it in saved models.
    package = "steprule" if cls.rule in RULES.values() else "steprule.from_rule"
    return keras.saving.register_keras_serializable(package)(cls)


@_register
class SGD(BackendOptimizer, keras.optimizers.SGD):
    """Gradient descent, with classical or Nesterov momentum."""

    rule = RULES["sgd"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.01, momentum: float = 0.0, nesterov: bool = False,
        weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Adagrad(BackendOptimizer, keras.optimizers.Adagrad):
    """Divides by the root of the sum of all squared gradients."""

    rule = RULES["adagrad"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, initial_accumulator_value: float = 0.1, epsilon: float = 1e-7,
        weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class RMSprop(BackendOptimizer, keras.optimizers.RMSprop):
    """Divides by the root of a moving average of squared gradients."""

    rule = RULES["rmsprop"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, rho: float = 0.9, momentum: float = 0.0, epsilon: float = 1e-7,
        centered: bool = False, weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Adam(BackendOptimizer, keras.optimizers.Adam):
    """RMSprop with momentum, both corrected for starting at zero."""

    rule = RULES["adam"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-7,
        amsgrad: bool = False, weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class AdamW(Adam, keras.optimizers.AdamW):
    """Adam with decoupled weight decay."""

    rule = RULES["adamw"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, weight_decay: float | None = 0.004, beta_1: float = 0.9,
        beta_2: float = 0.999, epsilon: float = 1e-7, amsgrad: bool = False, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class _TwoMoments(BackendOptimizer):
    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-7,
        weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Adamax(_TwoMoments, keras.optimizers.Adamax):
    """Adam with a decaying maximum in place of the root mean square."""

    rule = RULES["adamax"]


@_register
class Nadam(_TwoMoments, keras.optimizers.Nadam):
    """Adam with Nesterov's look-ahead."""

    rule = RULES["nadam"]


@_register
class Nadamax(_TwoMoments):
    """Nesterov's look-ahead over Adamax's denominator."""

    rule = RULES["nadamax"]


@_register
class Lamb(_TwoMoments, keras.optimizers.Lamb):
    """Adam's direction, scaled for each tensor so that the step is a fixed share of the weight's norm."""

    rule = RULES["lamb"]


@_register
class RAdam(BackendOptimizer):
    """Momentum alone for the first few steps, and then Adam with a warm-up of its own."""

    rule = RULES["radam"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-8,
        weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Adadelta(BackendOptimizer, keras.optimizers.Adadelta):
    """Scales the gradient by the size of recent steps over the size of recent gradients."""

    rule = RULES["adadelta"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, rho: float = 0.95, epsilon: float = 1e-7, weight_decay: float | None = None,
        *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class ASGD(Averaged, BackendOptimizer):
    """Gradient descent at a falling rate, which also keeps a running mean of the weights."""

    rule = RULES["asgd"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.01, lambd: float = 1e-4, alpha: float = 0.75, t0: float = 1e6,
        weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Rprop(BackendOptimizer):
    """Follows the gradient's sign, with a step size for each weight. It suits full batches."""

    rule = RULES["rprop"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.01, etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50), weight_decay: float | None = None, *shared: Any,
        **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class SparseAdam(BackendOptimizer):
    """Adam as torch's SparseAdam computes it. Gradients are dense here, so every row is stepped."""

    rule = RULES["sparseadam"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-8,
        weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Adafactor(StockAdafactor, BackendOptimizer, keras.optimizers.Adafactor):
    """Keeps a matrix's second moment as one number for each row and column."""

    rule = RULES["adafactor"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, beta_2_decay: float = -0.8, epsilon_1: float = 1e-30,
        epsilon_2: float = 1e-3, clip_threshold: float = 1.0, relative_step: bool = True,
        weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Lion(BackendOptimizer, keras.optimizers.Lion):
    """Moves every weight by the learning rate, against the sign of a blend of momentum and gradient."""

    rule = RULES["lion"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, beta_1: float = 0.9, beta_2: float = 0.99, weight_decay: float | None = None,
        *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Ftrl(BackendOptimizer, keras.optimizers.Ftrl):
    """Solves for each weight from sums over the whole run. An L1 penalty makes weights exactly zero."""

    rule = RULES["ftrl"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, learning_rate_power: float = -0.5, initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0, l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0, beta: float = 0.0, weight_decay: float | None = None,
        *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class ScheduleFreeAdamW(Averaged, BackendOptimizer, keras.optimizers.ScheduleFreeAdamW):
    """AdamW with a running mean of the weights in place of a schedule. Evaluate with that mean."""

    rule = RULES["schedulefreeadamw"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.0025, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-8,
        warmup_steps: int = 0, weight_decay: float | None = None, *shared: Any, **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


@_register
class Muon(MuonWithAdamW, BackendOptimizer, keras.optimizers.Muon):
    """Momentum with its singular values brought near to 1 for each matrix, and AdamW for the other variables."""

    rule = RULES["muon"]

    @_passes_given
    def __init__(
        self, learning_rate: Rate = 0.001, adam_beta_1: float = 0.9, adam_beta_2: float = 0.999,
        adam_weight_decay: float | None = 0.004, epsilon: float = 1e-7, weight_decay: float | None = 0.004,
        *shared: Any, exclude_layers: Sequence[str] | None = None, exclude_embeddings: bool = True,
        muon_a: float = 3.4445, muon_b: float = -4.775, muon_c: float = 2.0315, adam_lr_ratio: float = 1,
        momentum: float = 0.95, ns_steps: int = 5, nesterov: bool = True, rms_rate: float | None = 0.2,
        **options: Unpack[Options],
    ) -> None: ...  # fmt: skip


class _Custom(BackendOptimizer):
    @_passes_given
    def __init__(self, learning_rate: Rate | None = None, **options: Any) -> None:
        """Takes the rule's settings by name."""


def from_rule(rule: Rule) -> type[Any]:
    """The class for any rule. Each class takes torch's names too: `from_rule(LION)(lr=1e-4, betas=(0.9, 0.99))`.

    Call it before loading a saved model that uses the class.
    """
    return _CLASSES.get(rule) or _register(type(rule.name, (_Custom,), {"rule": rule, "__module__": __name__}))
