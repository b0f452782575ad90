"""Adafactor: a matrix's second moment is one number for each row and column, and steps are relative to the weight."""

import math
from collections.abc import Mapping
from typing import Any

from steprule.graph.functions import maximum, minimum, ratio, sqrt
from steprule.graph.reductions import mean
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.settings import NOT_NEGATIVE, POSITIVE
from steprule.rules.slot import Slot
from steprule.rules.terms import average, shrinkage
from steprule.rules.variant import Hyperparameters

_FLOAT32_EPSILON = 2.0**-23


def update(
    g: Symbol, p: Symbol, h: Hyperparameters, t: Symbol, r: Symbol | None, c: Symbol | None, v: Symbol
) -> tuple[Symbol | None, ...]:
    eps1, eps2 = h.eps
    if ("eps", 0) in h.unset:
        # That of the arithmetic, which is never in 16 bits, however the weights and the state are stored.
        eps1 = minimum(h.resolution, _FLOAT32_EPSILON)
    added, floor = (eps1, None) if h.eps_at == "inside" else (0, eps1)
    beta2 = 1 - t**h.beta2_decay
    if r is None or c is None:
        v = average(v, g * g + added, beta2)
        gain = ratio(1, sqrt(v))
    else:
        r = average(r, mean(g * g, "rows") + added, beta2)
        c = average(c, mean(g * g, "columns") + added, beta2)
        overall = mean(r, "columns") if floor is None else maximum(mean(r, "columns"), floor)
        gain = ratio(sqrt(overall), sqrt(r)) * ratio(1, sqrt(c))
    # A cap on the gain equals a floor under the second moment, and needs no root for each element.
    direction = g * (gain if floor is None else minimum(gain, 1 / floor))
    kept = 1 - shrinkage(h) if h.decays_first else 1
    size = sqrt(maximum(kept * kept * mean(p * p), eps2 * eps2))
    excess = sqrt(maximum(mean(direction * direction) / (h.d * h.d), 1))
    return minimum(h.lr, 1 / sqrt(t)) * size / excess * direction, r, c, v


def check(settings: Mapping[str, Any]) -> None:
    if settings["convention"] == "torch" and settings["d"] < 1:
        raise ValueError(_COMPLAINTS["d"].format(settings["d"]))


_COMPLAINTS = {
    "lr": "Learning rate should be >= 0 but is: {}",
    "beta2_decay": "beta2_decay should be <= 0 but is: {}",
    "eps[0]": "epsilon1 should be >= 0 but is: {}",
    "eps[1]": "epsilon2 should be >= 0 but is: {}",
    "d": "Clipping threshold d should be >= 1 but is: {}",
    "weight_decay": "weight_decay should be >= 0 but is: {}",
}

ADAFACTOR = Rule(
    "Adafactor",
    update,
    state={
        "r": Slot("row_var", "row", min_ndim=2),
        "c": Slot("col_var", "column", min_ndim=2),
        "v": Slot("variance", "square", max_ndim=1),
    },
    defaults={"beta2_decay": -0.8, "eps": (None, 1e-3), "d": 1.0},
    ranges={"beta2_decay": (-math.inf, 0.0), "eps": NOT_NEGATIVE, "d": POSITIVE},
    complaints=_COMPLAINTS,
    form={"eps_at": "floor", "decays_first": False},
    conventions={
        "torch": {"lr": 1e-2, "decoupled_weight_decay": True},
        "keras": {"lr": 1e-3, "eps": (1e-30, 1e-3), "eps_at": "inside", "decays_first": True},
    },
    check=check,
)
