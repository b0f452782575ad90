"""LAMB: Adam's direction, scaled for each tensor so that the step is a fixed share of the weight's norm."""

from steprule.graph.functions import minimum, ratio, where
from steprule.graph.reductions import norm
from steprule.graph.symbols import Symbol
from steprule.rules.adam import MOMENT_RANGES, MOMENTS
from steprule.rules.rule import Rule
from steprule.rules.terms import average, root
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, p: Symbol, h: Hyperparameters, t: Symbol, m: Symbol, v: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    beta1, beta2 = h.betas
    mean_correction, square_correction = (1 - beta1**t, 1 - beta2**t) if h.bias_correction else (1, 1)
    m = average(m, g, beta1) if h.grad_averaging else beta1 * m + g
    v = average(v, g * g, beta2)
    direction = ratio(m, root(v, "outside", h, square_correction)) / mean_correction
    shrink = 0
    if h.decoupled_weight_decay:
        shrink = h.lr * h.weight_decay
    else:
        direction = direction + h.weight_decay * p
    weight_norm, direction_norm = abs(1 - shrink) * norm(p), norm(direction)
    trust = where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1)
    if h.trust_clip:
        trust = minimum(trust, 1)
    if not h.always_adapt:
        trust = where(h.weight_decay != 0, trust, 1)
    return h.lr * trust * direction + shrink * p, m, v


LAMB = Rule(
    "Lamb",
    update,
    state=MOMENTS,
    defaults={
        "betas": (0.9, 0.999),
        "eps": 1e-6,
        "bias_correction": True,
        "grad_averaging": True,
        "trust_clip": False,
        "always_adapt": True,
    },
    ranges=MOMENT_RANGES,
    form={"eps_root": 0.0},
    conventions={
        "torch": {"lr": 1e-3, "weight_decay": 1e-2, "always_adapt": False},
        "keras": {"lr": 1e-3, "eps": 1e-7},
        "optax": {"decoupled_weight_decay": False},
    },
    usually_zero=("eps_root",),
    applies_decay=True,
)
