"""What defines an optimizer: its update, its state, and its settings in each convention."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, get_args

from steprule.graph.leaves import Setting
from steprule.rules.rounding import with_demanding_slots
from steprule.rules.settings import ANY, COMMON, COMMON_RANGES, CONVENTIONS, Range, check_setting, is_off, plain_setting
from steprule.rules.slot import Slot, SlotKind
from steprule.rules.variant import Variant

# Flushing a subnormal mean of squares changes its root by about 1e-18, which a smaller ε would no longer hide.
_SMALLEST_EPS_FOR_FLUSHING = 1e-15


def _no_reach(settings: Mapping[str, Any]) -> float:
    return 0.0


class Average(NamedTuple):
    """The weights to evaluate with: the slot with this key, plus `reach(settings)` of the way from it to the weight."""

    key: str
    reach: Callable[[Mapping[str, Any]], Any] = _no_reach

    def of(self, weight: Any, slot: Any, settings: Mapping[str, Any]) -> Any:
        return slot + self.reach(settings) * (weight - slot)


class Rule:
    """An optimizer's mathematics, from which every kernel and front end is derived.

    update: asks by name for any of `g` (gradient), `p` (weight), `h` (settings), `t` (update number, from 1), `shape`
        and the slots. It returns the change to subtract from the weight, then each slot's new value, in order.
        A slot that is switched off arrives as None.
    defaults: the settings that users pass. Numbers and tuples of numbers may change at any step.
        Booleans and strings are switches, which `update` may test with `if`.
        A part of a tuple whose default is None may stay None, and `h.unset` then holds its (name, index).
    switches: settings that are switches although they are numbers or None, such as a count of iterations.
    ranges: the lowest and highest value of each number that has limits.
    complaints: the message for a number out of range, by a name such as "lr" or "eps[0]", with {} for the value.
    form: settings in which conventions differ, and which users seldom pass.
    conventions: for each convention that has this optimizer, where it departs from `defaults` and `form`.
    usually_zero: numbers whose terms are compiled out while they are zero.
    check: raises ValueError for a combination of constructor settings that makes no sense.
    counts_steps: False if `update` uses `t` only to tell the first step from the rest. The count is then not stored.
    counts_when: a switch and its value, under which the count is stored all the same.
    applies_decay: True if `update` applies `h.weight_decay` itself, which is otherwise done for it.
    matrices_only: True if a tensor with other than two axes must be refused.
    average: where to find the averaged weights, if the rule keeps any.
    """

    # A stored pickle may lack these.
    ranges: Mapping[str, Range] = MappingProxyType({})
    complaints: Mapping[str, str] = MappingProxyType({})
    applies_decay = matrices_only = False
    average: Average | None = None
    counts_when: tuple[str, object] | None = None
    optional_parts: tuple[tuple[str, int], ...] = ()

    def __init__(
        self,
        name: str,
        update: Callable[..., Any],
        *,
        state: Mapping[str, Slot] | None = None,
        defaults: Mapping[str, Any] | None = None,
        switches: tuple[str, ...] = (),
        ranges: Mapping[str, Range] | None = None,
        complaints: Mapping[str, str] | None = None,
        form: Mapping[str, Any] | None = None,
        conventions: Mapping[str, Mapping[str, Any]] | None = None,
        usually_zero: tuple[str, ...] = (),
        check: Callable[[Mapping[str, Any]], None] | None = None,
        counts_steps: bool = True,
        counts_when: tuple[str, object] | None = None,
        applies_decay: bool = False,
        matrices_only: bool = False,
        average: Average | None = None,
    ) -> None:
        self.name, self.update, self.state, self.ranges = name, update, dict(state or {}), dict(ranges or {})
        self.form, self.usually_zero, self.check = dict(form or {}), usually_zero, check
        self.complaints, self.average = dict(complaints or {}), average
        self.keeps_step, self.applies_decay = counts_steps and "t" in self.arguments, applies_decay
        self.matrices_only, self.counts_when = matrices_only, counts_when
        self.conventions = {
            convention: {**COMMON, **CONVENTIONS[convention], **(defaults or {}), **self.form, **departures}
            for convention, departures in (conventions or {name: {} for name in CONVENTIONS}).items()
        }
        self.own_settings = tuple(name for name in defaults or {} if name not in COMMON)
        examples = next(iter(self.conventions.values()))
        # Each number's length, or None for a single one.
        self.numbers: dict[str, int | None] = {
            name: len(value) if isinstance(value, tuple | list) else None
            for name, value in examples.items()
            if not isinstance(value, bool | str) and name not in switches
        }
        self.switches = tuple(name for name in examples if name not in self.numbers)
        parts = [(name, at) for name, length in self.numbers.items() for at in range(length or 0)]
        self.optional_parts = tuple((name, at) for name, at in parts if examples[name][at] is None)
        self._check_declarations(examples)
        # A mistake in `update` should show where the rule is defined, not at its first step.
        for variant in self.variant(examples).for_each_ndim():
            variant.traced_alone()

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"

    @cached_property
    def arguments(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.update).parameters)

    @cached_property
    def depends_on_ndim(self) -> bool:
        asks_for_shape = "shape" in self.arguments and "shape" not in self.state and not self.matrices_only
        return asks_for_shape or any(slot.min_ndim or slot.max_ndim is not None for slot in self.state.values())

    @property
    def number_leaves(self) -> tuple[Setting, ...]:
        """Every number, with tuples taken apart. `lr` is the first."""
        return tuple(Setting(name, part) for name, length in self.numbers.items() for part in range(length or 1))

    def convention_for(self, host: str) -> str:
        """The host's own convention, or the rule's first where the host lacks this optimizer."""
        return host if host in self.conventions else next(iter(self.conventions))

    def settings(self, convention: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given`, completed with the convention's defaults and form."""
        if convention not in self.conventions:
            raise ValueError(
                f"{self.name} does not exist in the convention {convention!r}. "
                f"It exists in: {', '.join(self.conventions)}"
            )
        return {**self.conventions[convention], **given, "convention": convention}

    def defaults(self, convention: str) -> dict[str, Any]:
        """The settings that users pass, at the convention's defaults. `lr` is None where it has no default."""
        settings = self.settings(convention, {})
        return {name: settings[name] for name in self.conventions[convention] if name not in self.form}

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.matrices_only and len(shape) != 2:
            raise ValueError(
                f"{self.name} only supports 2D parameters whereas we found a parameter with size: {shape}. "
                "Give the others to another rule, such as AdamW"
            )

    def range_of(self, name: str) -> Range:
        return self.ranges.get(name) or COMMON_RANGES.get(name, ANY)

    def check_number(self, name: str, value: Any, allowed: Range | None = None) -> None:
        """Raises ValueError unless it is in the setting's range, or in `allowed` if that is given."""
        allowed = allowed or self.range_of(name)
        if self.optional_parts and isinstance(value, tuple | list):
            unset = {at for at, part in enumerate(value) if part is None and (name, at) in self.optional_parts}
            value = tuple(max(allowed[0], 0.0) if at in unset else part for at, part in enumerate(value))
        check_setting(name, value, allowed, self.numbers[name], self.complaints)

    def variant(self, settings: Mapping[str, Any], zeros_stay: bool = False) -> Variant:
        """For complete settings. `zeros_stay` promises that no number but `lr` will change from zero."""
        vanishing = [name for name in self.numbers if name != "lr"] if zeros_stay else list(self.usually_zero)
        if not (zeros_stay or settings["decoupled_weight_decay"]):
            # Coupled decay of 0 must vanish, or an infinite weight would turn into NaN.
            vanishing.append("weight_decay")
        fixed = {name: plain_setting(settings[name]) for name in self.switches}
        fixed |= {name: 0.0 for name in vanishing if is_off(settings[name])}
        if settings["max_grad_value"] is None:
            fixed["max_grad_value"] = None
        if self.optional_parts:
            fixed["unset"] = frozenset((name, at) for name, at in self.optional_parts if settings[name][at] is None)
        slots = (name for name, slot in self.state.items() if not (slot.when and is_off(settings[slot.when])))
        eps = settings.get("eps")
        keeps_subnormals = isinstance(eps, int | float) and eps < _SMALLEST_EPS_FOR_FLUSHING
        has_positive_eps = isinstance(eps, int | float) and not keeps_subnormals
        variant = Variant(self, tuple(fixed.items()), tuple(slots), keeps_subnormals, has_positive_eps)
        return with_demanding_slots(variant, settings) if settings.get("state_dtype") else variant

    def _check_declarations(self, settings: Mapping[str, Any]) -> None:
        if unknown := self.ranges.keys() - self.numbers.keys():
            raise ValueError(f"ranges names {min(unknown)!r}, which is not a number among the rule's settings")
        for name, slot in self.state.items():
            reference = self.state.get(slot.relative_to or "")
            if slot.kind not in get_args(SlotKind):
                raise ValueError(f"slot {name!r} has the unknown kind {slot.kind!r}")
            if slot.relative_to and (not reference or reference.kind not in ("square", "magnitude") or reference.when):
                raise ValueError(f"slot {name!r} must be relative to a square or magnitude slot that always exists")
            source = self.state.get(slot.maximum_of or "")
            if slot.maximum_of and not (source and source.kind in ("square", "magnitude")):
                raise ValueError(f"slot {name!r} must be the maximum of a square or magnitude slot")
            if slot.cancels and slot.cancels not in self.state:
                raise ValueError(f"slot {name!r} cancels the unknown slot {slot.cancels!r}")
            for setting in (slot.when, slot.initial):
                if isinstance(setting, str) and setting not in settings:
                    raise ValueError(f"slot {name!r} names the unknown setting {setting!r}")
        keys = ["step", "weight", "grad", *(slot.key for slot in self.state.values())]
        if len(set(keys)) < len(keys):
            raise ValueError("each slot needs a key of its own, other than 'step', 'weight' and 'grad'")
