"""`ema_decay`: the setting, and how a parameter joins an average that has already begun.

A group has the key only if it was given. A distributed checkpoint cannot be loaded if it lacks a key of the groups.
"""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from steprule.backends.launcher import Scalar
from steprule.engine.inputs import ParamState, State
from steprule.rules import Rule
from steprule.rules.settings import SHARE, check_setting
from steprule.storage.average import AVERAGE, AVERAGE_COUNT
from steprule.storage.bits import precision_for

EMA_DECAY = "ema_decay"
# In the groups of the Keras front end: the average of a 16-bit weight is held as the weight is.
EMA_LIKE_WEIGHT = "ema_like_weight"


def ema_decay_of(rule: Rule, group: Mapping[str, Any]) -> Scalar | None:
    """A user's rule may have a setting of this name, which is then the rule's alone."""
    return None if EMA_DECAY in rule.own_settings else group.get(EMA_DECAY)


def check_ema(rule: Rule, group: Mapping[str, Any], is_on_device: bool = False) -> None:
    decay = ema_decay_of(rule, group)
    if decay is None:
        return
    if isinstance(decay, bool):
        raise ValueError(f"Invalid ema_decay value: {decay}. Give a number such as 0.999, or None for no average")
    if not is_on_device:
        check_setting(EMA_DECAY, decay, SHARE)
    if rule.average:
        raise ValueError(f"{rule.name} keeps an average of its own, so its groups need ema_decay=None")
    if group.get("lazy"):
        raise ValueError("lazy=True cannot be combined with ema_decay, because every row's average moves on every step")


def average_dtype(rule: Rule, settings: Mapping[str, Any], weight_dtype: str) -> str | None:
    if ema_decay_of(rule, settings) is None:
        return None
    return weight_dtype if settings.get(EMA_LIKE_WEIGHT) else precision_for(weight_dtype)


def first_with_average(state: State) -> Hashable | None:
    """The key of some parameter that has an average. They all count the same updates."""
    return next((key for key, each in state.items() if isinstance(each, Mapping) and AVERAGE_COUNT.key in each), None)


def count_from_the_others(state: State, changes: Iterable[tuple[ParamState, ParamState]]) -> None:
    """`changes` has old and new states. A weight that has stood still until now has been its own average so far."""
    late = [
        new[AVERAGE_COUNT.key]
        for old, new in changes
        if AVERAGE in new and AVERAGE not in old and AVERAGE_COUNT.key not in old
    ]
    if late and (key := first_with_average(state)) is not None:
        for count in late:
            count[...] = state[key][AVERAGE_COUNT.key]
