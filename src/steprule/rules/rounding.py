"""Which slots need more bits than compact state has. What a slot does not declare is read from the rule's graph."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from steprule.graph.leaves import Setting
from steprule.graph.shapes import ELEMENT
from steprule.graph.slopes import largest_size, slope
from steprule.graph.symbols import Symbol, leaf, lift, ordered
from steprule.rules.slot import SLOWEST_IN_8_BITS, SLOWEST_IN_BFLOAT16, Slot
from steprule.rules.variant import Variant

_T, _WEIGHT, _RESOLUTION = leaf("t"), leaf("p", ELEMENT), leaf("resolution")
# A rate that follows `t` is taken at the slowest of these.
_STEPS = tuple(10.0**power for power in range(10))


def with_demanding_slots(variant: Variant, settings: Mapping[str, Any]) -> Variant:
    """The variant, with its `delicate` and `slow` slots under these settings."""
    slots = variant.rule.state
    delicate = {name for name, slot in slots.items() if slot.delicate_when and slot.delicate_when(settings)}
    slow: set[str] = set()
    undeclared = {name for name in variant.switched_on if _declares_nothing(slots[name])}
    for each in variant.for_each_ndim():
        change, traced = each.traced_alone()
        new = {name: value for name, value in traced.items() if slots[name].may_be_compact}
        signed = {name: value for name, value in new.items() if slots[name].kind == "signed"}
        # A declaration gives more bits, but only a floor of `h.resolution` keeps their noise from being the divisor.
        if not any(slots[name].cancels for name in new) or _RESOLUTION not in set(ordered([change])):
            slow.update(_in_small_differences([change, *new.values()], new))
        for name in undeclared & new.keys():
            delicate.update(_in_running_maximum(name, new))
        for name in undeclared & signed.keys():
            delicate.update(_in_chain(name, signed))
            retention = math.inf if _is_weight(signed[name], settings) else _retention(name, signed, settings)
            if retention > SLOWEST_IN_8_BITS:
                delicate.add(name)
            if retention > SLOWEST_IN_BFLOAT16:
                slow.add(name)
    return replace(variant, delicate=frozenset(delicate | slow), slow=frozenset(slow))


def _declares_nothing(slot: Slot) -> bool:
    return slot.may_be_compact and not (slot.delicate_when or slot.cancels or slot.maximum_of)


def _in_running_maximum(name: str, new: Mapping[str, Symbol]) -> Iterator[str]:
    """This slot and the others, if it is the running maximum of others. It would record the peaks of their noise."""
    for symbol in ordered([new[name]]):
        if symbol.op == "maximum" and any(arg is leaf(name, ELEMENT) for arg in symbol.args):
            read = set(ordered(symbol.args))
            if others := [other for other in new if other != name and leaf(other, ELEMENT) in read]:
                yield from (name, *others)


def _in_small_differences(outputs: list[Symbol], new: Mapping[str, Symbol]) -> Iterator[str]:
    """The slots on the two sides of a difference that is under a root or in a divisor, as in a variance."""
    sensitive = [symbol.args[-1] for symbol in ordered(outputs) if symbol.op in ("sqrt", "div", "ratio")]
    sensitive += [symbol.args[0] for symbol in ordered(outputs) if symbol.op == "pow"]
    values = set(new.values())
    for symbol in ordered(sensitive, stop_at=values):
        if symbol.op == "sub" and symbol not in values:
            sides = [set(ordered([arg], stop_at=values)) for arg in symbol.args]
            left, right = ({name for name in new if {new[name], leaf(name, ELEMENT)} & side} for side in sides)
            if left and right and left != right:
                yield from left | right


def _in_chain(name: str, signed: Mapping[str, Symbol]) -> Iterator[str]:
    """This slot and those made from it, as a moment of differences is. Their values cancel, but their errors add up."""
    for other, value in signed.items():
        if other != name and slope(value, leaf(name, ELEMENT)) is not lift(0):
            yield from (name, other)


def _retention(name: str, signed: Mapping[str, Symbol], settings: Mapping[str, Any]) -> float:
    """The most of an error in this slot that the signed slots still hold after a step. It is infinite if unknown.

    The other kinds are rounded to levels that stay in place, so their errors do not add up.
    """
    slopes = [slope(value, leaf(name, ELEMENT)) for value in signed.values()]
    numbers = _numbers(slopes, settings)
    if numbers is None:
        # To read an array could mean waiting for a device.
        return SLOWEST_IN_BFLOAT16
    steps = _STEPS if _T in set(ordered(slopes)) else _STEPS[:1]
    # The rounding keeps `1 - (1 - 0.99)`, and float32's 0.99, on the limit.
    return round(max(sum(largest_size(each, {**numbers, _T: t}) for each in slopes) for t in steps), 6)


def _is_weight(value: Symbol, settings: Mapping[str, Any]) -> bool:
    """Whether it is known to be mostly the weight, whose rounding error would be far larger than a step."""
    share = slope(value, _WEIGHT)
    return 0.5 < largest_size(share, _numbers([share], settings) or {}) < math.inf


def _numbers(values: list[Symbol], settings: Mapping[str, Any]) -> dict[Symbol, float] | None:
    """The settings in the values, or None if one is an array. `lr` stays unknown, as state does not follow it."""
    numbers = {}
    for symbol in ordered(values):
        if isinstance(setting := symbol.detail, Setting) and setting.name != "lr":
            number = settings[setting.name]
            number = number[setting.part] if isinstance(number, tuple | list) else number
            if not isinstance(number, Real):
                return None
            numbers[symbol] = float(number)
    return numbers
