"""Adadelta: scale the gradient by the size of recent steps over the size of recent gradients."""

from steprule.graph.functions import ratio, sqrt
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.settings import NOT_NEGATIVE, SHARE
from steprule.rules.slot import Slot
from steprule.rules.terms import average
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, h: Hyperparameters, t: Symbol, v: Symbol, u: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    """It asks for `t` only so that the state has the `step` that torch expects."""
    v = average(v, g * g, h.rho)
    delta = g * sqrt(ratio(u + h.eps, v + h.eps))
    return h.lr * delta, v, average(u, delta * delta, h.rho)


ADADELTA = Rule(
    "Adadelta",
    update,
    state={"v": Slot("square_avg", "square"), "u": Slot("acc_delta", "square")},
    defaults={"rho": 0.9, "eps": 1e-6},
    ranges={"rho": SHARE, "eps": NOT_NEGATIVE},
    conventions={
        "torch": {"lr": 1.0},
        "keras": {"lr": 1e-3, "rho": 0.95, "eps": 1e-7},
        "optax": {"decoupled_weight_decay": False},
    },
)
