"""AdaGrad: divide by the root of the sum of all squared gradients."""

from typing import Any

from steprule.rules.rule import Rule, Slot
from steprule.rules.terms import root
from steprule.trace import Symbol, ratio


def update(g: Symbol, h: Any, t: Symbol, v: Symbol) -> tuple[Symbol, Symbol]:
    v = v + g * g
    return h.lr / (1 + (t - 1) * h.lr_decay) * ratio(g, root(v, h.eps_at, h)), v


ADAGRAD = Rule(
    "Adagrad",
    update,
    state={"v": Slot("sum", "square", initial="initial_accumulator_value")},
    defaults={"lr_decay": 0, "initial_accumulator_value": 0.1, "eps": 1e-7},
    form={"eps_at": "inside", "eps_root": 0.0},
    conventions={
        "torch": {"lr": 1e-2, "initial_accumulator_value": 0, "eps": 1e-10, "eps_at": "outside"},
        "keras": {"lr": 1e-3},
        "optax": {},
        "keras_legacy": {"lr": 1e-3, "eps_at": "outside"},
        "tf1": {"eps": 0.0},
        "textbook": {"lr": 1e-3},
    },
    usually_zero=("eps_root",),
)
