"""Adam, with AMSGrad's running maximum as an option, and AdamW."""

from collections.abc import Mapping
from typing import Any

from steprule.graph.functions import maximum, ratio
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.settings import DECAY_RATE, NOT_NEGATIVE
from steprule.rules.slot import SLOWEST_IN_8_BITS, Slot, may_exceed
from steprule.rules.terms import average, root
from steprule.rules.variant import Hyperparameters


def update(
    g: Symbol, h: Hyperparameters, t: Symbol, m: Symbol, v: Symbol, w: Symbol | None
) -> tuple[Symbol | None, ...]:
    beta1, beta2 = h.betas
    mean_correction = 1 - beta1**t if h.correct_mean else 1
    square_correction = 1 - beta2**t if h.correct_square else 1
    m = average(m, g, beta1)
    q = v = average(v, g * g, beta2)
    if w is not None and h.correct_before_maximum:
        q = w = maximum(w, v / square_correction)
        square_correction = 1
    elif w is not None:
        q = w = maximum(w, v)
    return h.lr / mean_correction * ratio(m, root(q, h.eps_at, h, square_correction)), m, v, w


def check(settings: Mapping[str, Any]) -> None:
    if settings["amsgrad"] and settings["convention"] == "tf1":
        others = ", ".join(name for name in _CONVENTIONS if name != "tf1")
        raise ValueError(f"AMSGrad does not exist in the convention 'tf1'. It exists in: {others}")


def mean_outlasts_root(settings: Mapping[str, Any]) -> bool:
    """Without gradients, the quotient of the two then grows without bound."""
    beta1, beta2 = settings["betas"]
    return may_exceed(beta1, beta2, power=2)


def divides_by_fading_root(settings: Mapping[str, Any]) -> bool:
    """The longest steps then come from the smallest roots, which 8 bits hold worst."""
    return mean_outlasts_root(settings) and not settings.get("amsgrad")


def has_slow_mean(settings: Mapping[str, Any]) -> bool:
    return may_exceed(settings["betas"][0], SLOWEST_IN_8_BITS)


def has_delicate_mean(settings: Mapping[str, Any]) -> bool:
    return mean_outlasts_root(settings) or has_slow_mean(settings)


MOMENTS = {
    "m": Slot("exp_avg", relative_to="v", delicate_when=has_delicate_mean),
    "v": Slot("exp_avg_sq", "square", delicate_when=divides_by_fading_root),
}
MOMENT_RANGES = {"betas": DECAY_RATE, "eps": NOT_NEGATIVE, "eps_root": NOT_NEGATIVE}
_KERAS = {"lr": 1e-3, "eps": 1e-7, "eps_at": "uncorrected"}
_CONVENTIONS: dict[str, dict[str, Any]] = {
    "torch": {"lr": 1e-3},
    "keras": _KERAS,
    "optax": {"correct_before_maximum": True},
    "keras_legacy": _KERAS,
    "tf1": {"lr": 1e-3, "eps_at": "uncorrected"},
    "textbook": {**_KERAS, "eps_at": "inside"},
}
_SHARED: dict[str, Any] = {
    "state": {**MOMENTS, "w": Slot("max_exp_avg_sq", "square", when="amsgrad", maximum_of="v")},
    "defaults": {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False},
    "ranges": MOMENT_RANGES,
    "form": {
        "eps_at": "outside",
        "eps_root": 0.0,
        "correct_mean": True,
        "correct_square": True,
        "correct_before_maximum": False,
    },
    "usually_zero": ("eps_root",),
    "check": check,
}

ADAM = Rule("Adam", update, conventions=_CONVENTIONS, **_SHARED)
ADAMW = Rule(
    "AdamW",
    update,
    conventions={
        name: {**_CONVENTIONS[name], "weight_decay": decay, "decoupled_weight_decay": True}
        for name, decay in {"torch": 1e-2, "keras": 4e-3, "optax": 1e-4, "textbook": 4e-3}.items()
    },
    **_SHARED,
)
