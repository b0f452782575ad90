"""Parameters that are stepped by the framework's own operations, which check their arguments themselves."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from operator import attrgetter, eq
from typing import Any

from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.items import Feed, Item, fit_gradient, naming
from steprule.kernels.array import Evaluator
from steprule.kernels.batched import BatchedRun, can_batch
from steprule.kernels.eager import library_operations, run_eagerly
from steprule.kernels.program import CONTROLS, Program
from steprule.storage.noise import POSITION
from steprule.trace import TENSOR, Symbol

_signature = attrgetter("shape", "dtype", "device")


class ArrayBatch:
    def __init__(self, host: Host, items: list[Item]) -> None:
        self.host, self.items, self.blueprint, self.sharding = host, items, items[0].blueprint, items[0].sharding
        self.lazy = items[0].feed is Feed.ROWS
        self.groups: Sequence[Mapping[str, Any]] = ()
        self._counters = [array for array in self.blueprint.kept if array.varies == TENSOR]
        self._ops = library_operations(host, self.blueprint.precision)
        self._evaluators: dict[Program, tuple[Evaluator, Evaluator]] = {}
        self._wrapped = any(host.local(item.param) is not item.param for item in items)
        self._planned = list(self._signatures())

    def _signatures(self) -> Iterator[Any]:
        state = ([item.state[array.key] for item in self.items] for array in self.blueprint.kept)
        return map(_signature, chain([item.param for item in self.items], *state))

    def is_current(self) -> bool:
        """Checked before any batch runs, so that an operation cannot fail with the step half done."""
        try:
            return all(map(eq, self._signatures(), self._planned))
        except (KeyError, AttributeError):
            return False

    def take_gradient(self, index: int, grad: Any) -> bool:
        """Whether the gradient of the item at this index has the dtype that was planned for."""
        host, item = self.host, self.items[index]
        ordinary = not (self._wrapped or self.lazy) and type(grad) is host.array_type and host.is_strided(grad)
        if ordinary and _signature(grad) == self._planned[index]:
            item.grad = grad
            return self.blueprint.grad_dtype == self.blueprint.weight_dtype
        with naming(item.name):
            item.grad = fit_gradient(host, item.param, grad, self.lazy)
        return host.dtype(item.grad[1] if self.lazy else item.grad) == self.blueprint.grad_dtype

    def run(self, program: Program, table: GroupTable, controls: tuple[Any, Any, Any]) -> Any:
        if program not in self._evaluators:
            head = [program.active, *program.counter_stores.values(), *program.scalars]
            self._evaluators[program] = Evaluator(head), Evaluator(program.outputs)
        items = [item for item in self.items if item.grad is not None or not program.needs_grad]
        counts = ([item.state[array.key].item() for item in items] for array in self._counters)
        positions = [item.position if program.needs_index or item.alone else -1 for item in items]
        # Tensors that agree in all of these share their scalars.
        cohorts: dict[tuple[Any, ...], list[Item]] = {}
        for item, key in zip(items, zip([item.group for item in items], positions, *counts, strict=True), strict=True):
            cohorts.setdefault(key, []).append(item)
        numbers, total = table.on_host(), 0.0
        for (group, position, *counters), cohort in cohorts.items():
            leaves: dict[Any, Any] = dict(zip(program.settings, numbers[group].tolist(), strict=True))
            leaves |= dict(zip(self._counters, counters, strict=True)) | {POSITION.detail: position}
            leaves |= {symbol.detail: float(value) for symbol, value in zip(CONTROLS, controls, strict=True)}
            differentiable = bool(table.settings[group].get("differentiable"))
            if differentiable:
                leaves |= self._settings_with_history(self.groups[group], program)
            total += self._run_cohort(program, cohort, leaves, differentiable)
        return total

    def _settings_with_history(self, group: Mapping[str, Any], program: Program) -> dict[Any, Any]:
        lengths = self.blueprint.recipe.rule.numbers
        values = {
            (kind, name, at): group[name][at] if lengths[name] else group[name]
            for kind, name, at in program.settings
            if name in group
        }
        return {key: value.reshape(()) for key, value in values.items() if getattr(value, "requires_grad", False)}

    def _run_cohort(self, program: Program, items: list[Item], leaves: dict[Any, Any], differentiable: bool) -> float:
        head, body = self._evaluators[program]
        known: dict[Symbol, Any] = {symbol: leaves[symbol.detail] for symbol in head.leaves}
        active, *values = head(self._ops, known)
        for array, value in zip(program.counter_stores, values, strict=False):
            self.host.fill(
                [item.state[array.key] for item in items], value if isinstance(value, float) else value.item()
            )
        if not active:
            return 0.0
        whole = {array.key: [item.state[array.key] for item in items] for array in self.blueprint.kept if array.varies}
        whole["weight"] = [item.param for item in items]
        if self._wrapped:
            whole = {key: list(map(self.host.local, column)) for key, column in whole.items()}
        columns = {**whole, "grad": [item.grad for item in items]}
        if self.lazy:
            columns = {
                key: [array[item.grad[0]] for array, item in zip(column, items, strict=True)]
                for key, column in whole.items()
            }
            columns["grad"] = [item.grad[1] for item in items]
        total, each = 0.0, None if differentiable or not can_batch(program) else self.host.batched(whole["weight"])
        if each:
            BatchedRun(each, self._ops, known)(program, columns)
        for at, item in enumerate(() if each else items):
            arrays = {key: column[at] for key, column in columns.items()}
            args = (known, program.precision, item.geometry.order, differentiable)
            total += run_eagerly(self.host, body, list(program.stores), arrays, arrays, *args)
        for array in program.stores if self.lazy else ():
            for item, table, rows in zip(items, whole[array.key], columns[array.key], strict=True):
                table[item.grad[0]] = rows
        return total
