"""The constructors. None is the convention's default, since `optax.inject_hyperparams` passes every argument."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from steprule.constructors import Convention
from steprule.optax.transformation import PartitionedTransformation, RuleTransformation, transformation
from steprule.rules import RULES, Rule

Number = jax.typing.ArrayLike | None
type Rate = jax.typing.ArrayLike | optax.Schedule | None
DType = jax.typing.DTypeLike | None


def from_rule(rule: Rule) -> Callable[..., RuleTransformation]:
    """A constructor that takes any rule's settings by torch's names: `from_rule(LION)(1e-4, betas=(0.9, 0.99))`."""

    usual = rule.convention_for("optax")

    def construct(
        learning_rate: Rate = None, *, convention: str = usual, mask: Any = None, **settings: Any
    ) -> RuleTransformation:
        if learning_rate is not None:
            if settings.get("lr") is not None:
                raise TypeError("lr means learning_rate: give only one of them")
            settings["lr"] = learning_rate
        return transformation(rule, convention, settings, mask)

    # `optax.inject_hyperparams` sees only named arguments.
    signature = inspect.signature(construct)
    named = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in (*rule.numbers, *rule.switches)
    ]
    vars(construct)["__signature__"] = signature.replace(parameters=[*signature.parameters.values()][:-1] + named)
    construct.__name__ = construct.__qualname__ = rule.name.lower()
    return construct


def sgd(
    learning_rate: Rate = None, momentum: Number = None, nesterov: bool = False, accumulator_dtype: DType = None, *,
    convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Gradient descent, with classical or Nesterov momentum."""
    given = {"lr": learning_rate, "momentum": momentum, "nesterov": nesterov}
    return transformation(RULES["sgd"], convention, given, slot_dtypes={"momentum_buffer": accumulator_dtype})


