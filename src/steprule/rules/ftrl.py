"""FTRL-Proximal: each weight is solved for from two sums over the whole run. An L1 penalty makes it exactly zero."""

import math
from collections.abc import Mapping
from typing import Any

from steprule.graph.functions import maximum, minimum, ratio, where
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.settings import NOT_NEGATIVE, check_setting
from steprule.rules.slot import Slot
from steprule.rules.terms import shrinkage
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, p: Symbol, h: Hyperparameters, n: Symbol, z: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    if not h.decoupled_weight_decay:
        g = g + h.weight_decay * p
    decayed = (1 - shrinkage(h)) * p
    l1, l2, power = h.l1_regularization_strength, h.l2_regularization_strength, -h.learning_rate_power
    old_scale, n = n**power, n + g * g
    z = z + g + (2 * h.l2_shrinkage_regularization_strength - (n**power - old_scale) * ratio(1, h.lr)) * decayed
    solved = h.lr * ratio(minimum(maximum(z, -l1), l1) - z, n**power + (h.beta + 2 * h.lr * l2))
    return where(h.lr == 0, 0, p - solved), n, z


def check(settings: Mapping[str, Any]) -> None:
    check_setting("learning_rate_power", settings["learning_rate_power"], (-math.inf, 0.0))


_PENALTIES = (
    "l1_regularization_strength",
    "l2_regularization_strength",
    "l2_shrinkage_regularization_strength",
    "beta",
)
_KERAS = {"lr": 1e-3, "decoupled_weight_decay": True}

FTRL = Rule(
    "Ftrl",
    update,
    # The weight is a function of these two, so rounding them would round it.
    state={"n": Slot("accumulator", "exact", initial="initial_accumulator_value"), "z": Slot("linear", "exact")},
    defaults={"learning_rate_power": -0.5, "initial_accumulator_value": 0.1, **dict.fromkeys(_PENALTIES, 0.0)},
    # Compiled in, the usual power is a square root.
    switches=("learning_rate_power",),
    ranges=dict.fromkeys(("initial_accumulator_value", *_PENALTIES), NOT_NEGATIVE),
    conventions={"torch": _KERAS, "keras": _KERAS},
    check=check,
    applies_decay=True,
)
