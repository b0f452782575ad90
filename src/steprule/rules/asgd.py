"""Averaged SGD: gradient descent at a falling rate, with a running mean of the weights from step `t0` on."""

from steprule.graph.functions import maximum, where
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Average, Rule
from steprule.rules.slot import Slot
from steprule.rules.terms import shrinkage
from steprule.rules.variant import Hyperparameters


def update(
    g: Symbol, p: Symbol, h: Hyperparameters, t: Symbol, eta: Symbol, mu: Symbol, a: Symbol
) -> tuple[Symbol, ...]:
    """As in torch, each step leaves the rate `eta` and the mean's share `mu` for the next one."""
    rate = where(t > 1, eta, h.lr)
    change = rate * g + rate * h.lambd * p
    moved = (1 - shrinkage(h)) * p - change
    a = where(mu == 1, moved, a + mu * (moved - a))
    return change, h.lr / (1 + h.lambd * h.lr * t) ** h.alpha, 1 / maximum(t - h.t0, 1), a


ASGD = Rule(
    "ASGD",
    update,
    state={"eta": Slot("eta", "scalar"), "mu": Slot("mu", "scalar", initial=1.0), "a": Slot("ax", "copy")},
    defaults={"lambd": 1e-4, "alpha": 0.75, "t0": 1e6},
    conventions={"torch": {"lr": 1e-2}},
    average=Average("ax"),
)
