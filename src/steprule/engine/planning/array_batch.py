"""Parameters that are stepped by the framework's own operations, which check their arguments themselves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter, eq
from typing import NamedTuple

from steprule.backends.arrays.batched import BatchedLoop, can_batch
from steprule.backends.arrays.eager import EagerLoop
from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.library import Tensor
from steprule.backends.launcher import Controls, Scalar
from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.inputs import Group, StepInputs, naming
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.gradients import fit_gradient
from steprule.graph.leaves import GRAD_ADDRESS, POSITION, Array
from steprule.graph.passes import Pass
from steprule.graph.reductions import extents_of
from steprule.graph.shapes import TENSOR
from steprule.graph.symbols import Symbol
from steprule.program import CONTROLS

_signature = attrgetter("shape", "dtype", "device")
# The arrays of several parameters, by key.
Columns = dict[str, list[Tensor]]


class _Runner(NamedTuple):
    """`numbers` are the arrays with one number for the tensor that the head reads."""

    head: Evaluator
    numbers: list[Array]
    loop: EagerLoop


class ArrayBatch:
    handles_gradients = True

    def __init__(self, host: Host, entries: list[Entry]) -> None:
        self._host, self.entries, self.program = host, entries, entries[0].route.program
        self._is_wrapped = any(host.arrays.local(entry.param) is not entry.param for entry in entries)
        self._plain_params = [entry.param for entry in entries if host.arrays.is_plain(entry.param)]
        self._planned_signatures = list(self._signatures())
        self._runners: dict[Pass, _Runner] = {}
        # These three last for one step. Gradients are by index.
        self._grads: dict[int, Tensor] = {}
        self._live_groups: Sequence[Group] = ()
        self._totals: dict[Array, float] = {}

    def _signatures(self) -> Iterator[object]:
        state = ([entry.state[array.key] for entry in self.entries] for array in self.program.kept)
        # A weight that has moved may now overlap another, and must then be stepped apart from it.
        addresses = map(self._host.arrays.address, self._plain_params)
        return chain(map(_signature, chain([entry.param for entry in self.entries], *state)), addresses)

    def take_gradients(self, inputs: StepInputs, grads: list[Tensor | None]) -> bool:
        """It checks weights and state as well, so that no operation can fail with the step half done."""
        try:
            if not all(map(eq, self._signatures(), self._planned_signatures)):
                return False
        except (KeyError, AttributeError):
            return False
        self._live_groups = inputs.groups
        for entry, signature in zip(self.entries, self._planned_signatures, strict=False):
            grad, grads[entry.index] = grads[entry.index], None
            if grad is None:
                continue
            if entry.was_replaced(inputs):
                return False
            self._grads[entry.index] = self._fitted(entry, grad, signature)
            if self._host.arrays.dtype(self._grads[entry.index]) != self.program.grad_dtype:
                return False
        return True

    def _fitted(self, entry: Entry, grad: Tensor, weight_signature: object) -> Tensor:
        if not self._is_wrapped and self._host.gradients.is_ordinary(grad) and _signature(grad) == weight_signature:
            return grad
        with naming(entry.name):
            return fit_gradient(self._host, entry.param, grad)

    def release(self) -> None:
        self._grads = {}

    def totals(self, each: Pass) -> Sequence[Scalar]:
        return [self._totals[array] for array in each.tensor_totals]

    def run(self, each: Pass, groups: GroupTable, controls: Controls) -> None:
        runner = self._runners.get(each) or self._make_runner(each)
        self._totals = dict.fromkeys(each.tensor_totals, 0.0)
        known_to_all = dict(zip(CONTROLS, map(float, controls), strict=True))
        settings_table, setting_leaves = groups.on_host(), [setting.load() for setting in self.program.table.settings]
        for entries in self._alike(each, runner):
            first = entries[0]
            keep_history = bool(groups.settings[first.group].get("differentiable"))
            known = known_to_all | dict(zip(setting_leaves, settings_table[first.group].tolist(), strict=False))
            known |= self._facts(first)
            known[GRAD_ADDRESS] = float(first.index in self._grads)
            for array in runner.numbers:
                number = self._array(first, array)
                known[array.load()] = number.clone() if keep_history and number.requires_grad else number.item()
            if keep_history:
                known |= self._settings_with_history(self._live_groups[first.group])
            active, *values = runner.head(self._host.arrays.library, "float64", known)
            for array, value in zip(each.counters, values, strict=False):
                self._set_counters([entry.state[array.key] for entry in entries], value)
            if active:
                self._run_loop(each, entries, self._columns(entries), known, keep_history)

    def _set_counters(self, counters: list[Tensor], value: Scalar) -> None:
        if isinstance(value, float):
            self._host.state.set_counters(counters, value)
        else:
            # It carries autograd's history.
            for counter in counters:
                self._host.arrays.assign(counter, value)

    def _make_runner(self, each: Pass) -> _Runner:
        head = Evaluator([each.active, *each.counters.values(), *each.scalars])
        numbers = [symbol.detail for symbol in head.leaves if isinstance(symbol.detail, Array)]
        loop = EagerLoop(self._host.arrays.library, each, self.program.precision)
        self._runners[each] = _Runner(head, numbers, loop)
        return self._runners[each]

    def _alike(self, each: Pass, runner: _Runner) -> list[list[Entry]]:
        """The entries that take part, with those together whose heads give the same values."""
        needs_grad = self.program.needs_grad(each)
        entries = [entry for entry in self.entries if entry.index in self._grads or not needs_grad]
        if each.needs_index or not self.program.is_elementwise:
            return [[entry] for entry in entries]
        counts = ([entry.state[array.key].item() for entry in entries] for array in runner.numbers)
        groups = [entry.group for entry in entries]
        apart = [entry.index if entry.shares_memory else None for entry in entries]
        with_gradient = [entry.index in self._grads for entry in entries]
        keys = zip(groups, apart, with_gradient, *counts, strict=True)
        alike = defaultdict(list)
        for entry, key in zip(entries, keys, strict=True):
            alike[key].append(entry)
        return list(alike.values())

    def _facts(self, entry: Entry) -> dict[Symbol, float]:
        if not self.program.table.extents:
            return {POSITION: entry.noise_key}
        extents = {extent: float(value) for extent, value in extents_of(entry.whole_shape).items()}
        return {POSITION: entry.noise_key, **extents}

    def _settings_with_history(self, group: Group) -> dict[Symbol, Tensor]:
        lengths, found = self.program.variant.rule.numbers, {}
        for setting in self.program.table.settings:
            if setting.name in group:
                value = group[setting.name][setting.part] if lengths[setting.name] else group[setting.name]
                if getattr(value, "requires_grad", False):
                    found[setting.load()] = value.reshape(())
        return found

    def _array(self, entry: Entry, array: Array) -> Tensor:
        return entry.scratch[array.key] if array.key in entry.scratch else entry.state[array.key]

    def _columns(self, entries: list[Entry]) -> Columns:
        """The local arrays that a loop may load or store."""
        program = self.program
        columns = {array.key: [entry.state[array.key] for entry in entries] for array in program.kept if array.varies}
        columns[program.weight.visible.key] = [entry.param for entry in entries]
        if self._is_wrapped:
            columns = {key: list(map(self._host.arrays.local, column)) for key, column in columns.items()}
        for array in program.scratch:
            columns[array.key] = [entry.scratch[array.key] for entry in entries]
        columns[program.grad.key] = [self._grads.get(entry.index) for entry in entries]
        return columns

    def _run_loop(
        self, each: Pass, entries: list[Entry], columns: Columns, known: dict[Symbol, Scalar], keep_history: bool
    ) -> None:
        program, host = self.program, self._host
        for_each = host.devices.for_each(columns[program.weight.visible.key])
        if for_each and not keep_history and can_batch(each, program.precision, known):
            ops = host.arrays.library.operations(program.precision)
            BatchedLoop(each, for_each, ops, known, program.never_negative).run(columns)
            return
        for at, entry in enumerate(entries):
            arrays = {key: column[at] for key, column in columns.items()}
            if keep_history:
                # Autograd must not link this step's scratch values to the last step's.
                for key in entry.scratch.keys() & {array.key for array in each.stores}:
                    arrays[key] = entry.scratch[key] = arrays[key].detach().clone()
            totals = self._runners[each].loop.run(arrays, arrays, known, entry.route.geometry.order, keep_history)
            for array, total in totals.items():
                if array.key not in entry.scratch:
                    self._totals[array] += _as_number(total)
                elif keep_history:
                    entry.scratch[array.key] = total
                elif array.varies is TENSOR:
                    host.arrays.assign(arrays[array.key], _as_number(total))
                else:
                    host.arrays.assign(arrays[array.key], total.reshape(arrays[array.key].shape))


def _as_number(value: Scalar) -> float:
    return value if isinstance(value, float) else float(value.item())
