"""AdaMax: Adam with a decaying maximum in place of the root mean square."""

from typing import Any

from steprule.rules.rule import Rule, Slot
from steprule.rules.terms import average
from steprule.trace import Symbol, maximum, ratio


def max_norm(g: Symbol, h: Any, v: Symbol) -> tuple[Symbol, Symbol]:
    """The new norm, and the denominator that it gives."""
    inside, outside = (h.eps, 0) if h.eps_at == "inside" else (0, h.eps)
    v = maximum(h.betas[1] * v, abs(g) + inside)
    return v, v + outside


def update(g: Symbol, h: Any, t: Symbol, m: Symbol, v: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    m = average(m, g, h.betas[0])
    v, denominator = max_norm(g, h, v)
    return h.lr / (1 - h.betas[0] ** t) * ratio(m, denominator), m, v


_KERAS = {"lr": 1e-3, "eps": 1e-7, "eps_at": "outside"}

ADAMAX = Rule(
    "Adamax",
    update,
    state={"m": Slot("exp_avg", relative_to="v"), "v": Slot("exp_inf", "magnitude")},
    defaults={"betas": (0.9, 0.999), "eps": 1e-8},
    form={"eps_at": "inside"},
    conventions={
        "torch": {"lr": 2e-3},
        "keras": _KERAS,
        "optax": {},
        "keras_legacy": _KERAS,
        "textbook": {**_KERAS, "eps": 0.0},
    },
)
