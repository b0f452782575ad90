"""A group may name another rule than the optimizer's own, under the key "rule"."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import groupby
from typing import Any

from steprule.rules import RULES, Rule

RULE = "rule"
# What such a group takes from the constructor, beside the engine's options.
INHERITED = ("convention", "maximize", "max_grad_value")


@cache
def _usual(rule: Rule) -> dict[str, object]:
    """Its defaults for the numbers that Muon has too. Each is a new object, so that `is` tells it from a user's."""
    defaults = rule.defaults("torch")
    shared = {name: defaults[name] for name in RULES["muon"].numbers if defaults.get(name) is not None}
    return {name: (*value,) if isinstance(value, tuple) else float(repr(value)) for name, value in shared.items()}


def _fixed_switches(rule: Rule) -> dict[str, object]:
    """Its switches that Muon has too, and on which its conventions agree."""
    first, *others = map(rule.defaults, rule.conventions)
    shared = (name for name in RULES["muon"].switches if name in first and name not in INHERITED)
    return {name: first[name] for name in shared if all(other[name] == first[name] for other in others)}


def beside_muon(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a group that takes what Muon does not.

    ZeroRedundancyOptimizer fills a group with Muon's keywords, so the group's own defaults must be there already.
    """
    group = {RULE: "adamw", **settings}
    rule = rule_of(group, RULES["muon"])
    return {**_usual(rule), **_fixed_switches(rule), **group}


def without_usual(group: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """What was only spelled out for a wrapper's sake gives way to the defaults of the group's convention."""
    usual = _usual(rule) if rule in RULES.values() else {}
    return {name: value for name, value in group.items() if not (name in usual and value is usual[name])}


def rule_of(group: Mapping[str, Any], own: Rule) -> Rule:
    name = group.get(RULE)
    if name is None or (isinstance(name, str) and name.lower() == own.name.lower()):
        return own
    if not isinstance(name, str) or name.lower() not in RULES:
        raise ValueError(f"Invalid rule: {name!r}. A group may name one of: {', '.join(RULES)}")
    return RULES[name.lower()]


def split_by_shape(params: Iterable[Any], settings: Mapping[str, Any], keep_order: bool) -> list[dict[str, Any]]:
    """Groups for Muon from parameters or groups of them. What is not a matrix goes to AdamW, with the `settings`."""

    def is_other(member: Any) -> bool:
        return len((member[1] if isinstance(member, tuple) else member).shape) != 2

    given: Any = params if isinstance(params, Mapping) else list(params)
    are_groups = isinstance(given, list) and given and isinstance(given[0], dict)
    groups = []
    for group in given if are_groups else [{"params": given}]:
        members, collect = group["params"], list[Any]
        if isinstance(members, Mapping):
            members, collect = members.items(), dict  # type: ignore[assignment]
        elif hasattr(members, "ndim"):
            members = [members]
        for other, run in groupby(members if keep_order else sorted(members, key=is_other), is_other):
            groups.append({**(beside_muon({**settings, **group}) if other else group), "params": collect(run)})
    return groups


def follow_cycled_momentum(group: dict[str, Any], rule: Rule, own: Rule) -> None:
    """Lets CyclicLR and OneCycleLR reach a rule that calls its momentum otherwise than the optimizer's own does.

    They choose between "betas" and "momentum" once, from `defaults`, and leave "max_momentum" in each group.
    """
    is_cycled = "max_momentum" in group
    if "betas" not in own.numbers:
        if is_cycled and "betas" in rule.numbers and "momentum" in group:
            group["betas"] = (group["momentum"], *group["betas"][1:])
    elif "betas" not in rule.numbers:
        # They read "betas" before they write it, so every group needs one.
        if is_cycled and "momentum" in rule.numbers:
            group["momentum"] = group["betas"][0]
        group["betas"] = (group.get("momentum", 0.0),)
