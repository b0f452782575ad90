"""Lion: every weight moves by the learning rate, against the sign of a blend of momentum and gradient."""

from steprule.graph.functions import sign
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.settings import SHARE
from steprule.rules.slot import Slot
from steprule.rules.terms import average
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, h: Hyperparameters, m: Symbol) -> tuple[Symbol, Symbol]:
    beta1, beta2 = h.betas
    return h.lr * sign(average(m, g, beta1)), average(m, g, beta2)


LION = Rule(
    "Lion",
    update,
    state={"m": Slot("exp_avg")},
    defaults={"betas": (0.9, 0.99)},
    ranges={"betas": SHARE},
    conventions={
        "torch": {"lr": 1e-4, "decoupled_weight_decay": True},
        "keras": {"lr": 1e-3},
        "optax": {"weight_decay": 1e-3},
    },
)
