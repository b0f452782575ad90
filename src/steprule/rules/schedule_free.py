"""Schedule-free AdamW: `z` takes RMSprop's steps, and the weight lies between `z` and the running mean of `z`."""

from collections.abc import Mapping
from typing import Any

from steprule.graph.functions import maximum, ratio, where
from steprule.graph.symbols import Symbol
from steprule.rules.adam import MOMENT_RANGES
from steprule.rules.rule import Average, Rule
from steprule.rules.settings import NOT_NEGATIVE
from steprule.rules.slot import Slot
from steprule.rules.terms import average, root, shrinkage
from steprule.rules.variant import Hyperparameters


def warmed_up(h: Hyperparameters, t: Symbol) -> Symbol:
    return h.lr * where(t < h.warmup_steps, t / maximum(h.warmup_steps, 1), 1)


def update(
    g: Symbol, p: Symbol, h: Hyperparameters, t: Symbol, z: Symbol, v: Symbol, S: Symbol | None, M: Symbol | None
) -> tuple[Symbol | None, ...]:
    beta1, beta2 = h.betas
    if not h.decoupled_weight_decay:
        g = g + h.weight_decay * p
    v = average(v, g * g, beta2)
    direction = ratio(g, root(v, "outside", h, 1 - beta2**t))
    shrink = shrinkage(h) if h.decays_first else 0
    if h.decoupled_weight_decay and not h.decays_first:
        direction = direction + h.weight_decay * p
    share = 1 / t
    if S is not None and M is not None:
        M = maximum(M, warmed_up(h, t))
        weight = t**h.r * M**h.weight_lr_power
        S = S + weight
        share = ratio(weight, S)
    rate = warmed_up(h, t - 1 if h.warms_from_zero else t)
    change = shrink * p + share * ((1 - shrink) * p - z) + rate * (1 - beta1 * (1 - share)) * direction
    return change, z - rate * direction, v, S, M


def reach(settings: Mapping[str, Any]) -> Any:
    return 1 / settings["betas"][0]


def check(settings: Mapping[str, Any]) -> None:
    if settings["betas"][0] == 0:
        raise ValueError("Invalid beta parameter at index 0: 0. The average could not be recovered from the weights")
    if not settings["weighs_steps"] and (settings["r"] or settings["weight_lr_power"]):
        raise ValueError(
            f"the convention {settings['convention']!r} weighs all steps alike: leave r and weight_lr_power out"
        )


SCHEDULE_FREE_ADAMW = Rule(
    "ScheduleFreeAdamW",
    update,
    state={
        "z": Slot("z", "copy"),
        "v": Slot("exp_avg_sq", "square"),
        "S": Slot("weight_sum", "scalar", when="weighs_steps"),
        "M": Slot("lr_max", "scalar", when="weighs_steps"),
    },
    defaults={"betas": (0.9, 0.999), "eps": 1e-8, "warmup_steps": 0, "r": 0.0, "weight_lr_power": 2.0},
    ranges={**MOMENT_RANGES, "warmup_steps": NOT_NEGATIVE},
    form={"eps_root": 0.0, "weighs_steps": True, "decays_first": False, "warms_from_zero": False},
    conventions={
        "torch": {"lr": 2.5e-3, "decoupled_weight_decay": True},
        "keras": {"lr": 2.5e-3, "weight_lr_power": 0.0, "weighs_steps": False, "decays_first": True},
        "optax": {"lr": 2.5e-3, "warms_from_zero": True},
    },
    usually_zero=("eps_root",),
    check=check,
    applies_decay=True,
    average=Average("z", reach),
)
