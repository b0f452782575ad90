"""Brings a parameter's state into the form that its program expects: created, checked, moved or converted."""

from collections.abc import Iterable, Mapping
from typing import Any

from steprule.backends.arrays.eager import EagerLoop
from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.library import Tensor
from steprule.backends.launcher import Scalar
from steprule.engine.allocation import FLOATS, check_memory, empty_for, filled_for, laid_out_like, shape_for
from steprule.engine.block_order import BLOCK_ORDER, number_of_order, with_codes_in_order
from steprule.engine.host import Arrays, Host, Path
from steprule.engine.inputs import ParamState
from steprule.graph.leaves import POSITION, Array, Stores
from steprule.graph.passes import Pass
from steprule.graph.shapes import BLOCK, ELEMENT, TENSOR
from steprule.graph.symbols import lift
from steprule.program import GRAD_COUNT, STEP, Program
from steprule.rules import Rule, Slot
from steprule.storage.average import AVERAGE, AVERAGE_COUNT, AVERAGE_REMAINDER
from steprule.storage.blocks import CODES, FINE
from steprule.storage.noise import SEED, SEEDS, UNDRAWN, Noise
from steprule.storage.state import StateFormat
from steprule.storage.weights import REMAINDER, dropped_bits, widen

# Local arrays, by what they are to the program.
Held = dict[Array, Tensor]


def fit_state(
    host: Host,
    program: Program,
    path: Path,
    param: Tensor,
    old: Mapping[str, Any],
    settings: Mapping[str, Any],
    copy: bool = False,
) -> ParamState:
    """All of the new state, with entries that are not ours left as they are. Raises ValueError if `old` cannot fit.

    `old` is never changed. Its arrays are used again where they fit, unless `copy` is set.
    """
    if not old and program.state_dtype != "int8":
        return _first_state(host, program, path, param, settings)
    return _Fitting(host, program, path, param, old, settings, copy).new_state()


def _first_state(host: Host, program: Program, path: Path, param: Tensor, settings: Mapping[str, Any]) -> ParamState:
    """What `_Fitting` would make of no state at all, but sooner."""
    arrays, weight, state = host.arrays, host.arrays.local(param), {}
    slots = {slot.key: slot for slot in program.variant.rule.state.values()}
    for array in program.kept:
        first = _first_value(slots[array.key], weight, settings) if array.key in slots else 0.0
        if array.key == AVERAGE:
            first = weight
        if array.varies is TENSOR:
            state[array.key] = host.state.counter(first, weight, path)
        else:
            state[array.key] = arrays.wrap(filled_for(arrays, array, weight, first), param, array.varies)
    if program.has_seed:
        state[SEED] = host.state.counter(UNDRAWN, weight, "cpu")
    return state


def _first_value(slot: Slot, weight: Tensor, settings: Mapping[str, Any]) -> Tensor | float:
    return weight if slot.kind == "copy" else float(slot.first_value(settings))


def stored_dtypes(arrays: Arrays, rule: Rule, state: Mapping[str, Any]) -> dict[str, str]:
    """How each slot that is present is held, by name. Scalar slots are left out.

    Whatever stands under a slot's own key was put there after any 8-bit codes, and so replaces them.
    """
    dtypes = {}
    for name, slot in rule.state.items():
        value = state.get(slot.key)
        if slot.varies is not TENSOR and value is not None:
            dtypes[name] = arrays.dtype(arrays.local(value)) if arrays.is_array(value) else type(value).__name__
            if dtypes[name] not in FLOATS:
                raise ValueError(f"its state {slot.key!r} must be an array of floats, not {dtypes[name]}")
        elif slot.key not in state and slot.key + CODES in state:
            dtypes[name] = "int8"
    return dtypes


def compactable_keys(program: Program) -> list[str]:
    """The keys that 8-bit state leaves free."""
    return [slot.key for name, slot in program.variant.rule.state.items() if program.dtype_of(name) == "int8"]


