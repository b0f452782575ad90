"""AdaMax: Adam with a decaying maximum in place of the root mean square."""

from collections.abc import Mapping
from typing import Any

from steprule.graph.functions import maximum, ratio
from steprule.graph.symbols import Symbol
from steprule.rules.adam import has_slow_mean
from steprule.rules.rule import Rule
from steprule.rules.settings import DECAY_RATE, NOT_NEGATIVE
from steprule.rules.slot import Slot, may_exceed
from steprule.rules.terms import average
from steprule.rules.variant import Hyperparameters


def max_norm(g: Symbol, h: Hyperparameters, v: Symbol) -> tuple[Symbol, Symbol]:
    """The new norm, and the denominator that it gives."""
    inside, outside = (h.eps, 0) if h.eps_at == "inside" else (0, h.eps)
    v = maximum(h.betas[1] * v, abs(g) + inside)
    return v, v + outside


def update(g: Symbol, h: Hyperparameters, t: Symbol, m: Symbol, v: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    m = average(m, g, h.betas[0])
    v, denominator = max_norm(g, h, v)
    return h.lr / (1 - h.betas[0] ** t) * ratio(m, denominator), m, v


def mean_outlasts_norm(settings: Mapping[str, Any]) -> bool:
    """Without gradients, the quotient of the two then grows without bound."""
    return may_exceed(*settings["betas"])


def has_delicate_mean(settings: Mapping[str, Any]) -> bool:
    return mean_outlasts_norm(settings) or has_slow_mean(settings)


_KERAS = {"lr": 1e-3, "eps": 1e-7, "eps_at": "outside"}

ADAMAX = Rule(
    "Adamax",
    update,
    state={
        "m": Slot("exp_avg", relative_to="v", delicate_when=has_delicate_mean),
        "v": Slot("exp_inf", "magnitude", delicate_when=mean_outlasts_norm),
    },
    defaults={"betas": (0.9, 0.999), "eps": 1e-8},
    ranges={"betas": DECAY_RATE, "eps": NOT_NEGATIVE},
    form={"eps_at": "inside"},
    conventions={
        "torch": {"lr": 2e-3},
        "keras": _KERAS,
        "optax": {},
        "keras_legacy": _KERAS,
        "textbook": {**_KERAS, "eps": 0.0},
    },
)
