"""RAdam: momentum alone until the second moment can be trusted, and then Adam at a rate that rises to `lr`."""

from steprule.graph.functions import ratio, sqrt, where
from steprule.graph.symbols import Symbol
from steprule.rules.adam import MOMENT_RANGES, MOMENTS
from steprule.rules.rule import Rule
from steprule.rules.terms import average, root
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, h: Hyperparameters, t: Symbol, m: Symbol, v: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    beta1, beta2 = h.betas
    mean_correction, square_correction = 1 - beta1**t, 1 - beta2**t
    m, v = average(m, g, beta1), average(v, g * g, beta2)
    # The number of gradients that `v` in effect averages: in the limit, and now.
    limit = 2 / (1 - beta2) - 1
    length = limit - 2 * t * (1 - square_correction) / square_correction
    adapts = length > h.threshold
    rectifier = sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    rate = h.lr * where(adapts, rectifier, 1)
    denominator = where(adapts, root(v, h.eps_at, h, square_correction), 1)
    if h.nesterov:
        ahead = beta1 / (1 - beta1 ** (t + 1)) * m + (1 - beta1) / mean_correction * g
        return rate * ratio(ahead, denominator), m, v
    return rate / mean_correction * ratio(m, denominator), m, v


RADAM = Rule(
    "RAdam",
    update,
    state=MOMENTS,
    defaults={"betas": (0.9, 0.999), "eps": 1e-8},
    ranges={**MOMENT_RANGES, "threshold": (4.0, float("inf"))},
    form={"eps_at": "uncorrected", "eps_root": 0.0, "threshold": 5.0, "nesterov": False},
    conventions={"torch": {"lr": 1e-3}, "optax": {"eps_at": "outside"}},
    usually_zero=("eps_root",),
)