def computed(
    arrays: Arrays, stores: Stores, sources: Mapping[str, Tensor], like: Tensor, precision: str, step: float = 0.0
) -> Held:
    """New arrays, laid out like `like`, with the values of `stores`. Those may read the count, which is `step`."""
    each = Pass(ELEMENT, lift(True, "bool"), stores, {})
    targets = {array.key: empty_for(arrays, array, like) for array in stores}
    known = {POSITION: 0, STEP.load(): step}
    Evaluator(each.scalars)(arrays.library, "float64", known)
    EagerLoop(arrays.library, each, precision).run(sources, targets, known, arrays.geometry(like).order)
    return {array: targets[array.key] for array in stores}


class _Fitting:
    def __init__(
        self,
        host: Host,
        program: Program,
        path: Path,
        param: Tensor,
        old: Mapping[str, Any],
        settings: Mapping[str, Any],
        copy: bool,
    ) -> None:
        self._host, self._arrays, self._program, self._path = host, host.arrays, program, path
        self._param, self._settings, self._copy = param, settings, copy
        self._slots, self._weight = program.variant.rule.state, host.arrays.local(param)
        self._geometry = host.arrays.geometry(self._weight)
        self._old = host.state.usable(old, self._weight)
        if (order := self._old.get(BLOCK_ORDER)) is not None:
            self._old = with_codes_in_order(host.arrays, self._old, param, float(self._host_number(BLOCK_ORDER, order)))
        self._stored = stored_dtypes(host.arrays, program.variant.rule, self._old) if old else {}
        self._new: ParamState = dict(self._old)
        # The local arrays of the old state that need no change, and so keep their objects.
        self._unchanged: dict[str, Tensor] = {}

    def new_state(self) -> ParamState:
        program, old, new = self._program, self._old, self._new
        if STEP in program.kept:
            new[STEP.key] = self._counter(STEP.key, self._steps_taken())
        new.pop(REMAINDER, None)
        held = self._compactable_slots() | self._remainder()
        for name in program.variant.slots:
            slot = self._slots[name]
            if slot.varies is TENSOR:
                new[slot.key] = self._counter(slot.key, old.get(slot.key, slot.first_value(self._settings)))
            elif not slot.may_be_compact:
                first = _first_value(slot, self._weight, self._settings)
                # The first step reads the weight in a copy's place, but a lazy one reads only some of its rows.
                is_stale = slot.kind == "copy" and self._settings["lazy"] and not new[STEP.key]
                array = Array(slot.key, program.precision, slot.varies)
                held |= self._fit_or_fill({} if is_stale else old, [array], first)
        if program.accumulates:
            new[GRAD_COUNT.key] = self._counter(GRAD_COUNT.key, old.get(GRAD_COUNT.key, 0))
            held |= self._grad_sum(new[GRAD_COUNT.key])
        else:
            new.pop(GRAD_COUNT.key, None)
            new.pop(program.grad_sum.key, None)
        held |= self._average(held)
        for array, local in held.items():
            is_unchanged = self._unchanged.get(array.key) is local
            new[array.key] = old[array.key] if is_unchanged else self._arrays.wrap(local, self._param, array.varies)
        self._note_block_order(held)
        self._note_seed()
        return new

    def _note_block_order(self, held: Held) -> None:
        self._new.pop(BLOCK_ORDER, None)
        if self._param.ndim > 1 and any(array.varies is BLOCK for array in held):
            number, old = number_of_order(self._geometry), self._old.get(BLOCK_ORDER)
            self._new[BLOCK_ORDER] = self._host_number(BLOCK_ORDER, old if old == number else number)

    def _note_seed(self) -> None:
        seed = self._new.pop(SEED, None)
        if self._program.has_seed:
            if seed is None:
                # A run that began without one goes on as it was.
                seed = 0 if self._new[STEP.key] > 0 else UNDRAWN
            self._new[SEED] = self._host_number(SEED, seed)
            if not UNDRAWN <= float(self._new[SEED]) <= SEEDS:
                raise ValueError(f"its state {SEED!r} is {float(self._new[SEED])}, which is out of range")

    def _steps_taken(self) -> Scalar:
        if self._program.variant.keeps_step:
            return self._old.get(STEP.key, 0)
        # Without a count of its own, a rule can only ask whether its buffers are new.
        buffers = [name for name in self._program.variant.slots if self._slots[name].varies is not TENSOR]
        if any(name not in self._stored for name in buffers):
            return 0
        return self._old.get(STEP.key, 1 if self._stored else 0)

    def _host_number(self, key: str, value: Scalar) -> Tensor:
        """One that the planner reads, and no kernel."""
        return self._counter(key, value, "cpu")

    def _counter(self, key: str, value: Scalar, path: Path | None = None) -> Tensor:
        if not hasattr(value, "__float__") or any(extent != 1 for extent in getattr(value, "shape", ())):
            raise ValueError(f"its state {key!r} must be one number")
        return self._host.state.counter(value, self._weight, path or self._path, self._copy)

    def _compactable_slots(self) -> Held:
        """A slot that has been switched off is kept too, for when it is switched on again."""
        program, slots, stored = self._program, self._slots, self._stored
        wanted = {*stored, *program.variant.slots}
        names = [name for name, slot in slots.items() if slot.may_be_compact and name in wanted]
        to_code = [name for name in names if program.dtype_of(name) == "int8"]
        target = StateFormat(slots, dict.fromkeys(to_code, "int8"), program.state.precise)
        first_values = {name: float(slots[name].first_value(self._settings)) for name in names if name not in stored}
        coded = [name for name, slot in slots.items() if slot.key + CODES in self._old]
        old_format = self._format_of_codes(coded)
        for key in (*(array.key for array in old_format.arrays), *compactable_keys(program)):
            self._new.pop(key, None)
        # Missing codes start as zero bytes, which mean zero.
        keeps_codes = not any(map(first_values.get, to_code)) and self._codes_fit(coded, old_format, target)
        values = self._old if keeps_codes else {**self._old, **self._decoded(coded)}

        def fitted(name: str, array: Array) -> Tensor:
            return self._fit_or_fill(values, [array], first_values.get(name, 0.0))[array]

        dtypes = {name: program.dtype_of(name) for name in names if name not in to_code}
        floats = StateFormat(slots, dtypes, program.state.precise)
        held = {array: fitted(name, array) for name, array in zip(dtypes, floats.arrays, strict=True)}
        if keeps_codes or not to_code:
            return held | self._fit_or_fill(self._old, target.arrays)
        sources = {slots[name].key: fitted(name, self._plain(name)) for name in to_code}
        stores = target.write({name: self._plain(name).load() for name in to_code}, Noise(STEP.load()))
        # The same noise each time would bias state that is expanded and packed again on every step.
        step = float(self._new.get(STEP.key, 0))
        return held | computed(self._arrays, stores, sources, self._weight, program.precision, step)

    def _format_of_codes(self, names: list[str]) -> StateFormat:
        precise = {name for name in names if self._slots[name].key + FINE in self._old}
        return StateFormat(self._slots, dict.fromkeys(names, "int8"), precise)

    def _codes_fit(self, coded: list[str], old_format: StateFormat, target: StateFormat) -> bool:
        """Whether the right slots are 8-bit already, in blocks that follow the weight's memory order."""
        stored = {name: dtype for name, dtype in self._stored.items() if name in target.formats}
        if stored != dict.fromkeys(coded, "int8") or not old_format.precise <= target.precise:
            return False
        self._check_references(coded, coded)
        local = {array: self._read(self._old, array) for array in old_format.arrays}
        codes = [value for array, value in local.items() if array.varies is ELEMENT]
        return all(self._arrays.geometry(each).strides == self._geometry.packed for each in codes)

    def _check_references(self, names: list[str], coded: list[str]) -> list[str]:
        """A quotient is decoded with the codes that it was stored against, even if those have been replaced."""
        references = [reference for name in names if (reference := self._slots[name].relative_to)]
        if not set(references) <= set(coded):
            raise ValueError("its 8-bit state is incomplete")
        return references

    def _decoded(self, coded: list[str]) -> dict[str, Tensor]:
        """The values of the slots that are held as codes, by key."""
        names = [name for name in coded if self._stored.get(name) == "int8"]
        if not names:
            return {}
        held = self._format_of_codes([*names, *self._check_references(names, coded)])
        local = {array.key: self._read(self._old, array) for array in held.arrays}
        decoded = self._computed(
            {self._plain(name): held.read(name) for name in names}, local, local[held.arrays[0].key]
        )
        return {array.key: value for array, value in decoded.items()}

    def _grad_sum(self, count: Tensor) -> Held:
        array, state = self._program.grad_sum, self._old
        value = state.get(array.key)
        if self._arrays.is_array(value) and tuple(self._arrays.local(value).shape) != self._geometry.shape:
            if count > 0:
                raise ValueError(f"its state {array.key!r} has another shape: call flush() before you resize a weight")
            state = {}
        return self._fit_or_fill(state, [array])

    def _average(self, held: Held) -> Held:
        """A new one starts as the weight with its remainder, which is in `held`. Switching it off drops it."""
        average, weight, old = self._program.average, self._program.weight, self._old
        if average is None:
            for key in (AVERAGE, AVERAGE_REMAINDER, AVERAGE_COUNT.key):
                self._new.pop(key, None)
            return {}
        exists = old.get(AVERAGE) is not None
        self._new[AVERAGE_COUNT.key] = self._counter(AVERAGE_COUNT.key, old.get(AVERAGE_COUNT.key, int(exists)))
        if exists:
            return self._fit_or_fill(old, average.arrays)
        sources = {array.key: local for array, local in held.items()} | {weight.visible.key: self._weight}
        return self._computed(average.set_to(weight.read()), sources, self._weight)

    def _remainder(self) -> Held:
        """One that no longer fits restarts at zero, which loses less than the weight's own rounding."""
        arrays, state, wanted = self._arrays, self._old, self._program.weight.remainder
        if wanted is None:
            return {}
        if not arrays.is_array(state.get(REMAINDER)):
            return self._fit_or_fill({}, [wanted])
        local = arrays.local(state[REMAINDER])
        if arrays.dtype(local) == "int8" and tuple(local.shape) == (*self._geometry.shape, 2):
            # A torch checkpoint holds 16 bits as two bytes.
            pairs = arrays.empty(local, "int8", tuple(local.shape))
            arrays.assign(pairs, local)
            local = arrays.library.bitcast(pairs, "int16")[..., 0]
            state = {REMAINDER: local}
        held = Array(REMAINDER, arrays.dtype(local))
        if held.dtype not in ("int8", "int16") or tuple(local.shape) != self._geometry.shape:
            return self._fit_or_fill({}, [wanted])
        if held == wanted:
            return self._fit_or_fill(state, [wanted])
        local = self._read(state, held)
        converted = self._computed({wanted: widen(held) >> dropped_bits(wanted)}, {REMAINDER: local}, local)
        return {wanted: laid_out_like(arrays, converted[wanted], self._weight, wanted.dtype)}

    def _plain(self, name: str) -> Array:
        return Array(self._slots[name].key, self._program.precision)

    def _read(self, state: Mapping[str, Any], array: Array) -> Tensor:
        arrays, shape = self._arrays, shape_for(array, self._geometry)
        if not arrays.is_array(state.get(array.key)):
            raise ValueError(f"its state {array.key!r} is missing, or is not an array")
        local = arrays.local(state[array.key])
        if tuple(local.shape) != shape:
            raise ValueError(f"its state {array.key!r} has shape {tuple(local.shape)}, not {shape}")
        dtype = arrays.dtype(local)
        if dtype != array.dtype and not (dtype in FLOATS and array.dtype in FLOATS):
            raise ValueError(f"its state {array.key!r} has dtype {dtype}, not {array.dtype}")
        check_memory(arrays, local, written=False)
        return local

    def _fit_or_fill(self, state: Mapping[str, Any], wanted: Iterable[Array], first: Tensor | float = 0.0) -> Held:
        """Each array from `state`, or a new one that holds `first`."""
        arrays, fitted = self._arrays, {}
        for array in wanted:
            if state.get(array.key) is None:
                fitted[array] = filled_for(arrays, array, self._weight, first)
                continue
            local = self._read(state, array)
            like = self._weight if array.varies is ELEMENT else empty_for(arrays, array, self._weight)
            must_copy = self._copy or arrays.memory_fault(local, written=True) is not None
            fitted[array] = laid_out_like(arrays, local, like, array.dtype, must_copy)
            if state[array.key] is self._old.get(array.key):
                self._unchanged[array.key] = local
        return fitted

    def _computed(self, stores: Stores, sources: Mapping[str, Tensor], like: Tensor) -> Held:
        return computed(self._arrays, stores, sources, like, self._program.precision)
