"""Parameters that are stepped together: by one fused kernel, or by array operations."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.items import Feed, Item
from steprule.engine.probe import EMPTY_ADDRESS
from steprule.kernels.array import Evaluator
from steprule.kernels.batched import BatchedRun, can_batch
from steprule.kernels.chunks import GRAD_SHIFT, WEIGHT_SHIFT, Table, cut_runs
from steprule.kernels.cpu import CHUNK_LENGTH
from steprule.kernels.eager import library_operations, run_eagerly
from steprule.kernels.program import CONTROLS, Program
from steprule.storage.array import ITEM_BYTES, Array
from steprule.storage.noise import POSITION
from steprule.trace import TENSOR, Symbol

Controls = tuple[Any, Any, Any]


class FusedBatch:
    """The plan watches this batch's weights, then each kind of state in turn, starting at index `first`."""

    def __init__(self, host: Host, items: list[Item], first: int, first_position: int) -> None:
        self.items, self.blueprint, self.sharding = items, items[0].blueprint, items[0].sharding
        self.params, self.states = [item.param for item in items], [item.state for item in items]
        self.getters = [itemgetter(array.key) for array in self.blueprint.kept]
        count, width = len(items), len(self.blueprint.arrays)
        self.table = np.zeros((count, width + 2), np.int64)
        self.table[:, width:] = [(item.position, item.group) for item in items]
        self.watched = count * (width - 1)
        kept = first + np.arange(self.watched).reshape(width - 1, count).T
        self.sources, self._addresses = (
            np.column_stack([self.table[:, width] - first_position, kept]),
            self.table[:, :width],
        )
        sizes = np.array([item.geometry.size for item in items], np.int64)
        self.spans = np.array([item.span for item in items], np.int64)
        self.launcher = host.launcher(items[0].path, host.local(items[0].param), self.table, sizes)
        self.run = self.launcher.run
        if not items[0].geometry.dense:
            self.launcher.use_chunks(np.concatenate([_runs_of_view(row, item) for row, item in enumerate(items)]))

    def follow(self, addresses: Table) -> None:
        self._addresses[...] = addresses[self.sources]

    def use_rows(self, host: Host) -> None:
        """Points the kernel at the rows of a sparse gradient. Such a batch has one parameter."""
        (item,) = self.items
        if item.grad is None:
            self.table[0, 0] = 0
            return
        rows, values = item.grad
        width = item.geometry.size // max(item.geometry.shape[0], 1)
        self.table[0, 0] = host.address(values) or EMPTY_ADDRESS
        starts = np.asarray(rows) * width
        shifts = (np.arange(len(starts)) * width - starts) * ITEM_BYTES[self.blueprint.grad_dtype]
        self.launcher.use_chunks(cut_runs(0, starts, width, CHUNK_LENGTH, GRAD_SHIFT, shifts))


def _runs_of_view(row: int, item: Item) -> Table:
    view = item.geometry
    starts = np.arange(0, view.size, view.run)
    places = np.array(view.strides) @ np.unravel_index(starts, view.shape)
    shifts = (places - starts) * ITEM_BYTES[item.blueprint.weight_dtype]
    return cut_runs(row, starts, view.run, CHUNK_LENGTH, WEIGHT_SHIFT, shifts)


class ArrayBatch:
    """Everything here goes through the framework's own operations, which check their arguments."""

    def __init__(self, host: Host, items: list[Item]) -> None:
        self.host, self.items, self.blueprint, self.sharding = host, items, items[0].blueprint, items[0].sharding
        self.groups: Sequence[Mapping[str, Any]] = ()
        self._keys = [array.key for array in self.blueprint.kept]
        self._counters = [array for array in self.blueprint.kept if array.varies == TENSOR]
        self._ops = library_operations(host, self.blueprint.precision)
        self._evaluators: dict[Program, tuple[Evaluator, Evaluator]] = {}
        self._planned = self._signatures()

    def _signatures(self) -> list[Any]:
        arrays: list[Any] = [array for item in self.items for array in (item.param, *map(item.state.get, self._keys))]
        return [(x.shape, x.dtype, x.device) if self.host.is_array(x) else None for x in arrays]

    def is_current(self) -> bool:
        return self._signatures() == self._planned

    def run(self, program: Program, table: GroupTable, controls: Controls) -> Any:
        if program not in self._evaluators:
            head = [program.active, *program.counter_stores.values(), *program.scalars]
            self._evaluators[program] = Evaluator(head), Evaluator(program.outputs)
        cohorts: dict[Any, list[Item]] = {}
        for item in self.items:
            if item.grad is not None or not program.needs_grad:
                counts = tuple(item.state[array.key].item() for array in self._counters)
                position = item.position if program.needs_index or item.alone or item.feed is Feed.ROWS else -1
                cohorts.setdefault((item.group, position, counts), []).append(item)
        numbers, total = table.on_host(), 0.0
        for (group, position, counts), items in cohorts.items():
            leaves = dict(zip(program.settings, numbers[group].tolist(), strict=True))
            leaves |= dict(zip(self._counters, counts, strict=True)) | {POSITION.detail: position}
            leaves |= {symbol.detail: float(value) for symbol, value in zip(CONTROLS, controls, strict=True)}
            differentiable = bool(table.settings[group].get("differentiable"))
            if differentiable:
                leaves |= self._settings_with_history(self.groups[group], program)
            total = total + self._run_cohort(program, items, leaves, differentiable)
        return total

    def _settings_with_history(self, group: Mapping[str, Any], program: Program) -> dict[Any, Any]:
        lengths = self.blueprint.recipe.rule.numbers
        values = {
            (kind, name, at): group[name][at] if lengths[name] else group[name]
            for kind, name, at in program.settings
            if name in group
        }
        return {key: value.reshape(()) for key, value in values.items() if getattr(value, "requires_grad", False)}

    def _run_cohort(self, program: Program, items: list[Item], leaves: dict[Any, Any], differentiable: bool) -> Any:
        head, body = self._evaluators[program]
        known: dict[Symbol, Any] = {symbol: leaves[symbol.detail] for symbol in head.leaves}
        active, *values = head(self._ops, known)
        for array, value in zip(program.counter_stores, values, strict=False):
            for item in items:
                self.host.assign(item.state[array.key], value if isinstance(value, float) else value.item())
        if not active:
            return 0.0
        members = [self._arrays(item) for item in items]
        each = None if differentiable or not can_batch(program) else self.host.batched(members[0]["weight"])
        total = 0.0
        if each:
            BatchedRun(each, self._ops, known)(
                program, {key: [arrays[key] for arrays in members] for key in members[0]}
            )
        for item, arrays in zip(items, members, strict=True):
            if not each:
                args = (known, program.precision, item.geometry.order, differentiable)
                total = total + run_eagerly(self.host, body, list(program.stores), arrays, arrays, *args)
            if item.feed is Feed.ROWS:
                for array in program.stores:
                    self._whole(item, array)[item.grad[0]] = arrays[array.key]
        return total

    def _whole(self, item: Item, array: Array) -> Any:
        return self.host.local(item.param if array.key == "weight" else item.state[array.key])

    def _arrays(self, item: Item) -> dict[str, Any]:
        arrays = {array.key: self._whole(item, array) for array in self.blueprint.arrays[1:] if array.varies}
        if item.feed is Feed.ROWS:
            rows, values = item.grad
            return {"grad": values, **{key: whole[rows] for key, whole in arrays.items()}}
        return {"grad": item.grad, **arrays}
