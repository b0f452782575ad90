"""With `lazy=True`, a sparse gradient steps only the rows that it holds. Each such parameter is a batch of its own."""

from collections.abc import Mapping

import numpy as np

from steprule.backends.arrays.library import Tensor
from steprule.backends.chunks import GRAD_SHIFT, Table, cut_runs
from steprule.backends.cpu.launcher import CHUNK_LENGTH, CpuLauncher
from steprule.backends.launcher import Scalar
from steprule.engine.host import Host
from steprule.engine.inputs import StepInputs, naming
from steprule.engine.planning.array_batch import ArrayBatch, Columns
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.fused_batch import FusedBatch
from steprule.engine.planning.gradients import GradientForm, Handling, check_gradient
from steprule.engine.planning.probe import EMPTY_ADDRESS
from steprule.graph.passes import Pass
from steprule.graph.symbols import Symbol
from steprule.storage.bits import ITEM_BYTES


def applies(host: Host, settings: Mapping[str, object], grad: Tensor) -> bool:
    return bool(settings["lazy"]) and host.gradients.is_sparse(grad)


def form_of(host: Host, param: Tensor, grad: Tensor) -> GradientForm:
    _, values = _rows_and_values(host, param, grad)
    return GradientForm(host.arrays.dtype(values), Handling.LAZY_ROWS)


def batch_for(host: Host, entry: Entry) -> ArrayBatch | FusedBatch:
    return _ArrayRows(host, [entry]) if entry.route.path == "array" else _FusedRows(host, [entry])


def sparsity_changed(host: Host, entries: list[Entry], grads: list[Tensor | None]) -> bool:
    """Whether a gradient of these entries of lazy groups has turned from sparse to dense, or back."""
    for entry in entries:
        grad = grads[entry.index]
        if grad is not None and host.gradients.is_sparse(grad) != (entry.handling is Handling.LAZY_ROWS):
            return True
    return False


def _rows_and_values(host: Host, param: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    check_gradient(host, param, grad)
    return host.gradients.sparse_rows(grad)


class _FusedRows(FusedBatch):
    """The kernel gets a chunk for each row, which points it at that row's values in the gradient."""

    _values: Tensor | None = None

    def take_gradients(self, inputs: StepInputs, grads: list[Tensor | None]) -> bool:
        (entry,), arrays = self.entries, self._host.arrays
        grad, grads[entry.index] = grads[entry.index], None
        if grad is not None:
            if entry.was_replaced(inputs):
                return False
            with naming(entry.name):
                rows, self._values = _rows_and_values(self._host, entry.param, grad)
            if arrays.dtype(self._values) != self.program.grad_dtype:
                return False
            geometry = entry.route.geometry
            width = geometry.size // max(geometry.shape[0], 1)
            starts = np.asarray(rows) * width
            shifts = (np.arange(len(starts)) * width - starts) * ITEM_BYTES[self.program.grad_dtype]
            assert isinstance(self._launcher, CpuLauncher)
            self._launcher.use_chunks(cut_runs(0, starts, width, CHUNK_LENGTH, GRAD_SHIFT, shifts))
        self._point_at_values()
        return True

    def follow(self, addresses: Table) -> None:
        super().follow(addresses)
        self._point_at_values()

    def _point_at_values(self) -> None:
        address = 0 if self._values is None else self._host.arrays.address(self._values) or EMPTY_ADDRESS
        self._table[0, self.program.table.column(self.program.grad)] = address

    def release(self) -> None:
        self._values = None


class _ArrayRows(ArrayBatch):
    """The rows are gathered, stepped like a dense parameter, and written back."""

    _rows: Tensor

    def _fitted(self, entry: Entry, grad: Tensor, weight_signature: object) -> Tensor:
        with naming(entry.name):
            self._rows, values = _rows_and_values(self._host, entry.param, grad)
        return values

    def _run_loop(
        self, each: Pass, entries: list[Entry], columns: Columns, known: dict[Symbol, Scalar], keep_history: bool
    ) -> None:
        grad = self.program.grad.key
        gathered = {key: [whole if key == grad else whole[self._rows]] for key, (whole,) in columns.items()}
        super()._run_loop(each, entries, gathered, known, keep_history)
        for array in each.stores:
            columns[array.key][0][self._rows] = gathered[array.key][0]
