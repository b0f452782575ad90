"""AdaGrad: divide by the root of the sum of all squared gradients."""

from steprule.graph.functions import ratio
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.settings import NOT_NEGATIVE
from steprule.rules.slot import Slot
from steprule.rules.terms import root
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, h: Hyperparameters, t: Symbol, v: Symbol) -> tuple[Symbol, Symbol]:
    v = v + g * g
    return h.lr / (1 + (t - 1) * h.lr_decay) * ratio(g, root(v, h.eps_at, h)), v


ADAGRAD = Rule(
    "Adagrad",
    update,
    state={"v": Slot("sum", "square", initial="initial_accumulator_value")},
    defaults={"lr_decay": 0, "initial_accumulator_value": 0.1, "eps": 1e-7},
    ranges=dict.fromkeys(("lr_decay", "initial_accumulator_value", "eps", "eps_root"), NOT_NEGATIVE),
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
