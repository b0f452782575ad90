"""Brings a parameter's state into the form that its kernel expects: created, checked, moved or converted."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from steprule.engine.host import Host, Path
from steprule.kernels.array import Evaluator
from steprule.kernels.eager import run_eagerly
from steprule.kernels.program import GRAD_COUNT, STEP, Blueprint
from steprule.rules import Rule
from steprule.storage.array import Array, Stores
from steprule.storage.blocks import BLOCK_LENGTH
from steprule.storage.noise import POSITION, Noise
from steprule.storage.state import StateFormat
from steprule.storage.weights import REMAINDER, dropped_bits, widen
from steprule.trace import BLOCK, lift

FLOATS = ("float64", "float32", "bfloat16", "float16")


def stored_dtypes(host: Host, rule: Rule, state: Mapping[str, Any]) -> dict[str, str]:
    """How each slot that is present is held, by name. Scalar slots are left out.

    Whatever stands under a slot's own key was put there after any 8-bit codes, and so replaces them.
    """
    dtypes = {}
    for name, slot in rule.state.items():
        value = state.get(slot.key)
        if slot.kind != "scalar" and value is not None:
            dtypes[name] = host.dtype(host.local(value)) if host.is_array(value) else type(value).__name__
            if dtypes[name] not in FLOATS:
                raise ValueError(f"its state {slot.key!r} must be an array of floats, not {dtypes[name]}")
        elif slot.key not in state and f"{slot.key}_codes" in state:
            dtypes[name] = "int8"
    return dtypes


def plain_keys(rule: Rule) -> list[str]:
    """The keys that 8-bit state leaves free."""
    return [slot.key for slot in rule.state.values() if slot.kind != "scalar"]


def block_shape(shape: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Where blocks end with the rows, scales get a row each, and so can be sharded like the weight."""
    if rows_are_whole_blocks(shape):
        return shape[0], math.prod(shape[1:]) // BLOCK_LENGTH
    return (-(-size // BLOCK_LENGTH),)


def rows_are_whole_blocks(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and math.prod(shape[1:]) % BLOCK_LENGTH == 0


class Settler:
    """Works out one parameter's new state. It never changes the old, and raises ValueError if that cannot fit."""

    def __init__(self, host: Host, blueprint: Blueprint, param: Any, path: Path, copy: bool = False) -> None:
        self.host, self.blueprint, self.param, self.path, self.copy = host, blueprint, param, path, copy
        self.rule, self.weight = blueprint.recipe.rule, host.local(param)
        self.geometry = host.geometry(self.weight)
        # The old state, and its local arrays as they were read. One that needs no change keeps its object.
        self._old: Mapping[str, Any] = {}
        self._seen: dict[str, Any] = {}

    def settle(self, old: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
        """All of the new state. Entries that are not ours stay as they are."""
        old = self.host.usable_state(old, self.weight)
        blueprint, new, self._old = self.blueprint, dict(old), old
        stored = stored_dtypes(self.host, self.rule, old) if old else {}
        if STEP in blueprint.kept:
            # Without a count of its own, a rule can only ask whether its buffers are new.
            restarts = not self.rule.keeps_step and any(name not in stored for name in blueprint.recipe.slots)
            first = not self.rule.keeps_step and bool(stored)
            new[STEP.key] = self._counter(STEP.key, 0 if restarts else old.get(STEP.key, int(first)))
        new.pop(REMAINDER, None)
        arrays = self._slots(old, stored, settings, new) | self._remainder(old)
        for name in blueprint.recipe.slots:
            if (slot := self.rule.state[name]).kind == "scalar":
                new[slot.key] = self._counter(slot.key, old.get(slot.key, slot.first_value(settings)))
        if blueprint.accumulates:
            new[GRAD_COUNT.key] = self._counter(GRAD_COUNT.key, old.get(GRAD_COUNT.key, 0))
            arrays |= self._grad_sum(old, new[GRAD_COUNT.key])
        else:
            new.pop(GRAD_COUNT.key, None)
            new.pop(blueprint.grad_sum.key, None)
        for array, local in arrays.items():
            unchanged = array.key in self._seen and local is self._seen[array.key]
            new[array.key] = old[array.key] if unchanged else self.host.wrap(local, self.param, array.varies == BLOCK)
        return new

    def _counter(self, key: str, value: Any) -> Any:
        if not hasattr(value, "__float__") or any(extent != 1 for extent in getattr(value, "shape", ())):
            raise ValueError(f"its state {key!r} must be one number")
        return self.host.counter(value, self.weight, self.path, self.copy)

    def _slots(
        self, old: Mapping[str, Any], stored: dict[str, str], settings: Mapping[str, Any], new: dict[str, Any]
    ) -> dict[Array, Any]:
        slots, dtype = self.rule.state, self.blueprint.state_dtype
        names = [n for n in slots if n in stored or (n in self.blueprint.recipe.slots and slots[n].kind != "scalar")]
        first_values = {name: float(slots[name].first_value(settings)) for name in names if name not in stored}
        if dtype == "int8":
            for key in plain_keys(self.rule):
                new.pop(key, None)
        values: Mapping[str, Any] = old
        target = StateFormat(slots, dict.fromkeys(names, dtype), self.blueprint.state.precise)
        precise = {name for name, slot in slots.items() if f"{slot.key}_fine" in old}
        coded = [name for name, slot in slots.items() if f"{slot.key}_codes" in old]
        if current := [name for name in coded if stored.get(name) == "int8"]:
            # A quotient is decoded with the codes that it was stored against, even if those have been replaced.
            needed = [*current, *filter(None, (slots[name].relative_to for name in current))]
            if not set(needed) <= set(coded):
                raise ValueError("its 8-bit state is incomplete")
            held = StateFormat(slots, dict.fromkeys(needed, "int8"), precise)
            local = {array.key: self._read(old, array) for array in held.arrays}
            codes = [local[array.key] for array in held.arrays if array.key.endswith("_codes")]
            in_order = all(self.host.geometry(array).strides == self.geometry.packed for array in codes)
            unedited = current == coded and {*stored.values(), dtype} == {"int8"} and precise <= target.precise
            if in_order and unedited and not any(first_values.values()):
                return self._fit_or_fill(old, target.arrays)
            values = {**old, **self._run({self._plain(name): held.read(name) for name in current}, local, codes[0])}
        for array in StateFormat(slots, dict.fromkeys(coded, "int8"), precise).arrays:
            new.pop(array.key, None)
        if dtype != "int8":
            arrays = {target.formats[name].arrays[0]: first_values.get(name, 0.0) for name in names}
            return {array: self._fit_or_fill(values, [array], value)[array] for array, value in arrays.items()}
        return self._encode(values, names, first_values, new)

    def _encode(
        self, values: Mapping[str, Any], names: list[str], first_values: dict[str, float], new: dict[str, Any]
    ) -> dict[Array, Any]:
        blocks = StateFormat(self.rule.state, dict.fromkeys(names, "int8"), self.blueprint.state.precise)
        if len(first_values) == len(names) and not any(first_values.values()):
            return self._fit_or_fill({}, blocks.arrays)
        plain = {}
        for name in names:
            array = self._plain(name)
            plain[array.key] = self._fit_or_fill(values, [array], first_values.get(name, 0.0))[array]
            new.pop(array.key, None)
        stores = blocks.write({name: self._plain(name).load() for name in names}, Noise(lift(0)))
        encoded = self._run(stores, plain, self.weight)
        return {array: encoded[array.key] for array in blocks.arrays}

    def _grad_sum(self, state: Mapping[str, Any], count: Any) -> dict[Array, Any]:
        array = self.blueprint.grad_sum
        value = state.get(array.key)
        if self.host.is_array(value) and tuple(self.host.local(value).shape) != self.geometry.shape:
            if count > 0:
                raise ValueError(f"its state {array.key!r} has another shape: call flush() before you resize a weight")
            state = {}
        return self._fit_or_fill(state, [array])

    def _remainder(self, state: Mapping[str, Any]) -> dict[Array, Any]:
        """One that no longer fits restarts at zero, which loses less than the weight's own rounding."""
        wanted = self.blueprint.weight.remainder
        if wanted is None:
            return {}
        if not self.host.is_array(state.get(REMAINDER)):
            return self._fit_or_fill({}, [wanted])
        local = self.host.local(state[REMAINDER])
        if self.host.dtype(local) == "int8" and tuple(local.shape) == (*self.geometry.shape, 2):
            # A torch checkpoint holds 16 bits as two bytes.
            joined = self.host.fit(local, self.host.empty(local, "int8", tuple(local.shape)), "int8", copy=True)
            local = joined.view(self.host.xp.int16)[..., 0]
            state = {REMAINDER: local}
        held = Array(REMAINDER, self.host.dtype(local))
        if held.dtype not in ("int8", "int16") or tuple(local.shape) != self.geometry.shape:
            return self._fit_or_fill({}, [wanted])
        if held == wanted:
            return self._fit_or_fill(state, [wanted])
        local = self._read(state, held)
        converted = self._run({wanted: widen(held) >> dropped_bits(wanted)}, {REMAINDER: local}, local)
        return {wanted: self.host.fit(converted[REMAINDER], self.weight, wanted.dtype)}

    def _plain(self, name: str) -> Array:
        return Array(self.rule.state[name].key, self.blueprint.precision)

    def _shape(self, array: Array) -> tuple[int, ...]:
        return block_shape(self.geometry.shape, self.geometry.size) if array.varies == BLOCK else self.geometry.shape

    def _read(self, state: Mapping[str, Any], array: Array) -> Any:
        if not self.host.is_array(state.get(array.key)):
            raise ValueError(f"its state {array.key!r} is missing, or is not an array")
        local = self.host.local(state[array.key])
        if tuple(local.shape) != self._shape(array):
            raise ValueError(f"its state {array.key!r} has shape {tuple(local.shape)}, not {self._shape(array)}")
        dtype = self.host.dtype(local)
        if dtype != array.dtype and not (dtype in FLOATS and array.dtype in FLOATS):
            raise ValueError(f"its state {array.key!r} has dtype {dtype}, not {array.dtype}")
        self.host.check_memory(local, written=False)
        return local

    def _empty(self, array: Array, like: Any) -> Any:
        return self.host.empty(like, array.dtype, self._shape(array) if array.varies == BLOCK else None)

    def _fit_or_fill(self, state: Mapping[str, Any], arrays: Iterable[Array], value: float = 0.0) -> dict[Array, Any]:
        fitted = {}
        for array in arrays:
            if state.get(array.key) is None:
                fitted[array] = self._empty(array, self.weight)
                self.host.assign(fitted[array], value)
            else:
                local = self._read(state, array)
                like = self._empty(array, self.weight) if array.varies == BLOCK else self.weight
                fitted[array] = self.host.fit(
                    local, like, array.dtype, self.copy or bool(self.host.memory_fault(local, True))
                )
                if state is self._old:
                    self._seen[array.key] = local
        return fitted

    def _run(self, stores: Stores, sources: Mapping[str, Any], like: Any) -> dict[str, Any]:
        """New arrays, laid out like `like`, with the values of `stores`."""
        targets = {array.key: self._empty(array, like) for array in stores}
        order = self.host.geometry(like).order
        evaluator, precision = Evaluator(stores.values()), self.blueprint.precision
        run_eagerly(self.host, evaluator, list(stores), sources, targets, {POSITION: 0}, precision, order)
        return targets
