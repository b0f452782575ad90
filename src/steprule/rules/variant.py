"""A rule with its switches set, which is what can be traced."""

import inspect
import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from steprule.graph.leaves import EXTENTS, Setting
from steprule.graph.shapes import ACROSS, DOWN, ELEMENT, joined
from steprule.graph.symbols import VOCABULARY, Symbol, TraceError, Value, leaf, lift, unspread

if TYPE_CHECKING:
    from steprule.rules.rule import Rule


class Hyperparameters:
    """The `h` that a rule sees. `h.resolution` is the relative rounding error of its stored state."""

    def __init__(self, values: dict[str, object]) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        raise TraceError(f"there is no setting {name!r}. Add it to the rule's defaults")


class TensorShape(NamedTuple):
    """The `shape` that a rule sees. `ndim` is a switch, and the others are numbers."""

    ndim: int
    size: Value = math.prod(EXTENTS.values())
    rows: Value = EXTENTS[DOWN]
    columns: Value = EXTENTS[ACROSS]


@dataclass(frozen=True)
class Variant:
    """The part of a group's settings that decides the kernel. Numbers stay open, so a schedule needs no new kernel.

    `fixed` has the switches, and the numbers that are compiled in. `switched_on` names the slots that the settings
    call for, of which a tensor with `ndim` axes has the `slots`.
    """

    rule: "Rule"
    fixed: tuple[tuple[str, object], ...]
    switched_on: tuple[str, ...]
    keeps_subnormals: bool = False
    # Whether `eps` is known to be far above the subnormal numbers. One that is an array is not.
    has_positive_eps: bool = False
    # The slots that 8 bits cannot hold under these settings, and those among them that bfloat16 cannot.
    delicate: frozenset[str] = frozenset()
    slow: frozenset[str] = frozenset()
    ndim: int = 2

    @property
    def slots(self) -> tuple[str, ...]:
        return tuple(name for name in self.switched_on if self.rule.state[name].exists_for(self.ndim))

    @property
    def keeps_step(self) -> bool:
        return self.rule.keeps_step or self.rule.counts_when in self.fixed

    def for_ndim(self, ndim: int) -> "Variant":
        return replace(self, ndim=ndim) if self.rule.depends_on_ndim else self

    def for_each_ndim(self) -> list["Variant"]:
        """Enough to see every branch that a rule is likely to take."""
        return [replace(self, ndim=ndim) for ndim in range(5)] if self.rule.depends_on_ndim else [self]

    def without_decay(self) -> "Variant":
        return replace(self, fixed=(*self.fixed, ("weight_decay", 0.0)))

    def hyperparameters(self, resolution: Value) -> Hyperparameters:
        values: dict[str, object] = {"resolution": resolution}
        for name, length in self.rule.numbers.items():
            parts = tuple(Setting(name, part).load() for part in range(length or 1))
            values[name] = parts if length else parts[0]
        for name, value in self.fixed:
            # As a symbol, a number follows the graph's arithmetic, not Python's.
            values[name] = lift(value) if isinstance(value, float) and name in self.rule.numbers else value
        return Hyperparameters(values)

    def trace(
        self, read: Callable[[str], Symbol], g: Symbol, p: Symbol, t: Symbol, resolution: Value
    ) -> tuple[Symbol, dict[str, Symbol]]:
        """Runs the rule's `update` on symbols. Gives the change, and the new state by slot name."""
        rule = self.rule
        slots = {name: read(name) if name in self.slots else None for name in rule.state}
        offered = {"g": g, "p": p, "t": t, "h": self.hyperparameters(resolution), "shape": TensorShape(self.ndim)}
        result = self._call({**offered, **slots})
        change, *values = result if isinstance(result, tuple) else (result,)
        new = dict(zip(slots, values, strict=False))
        if len(values) != len(slots) or any(value is None for value in (change, *map(new.get, self.slots))):
            raise TraceError(f"{rule.name}'s update must return: {', '.join(['the change', *slots])}")
        state = {name: unspread(lift(new[name])) for name in self.slots}
        for name, value in state.items():
            slot = rule.state[name]
            if joined([value.varies, slot.varies]) is not slot.varies:
                raise TraceError(
                    f"{rule.name}'s {slot.kind} slot {name!r} cannot hold a number for each "
                    f"{value.varies.name.lower()}. Reduce it with steprule.total, mean or norm"
                )
        return unspread(lift(change)), state

    def traced_alone(self) -> tuple[Symbol, dict[str, Symbol]]:
        """`trace`, with a leaf of its own name for each slot, whatever the storage."""

        def read(name: str) -> Symbol:
            return leaf(name, self.rule.state[name].varies)

        return self.trace(read, leaf("g", ELEMENT), leaf("p", ELEMENT), leaf("t"), leaf("resolution"))

    def _call(self, offered: dict[str, object]) -> Any:
        rule = self.rule
        if unknown := [name for name in rule.arguments if name not in offered]:
            raise TraceError(f"{rule.name}'s update asks for {unknown[0]!r}. It may ask for: {', '.join(offered)}")
        try:
            return rule.update(**{name: offered[name] for name in rule.arguments})
        except (TypeError, AttributeError, NameError) as error:
            raise TraceError(self._located(error)) from error

    def _located(self, error: Exception) -> str:
        source = inspect.getfile(self.rule.update)
        frame = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source][-1]
        message = f"{frame.filename}, line {frame.lineno}: {frame.line}\n{self.rule.name} cannot be traced: {error}"
        if isinstance(error, TraceError):
            return message
        return f"{message}. A rule may use arithmetic, abs and steprule's {VOCABULARY}"
