"""One piece of a rule's state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from steprule.graph.shapes import COLUMN, ELEMENT, ROW, TENSOR, Varies

SlotKind = Literal["signed", "square", "magnitude", "exact", "copy", "row", "column", "scalar"]
_NOT_BY_ELEMENT = {"row": ROW, "column": COLUMN, "scalar": TENSOR}
# A signed slot adds up the rounding noise of all the steps that it remembers. If a step keeps this share of it,
# the weights drift by about 3% in that format.
SLOWEST_IN_8_BITS, SLOWEST_IN_BFLOAT16 = 0.99, 0.999


@dataclass(frozen=True)
class Slot:
    """One piece of state.

    key: its name in `opt.state` and in checkpoints.
    kind: with a number for each element, "signed" (any value), "square" (a mean or sum of squares) or "magnitude"
        (never negative), which tells compact formats how to spend their bits. The other kinds are never compacted:
        "exact" is any value that must not be rounded, "copy" starts as the weight, "row" and "column" have a number
        for each of those, and "scalar" has one.
    initial: the first value, or the name of the setting that holds it.
    when: the name of a setting; the slot exists only while that is true or non-zero.
    relative_to: a "square" or "magnitude" slot that the rule divides this one by. 8-bit state then stores the quotient.
    maximum_of: the slot whose running maximum this one is. Compact state then gives that slot more bits.
    cancels: a slot that the rule subtracts this one from, as for a variance. Compact state gives both more bits.
    delicate_when: a function of the settings, true where 8 bits would bias the step. The slot is then bfloat16 in
        8-bit state, and so is any slot that is relative to it. On a slot with `relative_to`, it must be true
        wherever the quotient can grow without bound. Without it, a signed slot that forgets slowly gets more bits.
    min_ndim, max_ndim: the slot exists only for tensors with at least, or at most, this many axes.
    """

    key: str
    kind: SlotKind = "signed"
    initial: float | str = 0.0
    when: str | None = None
    relative_to: str | None = None
    maximum_of: str | None = None
    delicate_when: Callable[[Mapping[str, Any]], bool] | None = None
    min_ndim: int = 0
    max_ndim: int | None = None
    cancels: str | None = None

    @property
    def varies(self) -> Varies:
        return _NOT_BY_ELEMENT.get(self.kind, ELEMENT)

    @property
    def may_be_compact(self) -> bool:
        return self.kind in ("signed", "square", "magnitude")

    def exists_for(self, ndim: int) -> bool:
        return self.min_ndim <= ndim and (self.max_ndim is None or ndim <= self.max_ndim)

    def first_value(self, settings: Mapping[str, Any]) -> Any:
        return settings[self.initial] if isinstance(self.initial, str) else self.initial


def may_exceed(setting: object, limit: object, power: int = 1) -> bool:
    """Whether `setting**power > limit`. An array may, because to read it could mean waiting for a device."""
    if isinstance(setting, Real) and isinstance(limit, Real):
        return float(setting) ** power > float(limit)
    return True


def has_long_momentum(settings: Mapping[str, Any]) -> bool:
    """A velocity adds up the rounding noise of all the steps that it remembers."""
    return may_exceed(settings["momentum"] or 0, 0.98)
