"""The settings that belong to the engine, not to a rule, and how a group's settings are completed."""

from collections.abc import Mapping, MutableSequence, Sequence
from operator import is_
from typing import Any

import numpy as np

from steprule.engine.ema import EMA_DECAY, check_ema
from steprule.engine.several_rules import INHERITED, follow_cycled_momentum, rule_of, without_usual
from steprule.rules import Rule
from steprule.rules.resolving import resolve
from steprule.rules.settings import POSITIVE, check_setting

# Of checkpoints. It stands in each group, because some tools keep nothing but groups and state.
FORMAT_VERSION = 1
# The number of batches in the open window. It lives in the first group, so that every kind of checkpoint carries it.
PENDING = "accumulated_batches"
# In each group: whether its parameters hold their average just now, and so must not be stepped.
SHOWS_AVERAGE = "shows_average"
OPTIONS: dict[str, Any] = {"state_dtype": None, "lazy": False, "max_grad_norm": None, "accumulate": 1}
# A group has this key only if it was given. A distributed checkpoint cannot be loaded if it lacks a key of the groups.
ROUNDING = "weight_rounding"
# These act on all groups at once.
SHARED_OPTIONS = ("max_grad_norm", "accumulate")


def shows_average(groups: Sequence[Mapping[str, Any]]) -> bool:
    return any(group.get(SHOWS_AVERAGE) for group in groups)


def complete(rule: Rule, given: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings: those given, and the convention's defaults for the rest."""
    settings = {**rule.defaults(given["convention"]), **OPTIONS, "format_version": FORMAT_VERSION, **given}
    settings = plain_settings(rule, settings)
    if rule.average:
        settings.setdefault(SHOWS_AVERAGE, False)
    # As in torch, a group or a schedule may take the rate below zero.
    resolve(rule, settings["convention"], settings, either_sign=["lr"])
    check_options(settings)
    check_ema(rule, settings)
    return settings


def plain_settings(rule: Rule, group: Mapping[str, Any], arrays_too: bool = False) -> dict[str, Any]:
    """A copy with Python's own types in place of NumPy's and a config library's, which no safe loader reads.

    An array stays unless `arrays_too`, because its owner may change it in place.
    """
    settings = {name: value if name == "params" else _plain(value, arrays_too) for name, value in group.items()}
    for name, length in rule.numbers.items():
        if length and isinstance(settings.get(name), list) and not isinstance(group[name], list):
            settings[name] = tuple(settings[name])
    if "state_dtype" in settings:
        settings["state_dtype"] = state_dtype_name(settings["state_dtype"])
    return settings


def _plain(value: Any, arrays_too: bool) -> Any:
    if isinstance(value, np.generic) or (arrays_too and isinstance(value, np.ndarray)):
        return value.tolist()
    if isinstance(value, float):
        return float(value)
    if type(value) in (list, tuple):
        parts = type(value)(_plain(part, arrays_too) for part in value)
        return value if all(map(is_, parts, value)) else parts
    if type(value) is dict:
        entries = {key: _plain(part, arrays_too) for key, part in value.items()}
        return value if all(map(is_, entries.values(), value.values())) else entries
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return _plain(dict(value), arrays_too)
    if isinstance(value, MutableSequence) and not isinstance(value, list):
        return _plain(list(value), arrays_too)
    return value


def constructor_defaults(rule: Rule, given: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """`flags` are the front end's own arguments, with their defaults."""
    own = {*OPTIONS, *flags, "format_version", SHOWS_AVERAGE, ROUNDING}
    if EMA_DECAY not in rule.own_settings:
        own.add(EMA_DECAY)
    arguments = {name: value for name, value in plain_settings(rule, given).items() if name not in own}
    resolve(rule, given["convention"], arguments, as_arguments=True)
    return complete(rule, {**flags, **given})


def new_group(
    rule: Rule, group: Mapping[str, Any], defaults: Mapping[str, Any], given: Mapping[str, Any], others: Sequence[Any]
) -> dict[str, Any]:
    """A group with a convention of its own takes that convention's defaults for whatever the constructor left out.

    One that names another rule takes that rule's defaults, and none of the constructor's rate or momentum.
    """
    inherited, named = dict(defaults), rule_of(group, rule)
    group = without_usual(group, named)
    if named is not rule:
        for name in {*rule.numbers, *rule.switches} - set(INHERITED):
            inherited.pop(name, None)
    elif group.get("convention", defaults["convention"]) != defaults["convention"]:
        for name in {*rule.numbers, *rule.switches} - given.keys():
            inherited.pop(name, None)
    settings = complete(named, {**inherited, **group})
    if named is not rule:
        if named.check:
            named.check(named.settings(settings["convention"], settings))
        follow_cycled_momentum(settings, named, rule)
    if others:
        check_shared_options(others[0], settings)
        settings.pop(PENDING, None)
        if SHOWS_AVERAGE in others[0]:
            settings[SHOWS_AVERAGE] = others[0][SHOWS_AVERAGE]
    elif settings["accumulate"] > 1:
        # A distributed checkpoint loads only the keys that are already there.
        settings.setdefault(PENDING, 0)
    return settings


def state_dtype_name(dtype: Any) -> str | None:
    """None for plain state. A framework's own dtype object is as good as its name."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if dtype is not None and name not in ("float32", "bfloat16", "int8"):
        raise ValueError(f"Invalid state_dtype value: {dtype!r}. Choose 'float32', 'bfloat16' or 'int8'")
    return None if dtype is None else name


def check_options(group: Mapping[str, Any]) -> None:
    state_dtype_name(group["state_dtype"])
    if group.get(ROUNDING, "remainder") not in ("remainder", "stochastic"):
        raise ValueError(f"Invalid weight_rounding value: {group[ROUNDING]!r}. Choose 'remainder' or 'stochastic'")
    check_setting("max_grad_norm", group["max_grad_norm"], POSITIVE)
    if not hasattr(group["accumulate"], "__index__") or group["accumulate"] < 1:
        raise ValueError(f"Invalid accumulate value: {group['accumulate']!r}. It must be a whole number, 1 or more")
    if group["lazy"] and group["accumulate"] > 1:
        raise ValueError("lazy=True cannot be combined with accumulate, because the sum of a window is dense")


def check_shared_options(first: Mapping[str, Any], group: Mapping[str, Any]) -> None:
    for name in SHARED_OPTIONS:
        if group[name] != first[name]:
            raise ValueError(
                f"{name} acts on all groups together, so it must be the same in each: "
                f"found {first[name]} and {group[name]}"
            )
