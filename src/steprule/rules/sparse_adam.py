"""SparseAdam: Adam with ε before the bias correction. Stepping only some rows is the engine's `lazy` option."""

from steprule.graph.symbols import Symbol
from steprule.rules import adam
from steprule.rules.rule import Rule
from steprule.rules.settings import POSITIVE
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, h: Hyperparameters, t: Symbol, m: Symbol, v: Symbol) -> tuple[Symbol | None, ...]:
    return adam.update(g, h, t, m, v, None)[:-1]


SPARSE_ADAM = Rule(
    "SparseAdam",
    update,
    state=adam.MOMENTS,
    defaults={"betas": (0.9, 0.999), "eps": 1e-8},
    ranges={**adam.MOMENT_RANGES, "lr": POSITIVE, "eps": POSITIVE},
    form={"eps_at": "uncorrected", "eps_root": 0.0, "correct_mean": True, "correct_square": True},
    conventions={"torch": {"lr": 1e-3}},
    usually_zero=("eps_root",),
)
