"""What defines an optimizer: an element-wise update, its state, and its settings in each convention."""

import inspect
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from steprule.rules.settings import COMMON, CONVENTIONS, check_setting
from steprule.trace import ELEMENT, TENSOR, VOCABULARY, Symbol, TraceError, Value, leaf, lift


@dataclass(frozen=True)
class Slot:
    """One piece of state.

    key: its name in `opt.state` and in checkpoints.
    kind: "signed" (any value), "square" (a mean or sum of squares), "magnitude" (never negative),
        or "scalar" (one float64 for the whole tensor). Compact formats use it to spend their bits well.
    initial: the first value, or the name of the setting that holds it.
    when: the name of a setting; the slot exists only while that is true or non-zero.
    relative_to: a "square" or "magnitude" slot that the rule divides this one by. 8-bit state then stores the quotient.
    maximum_of: the slot whose running maximum this one is. Compact state then gives that slot more bits.
    """

    key: str
    kind: Literal["signed", "square", "magnitude", "scalar"] = "signed"
    initial: float | str = 0.0
    when: str | None = None
    relative_to: str | None = None
    maximum_of: str | None = None

    def first_value(self, settings: Mapping[str, Any]) -> Any:
        return settings[self.initial] if isinstance(self.initial, str) else self.initial


class Rule:
    """An optimizer's mathematics, from which every kernel and front end is derived.

    update: asks by name for any of `g` (gradient), `p` (weight), `h` (settings), `t` (update number, from 1) and
        the slots. It returns the change to subtract from the weight, then each slot's new value, in order.
        A slot that is switched off arrives as None.
    defaults: the settings that users pass. Numbers and tuples of numbers may change at any step.
        Booleans and strings are switches, which `update` may test with `if`.
    form: settings in which conventions differ, and which users seldom pass.
    conventions: for each convention that has this optimizer, where it departs from `defaults` and `form`.
    usually_zero: numbers whose terms are compiled out while they are zero.
    check: raises ValueError for a combination of constructor settings that makes no sense.
    counts_steps: False if `update` uses `t` only to tell the first step from the rest. The count is then not stored.
    """

    def __init__(
        self,
        name: str,
        update: Callable[..., Any],
        *,
        state: Mapping[str, Slot] | None = None,
        defaults: Mapping[str, Any] | None = None,
        form: Mapping[str, Any] | None = None,
        conventions: Mapping[str, Mapping[str, Any]] | None = None,
        usually_zero: tuple[str, ...] = (),
        check: Callable[[Mapping[str, Any]], None] | None = None,
        counts_steps: bool = True,
    ) -> None:
        self.name, self.update, self.state = name, update, dict(state or {})
        self.form, self.usually_zero, self.check = dict(form or {}), usually_zero, check
        self.keeps_step = counts_steps and "t" in inspect.signature(update).parameters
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
            if not isinstance(value, bool | str)
        }
        self.switches = tuple(name for name in examples if name not in self.numbers)
        self._check_slots(examples)
        self.fingerprint(self.recipe(examples))

    def __repr__(self) -> str:
        return f"<Rule {self.name}>"

    def placeholder(self, name: str) -> Symbol:
        """A symbol for a slot's value, whatever its storage."""
        return leaf(name, TENSOR if self.state[name].kind == "scalar" else ELEMENT)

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

    def check_values(self, settings: Mapping[str, Any]) -> None:
        """Raises unless each of these complete settings is in its range."""
        if settings["lr"] is None and self.conventions[settings["convention"]]["lr"] is None:
            raise ValueError(f"{self.name} has no default learning rate in {settings['convention']!r}: pass one")
        for name, length in self.numbers.items():
            check_setting(name, settings[name], length)
        for name in self.form:
            choices = {convention[name] for convention in self.conventions.values()}
            if isinstance(self.form[name], str) and settings[name] not in choices:
                raise ValueError(f"Invalid {name} value: {settings[name]!r}. Choose from {sorted(choices)}")

    def recipe(self, settings: Mapping[str, Any]) -> "Recipe":
        """The part of these complete settings that decides the kernel."""
        # Coupled decay of 0 must vanish, or an infinite weight would turn into NaN.
        vanishing = self.usually_zero if settings["decoupled_weight_decay"] else (*self.usually_zero, "weight_decay")
        fixed = [(name, settings[name]) for name in self.switches]
        fixed += [(name, 0.0) for name in vanishing if _is_zero(settings[name])]
        if settings["max_grad_value"] is None:
            fixed.append(("max_grad_value", None))
        slots = (name for name, slot in self.state.items() if not (slot.when and _is_zero(settings[slot.when])))
        return Recipe(self, tuple(fixed), tuple(slots))

    def trace(
        self, recipe: "Recipe", read: Callable[[str], Symbol], g: Symbol, p: Symbol, t: Symbol, resolution: Value
    ) -> tuple[Symbol, dict[str, Symbol]]:
        """Runs `update` on symbols. Gives the change, and the new state by slot name."""
        slots = {name: read(name) if name in recipe.slots else None for name in self.state}
        offered = {"g": g, "p": p, "t": t, "h": Hyperparameters(recipe, resolution), **slots}
        wanted = inspect.signature(self.update).parameters
        if unknown := [name for name in wanted if name not in offered]:
            raise TraceError(f"{self.name}'s update asks for {unknown[0]!r}. It may ask for: {', '.join(offered)}")
        try:
            result = self.update(**{name: offered[name] for name in wanted})
        except (TypeError, AttributeError, NameError) as error:
            raise TraceError(self._locate(error)) from error
        change, *values = result if isinstance(result, tuple) else (result,)
        new = dict(zip(slots, values, strict=False))
        if len(values) != len(slots) or any(value is None for value in (change, *map(new.get, recipe.slots))):
            raise TraceError(f"{self.name}'s update must return: {', '.join(['the change', *slots])}")
        state = {name: lift(new[name]) for name in recipe.slots}
        for name, value in state.items():
            if self.state[name].kind == "scalar" and value.varies:
                raise TraceError(f"{self.name}'s scalar slot {name!r} may depend only on h, t and scalar slots")
        return lift(change), state

    def fingerprint(self, recipe: "Recipe") -> tuple[int, ...]:
        """Traces `update` now. The result changes when its arithmetic does, even inside a function that it calls."""
        change, state = self.trace(recipe, self.placeholder, leaf("g", ELEMENT), leaf("p", ELEMENT), leaf("t"), 0.0)
        return tuple(map(id, (change, *state.values())))

    def _locate(self, error: Exception) -> str:
        source = inspect.getfile(self.update)
        frame = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == source][-1]
        advice = (
            "" if isinstance(error, TraceError) else f". A rule may use arithmetic, abs and steprule's {VOCABULARY}"
        )
        return f"{frame.filename}, line {frame.lineno}: {frame.line}\n{self.name} cannot be traced: {error}{advice}"

    def _check_slots(self, settings: Mapping[str, Any]) -> None:
        for name, slot in self.state.items():
            reference = self.state.get(slot.relative_to or "")
            if slot.kind not in ("signed", "square", "magnitude", "scalar"):
                raise ValueError(f"slot {name!r} has the unknown kind {slot.kind!r}")
            if slot.relative_to and (not reference or reference.kind not in ("square", "magnitude") or reference.when):
                raise ValueError(f"slot {name!r} must be relative to a square or magnitude slot that always exists")
            for setting in (slot.when, slot.initial):
                if isinstance(setting, str) and setting not in settings:
                    raise ValueError(f"slot {name!r} names the unknown setting {setting!r}")
        keys = ["step", "weight", "grad", *(slot.key for slot in self.state.values())]
        if len(set(keys)) < len(keys):
            raise ValueError("each slot needs a key of its own, other than 'step', 'weight' and 'grad'")


def _is_zero(value: Any) -> bool:
    """Arrays never count as zero: they may be traced, on a device, or changed in place."""
    return value is None or (isinstance(value, int | float) and value == 0)


@dataclass(frozen=True)
class Recipe:
    """A rule with its switches set. Numbers stay open, so a schedule never needs a new kernel."""

    rule: Rule
    fixed: tuple[tuple[str, Any], ...]
    slots: tuple[str, ...]


class Hyperparameters:
    """The `h` that a rule sees. `h.resolution` is the relative rounding error of its stored state."""

    def __init__(self, recipe: Recipe, resolution: Value) -> None:
        for name, length in recipe.rule.numbers.items():
            symbols = tuple(leaf(("setting", name, index)) for index in range(length or 1))
            setattr(self, name, symbols if length else symbols[0])
        vars(self).update(recipe.fixed, resolution=resolution)

    def __getattr__(self, name: str) -> Any:
        raise TraceError(f"there is no setting {name!r}. Add it to the rule's defaults")