def adagrad(
    learning_rate: Rate = None, initial_accumulator_value: Number = None, eps: Number = None, *,
    convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Divides by the root of the sum of all squared gradients. In optax, the sum starts at 0.1 and eps=1e-7."""
    given = {"lr": learning_rate, "initial_accumulator_value": initial_accumulator_value, "eps": eps}
    return transformation(RULES["adagrad"], convention, given)


def rmsprop(
    learning_rate: Rate = None, decay: Number = None, eps: Number = None, initial_scale: Number = None,
    eps_in_sqrt: bool | None = None, centered: bool = False, momentum: Number = None, nesterov: bool = False,
    bias_correction: bool = False, *, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Divides by the root of a moving average of squared gradients. In optax, decay=0.9 and eps=1e-8."""
    given = {"lr": learning_rate, "alpha": decay, "eps": eps, "initial_accumulator_value": initial_scale}
    given |= {"centered": centered, "momentum": momentum, "nesterov": nesterov, "bias_correction": bias_correction}
    eps_at = None if eps_in_sqrt is None else "inside" if eps_in_sqrt else "outside"
    return transformation(RULES["rmsprop"], convention, {**given, "eps_at": eps_at})


def adam(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, eps_root: Number = None,
    mu_dtype: DType = None, *, nesterov: bool = False, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """RMSProp with momentum, both corrected for starting at zero. In optax, b1=0.9, b2=0.999 and eps=1e-8."""
    return _moments(
        "nadam" if nesterov else "adam", convention, learning_rate, b1, b2, eps, mu_dtype, eps_root=eps_root
    )


def adamw(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, eps_root: Number = None,
    mu_dtype: DType = None, weight_decay: Rate = None, mask: Any = None, *, nesterov: bool = False,
    convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Adam with decoupled weight decay, on the leaves that `mask` picks. In optax, weight_decay=1e-4."""
    name, decay = "nadam" if nesterov else "adamw", _decoupled(convention, weight_decay)
    return _moments(name, convention, learning_rate, b1, b2, eps, mu_dtype, mask, eps_root=eps_root, **decay)


def amsgrad(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, eps_root: Number = None,
    mu_dtype: DType = None, bias_correction_mu: bool = True, bias_correction_nu: bool = True, *,
    convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Adam with the running maximum of the second moment."""
    form = {"amsgrad": True, "correct_mean": bias_correction_mu, "correct_square": bias_correction_nu}
    return _moments("adam", convention, learning_rate, b1, b2, eps, mu_dtype, eps_root=eps_root, **form)


def adamax(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, *,
    convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Adam with a decaying maximum in place of the root mean square."""
    return _moments("adamax", convention, learning_rate, b1, b2, eps)


def adamaxw(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, weight_decay: Rate = None,
    mask: Any = None, *, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """AdaMax with AdamW's weight decay."""
    return _moments(
        "adamax", convention, learning_rate, b1, b2, eps, None, mask, **_decoupled(convention, weight_decay)
    )


def nadam(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, eps_root: Number = None,
    mu_dtype: DType = None, *, nesterov: bool = True, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Adam with Nesterov's look-ahead."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, convention=convention)


def nadamw(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, eps_root: Number = None,
    mu_dtype: DType = None, weight_decay: Rate = None, mask: Any = None, *, nesterov: bool = True,
    convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Nadam with AdamW's weight decay."""
    arguments = (learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask)
    return adamw(*arguments, nesterov=nesterov, convention=convention)


def nadamax(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, *,
    convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Nesterov's look-ahead over AdaMax's denominator."""
    return _moments("nadamax", convention, learning_rate, b1, b2, eps)


def lamb(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, eps_root: Number = None,
    weight_decay: Rate = None, mask: Any = None, *, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Adam's direction, scaled for each tensor so that the step is a fixed share of the weight's norm."""
    return _moments(
        "lamb", convention, learning_rate, b1, b2, eps, None, mask, eps_root=eps_root, weight_decay=weight_decay
    )


def muon(
    learning_rate: Rate = None, ns_coeffs: tuple[float, float, float] | None = None, ns_steps: int | None = None,
    beta: Number = None, eps: Number = None, weight_decay: Rate = None, weight_decay_mask: Any = None,
    mu_dtype: DType = None, *, nesterov: bool = True, adam_b1: Number = None, adam_b2: Number = None,
    adam_eps_root: Number = None, adam_weight_decay: Rate = 0.0, adam_learning_rate: Rate = None,
    muon_weight_dimension_numbers: Any = None, consistent_rms: Number = None, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Momentum with its singular values brought near to 1 for each matrix, and AdamW for the other leaves."""
    given = {"lr": learning_rate, "ns_coefficients": ns_coeffs, "ns_steps": ns_steps, "momentum": beta, "eps": eps}
    given |= {"weight_decay": weight_decay, "nesterov": nesterov}
    if consistent_rms is not None:
        given |= {"adjust_lr_fn": "match_rms_adamw", "rms_rate": consistent_rms}
    matrices = transformation(RULES["muon"], convention, given, weight_decay_mask, {"momentum_buffer": mu_dtype})
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    # Only optax's own Muon gives its look-ahead to the AdamW half.
    looks_ahead = nesterov and convention == "optax"
    arguments = (rate, adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, adam_weight_decay)
    rest = adamw(*arguments, nesterov=looks_ahead, convention=convention)
    labels = partial(_muon_labels, muon_weight_dimension_numbers)
    both = PartitionedTransformation(*optax.partition({"muon": matrices, "adam": rest}, labels))
    both.main = matrices
    return both


def _muon_labels(dimension_numbers: Any, params: Any) -> Any:
    if dimension_numbers is None:
        return jax.tree.map(lambda leaf: "muon" if jnp.ndim(leaf) == 2 else "adam", params)

    def label(axes: Any, leaf: Any) -> str:
        if axes is None:
            return "adam"
        if jnp.ndim(leaf) != 2 or tuple(axes) not in ((0, 1), (-2, -1)):
            raise ValueError(
                "muon_weight_dimension_numbers may give a leaf None, or a matrix MuonDimensionNumbers(0, 1). "
                f"It gives {axes} to a leaf of shape {jnp.shape(leaf)}"
            )
        return "muon"

    return jax.tree.map(
        lambda axes, branch: jax.tree.map(partial(label, axes), branch),
        dimension_numbers(params) if callable(dimension_numbers) else dimension_numbers,
        params,
        is_leaf=lambda axes: axes is None or isinstance(axes, optax.contrib.MuonDimensionNumbers),
    )


def radam(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, eps_root: Number = None,
    threshold: Number = None, *, nesterov: bool = False, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Momentum alone for the first few steps, and then Adam with a warm-up of its own."""
    form: dict[str, Any] = {"eps_root": eps_root, "threshold": threshold, "nesterov": nesterov}
    return _moments("radam", convention, learning_rate, b1, b2, eps, **form)


def adadelta(
    learning_rate: Rate = None, rho: Number = None, eps: Number = None, weight_decay: Rate = None,
    weight_decay_mask: Any = None, *, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Scales the gradient by the size of recent steps over the size of recent gradients."""
    given = {"lr": learning_rate, "rho": rho, "eps": eps, "weight_decay": weight_decay}
    return transformation(RULES["adadelta"], convention, given, weight_decay_mask)


def asgd(
    learning_rate: Rate = None, lambd: Number = None, alpha: Number = None, t0: Number = None,
    weight_decay: Rate = None, mask: Any = None, *, convention: Convention = "torch",
) -> RuleTransformation:  # fmt: skip
    """Gradient descent at a falling rate, which also keeps a running mean of the weights."""
    given = {"lr": learning_rate, "lambd": lambd, "alpha": alpha, "t0": t0, "weight_decay": weight_decay}
    return transformation(RULES["asgd"], convention, given, mask)


def rprop(
    learning_rate: Rate = None, eta_minus: Number = None, eta_plus: Number = None, min_step_size: Number = None,
    max_step_size: Number = None, *, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Follows the gradient's sign, with a step size for each weight. It suits full batches."""
    etas = _pair("rprop", convention, "etas", eta_minus, eta_plus)
    step_sizes = _pair("rprop", convention, "step_sizes", min_step_size, max_step_size)
    return transformation(RULES["rprop"], convention, {"lr": learning_rate, "etas": etas, "step_sizes": step_sizes})


def sparse_adam(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, eps: Number = None, *,
    convention: Convention = "torch",
) -> RuleTransformation:  # fmt: skip
    """Adam as torch's SparseAdam computes it. Gradients are dense here, so every row is stepped."""
    return _moments("sparseadam", convention, learning_rate, b1, b2, eps)


def adafactor(
    learning_rate: Rate = None, *, beta2_decay: Number = None, epsilon_1: Number = None, epsilon_2: Number = None,
    d: Number = None, weight_decay: Rate = None, mask: Any = None, convention: Convention = "keras",
) -> RuleTransformation:  # fmt: skip
    """Keras's Adafactor, which factors the last two axes. optax's own picks the axes by their sizes."""
    given = {"lr": learning_rate, "beta2_decay": beta2_decay, "d": d, "weight_decay": weight_decay}
    eps = _pair("adafactor", convention, "eps", epsilon_1, epsilon_2)
    return transformation(RULES["adafactor"], convention, {**given, "eps": eps}, mask)


def lion(
    learning_rate: Rate = None, b1: Number = None, b2: Number = None, mu_dtype: DType = None, weight_decay: Rate = None,
    mask: Any = None, *, convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """Moves every weight by the learning rate, against the sign of a blend of momentum and gradient."""
    return _moments("lion", convention, learning_rate, b1, b2, None, mu_dtype, mask, weight_decay=weight_decay)


def ftrl(
    learning_rate: Rate = None, learning_rate_power: float | None = None, initial_accumulator_value: Number = None,
    l1_regularization_strength: Number = None, l2_regularization_strength: Number = None,
    l2_shrinkage_regularization_strength: Number = None, beta: Number = None, weight_decay: Rate = None,
    mask: Any = None, *, convention: Convention = "keras",
) -> RuleTransformation:  # fmt: skip
    """Solves for each weight from sums over the whole run. An L1 penalty makes weights exactly zero."""
    given = {
        "lr": learning_rate,
        "learning_rate_power": learning_rate_power,
        "initial_accumulator_value": initial_accumulator_value,
        "l1_regularization_strength": l1_regularization_strength,
        "l2_regularization_strength": l2_regularization_strength,
        "l2_shrinkage_regularization_strength": l2_shrinkage_regularization_strength,
        "beta": beta,
        "weight_decay": weight_decay,
    }
    return transformation(RULES["ftrl"], convention, given, mask)


def schedule_free_adamw(
    learning_rate: Rate = None, warmup_steps: Number = None, b1: Number = None, b2: Number = None, eps: Number = None,
    weight_decay: Rate = None, weight_lr_power: Number = None, state_dtype: DType = None, *,
    convention: Convention = "optax",
) -> RuleTransformation:  # fmt: skip
    """AdamW with a running mean of the weights in place of a schedule. Evaluate with `averaged_params`."""
    given = {
        "lr": learning_rate,
        "warmup_steps": warmup_steps,
        "eps": eps,
        "weight_lr_power": weight_lr_power,
        "weight_decay": weight_decay,
    }
    betas = _pair("schedulefreeadamw", convention, "betas", b1, b2)
    return transformation(RULES["schedulefreeadamw"], convention, {**given, "betas": betas}, None, {"z": state_dtype})


def _pair(rule: str, convention: str, name: str, first: Number, second: Number) -> tuple[Number, Number]:
    usual = RULES[rule].defaults(convention)[name]
    return usual[0] if first is None else first, usual[1] if second is None else second


def _moments(
    name: str, convention: str, lr: Rate, b1: Number, b2: Number, eps: Number, mu_dtype: DType = None, mask: Any = None,
    **settings: Any,
) -> RuleTransformation:  # fmt: skip
    given = {"lr": lr, "betas": _pair(name, convention, "betas", b1, b2), "eps": eps, **settings}
    return transformation(RULES[name], convention, given, mask, {"exp_avg": mu_dtype})


def _decoupled(convention: str, weight_decay: Rate) -> dict[str, Any]:
    usual = RULES["adamw"].defaults(convention)["weight_decay"]
    return {"weight_decay": usual if weight_decay is None else weight_decay, "decoupled_weight_decay": True}
