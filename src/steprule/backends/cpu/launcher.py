"""Runs a pass over a table of CPU tensors in one native call."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from steprule.backends.chunks import SPILL, START, STOP, TABLE_ROW, Table, cut
from steprule.backends.cpu.driver import CURSOR_BYTES, Job, load_driver
from steprule.backends.cpu.kernel import Kernel, compile_pass
from steprule.backends.cpu.memory import ViewAxes
from steprule.backends.cpu.threads import ELEMENTS_PER_THREAD, POOL_SIZE, run_with_threads
from steprule.backends.launcher import Controls, SettingsTable
from steprule.graph.passes import Pass
from steprule.graph.shapes import ELEMENT
from steprule.program import Program
from steprule.storage.blocks import BLOCK_LENGTH
from steprule.table import GROUP, count_of, stride_of

CHUNK_LENGTH = 16384
# With this many, longer chunks still keep every thread busy. A total's chunks never change, as they decide its order.
_PLENTY_OF_CHUNKS = 1024
# Reaching a chunk takes about as long as stepping this many elements.
_CHUNK_COST = 32
# A chunk may spill a whole row of totals, so it takes enough rows to make that a small part of its work. This number
# also keeps 8-bit blocks whole.
_ROWS_FOR_A_SPILL = BLOCK_LENGTH


class _Ready(NamedTuple):
    """A job that can be run. `memory` keeps alive what it points to."""

    run: Callable[..., None]
    cost: int
    totals: np.ndarray
    memory: tuple[object, ...]


class CpuLauncher:
    """`view_axes` describes weights that must be gathered element by element."""

    def __init__(self, program: Program, table: Table, thread_limit: Callable[[], int], view_axes: ViewAxes) -> None:
        self._program, self._table, self._thread_limit, self._view_axes = program, table, thread_limit, view_axes
        self._cursors = np.zeros((POOL_SIZE, CURSOR_BYTES // 8), np.int64)
        self._element_chunks: Table | None = None
        self._ready: dict[Pass, _Ready] = {}
        # Compiling can fail or be interrupted, so it is over before any batch is written.
        load_driver()
        for stage in program.update:
            for each in stage:
                self._kernel(each)

    def use_chunks(self, chunks: Table) -> None:
        """For a program without axes, in place of chunks that cover each tensor from end to end."""
        self._element_chunks = chunks
        self._ready.clear()

    def run(self, each: Pass, settings: SettingsTable, controls: Controls) -> None:
        run, cost, _, _ = self._ready.get(each) or self._make_ready(each, settings)
        scale, go, window_ends = controls
        args = (settings.host_address(), float(scale), float(go), float(window_ends))
        if cost < 2 * ELEMENTS_PER_THREAD:
            run(*args, 1, 0)
        else:
            run_with_threads(run, args, cost, self._thread_limit())

    def totals(self, each: Pass) -> list[float]:
        return self._ready[each].totals.sum(axis=0).tolist()

    def _make_ready(self, each: Pass, settings: SettingsTable) -> _Ready:
        program, table, driver = self._program, self._table, load_driver()
        kernel = self._kernel(each)
        chunks = self._cut(each)
        spills = self._make_room_for_spills(each, chunks) if each.axis_totals else None
        scalars = np.zeros((len(table), 1 + len(each.scalars) + 2 * len(self._view_axes)), np.int64)
        if self._view_axes:
            scalars[:, 1 + len(each.scalars) :] = np.ravel(self._view_axes)
        totals = np.zeros((len(chunks), len(each.tensor_totals)))
        job = Job(
            prepare=kernel.prepare.address,
            sweep=kernel.sweep.address,
            finish=kernel.finish.address if kernel.finish else 0,
            work=driver.work.address,
            needs_grad=program.needs_grad(each),
            flushes_subnormals=not program.variant.keeps_subnormals,
            tensors=len(table),
            table=table.ctypes.data,
            table_bytes=8 * table.shape[1],
            group_offset=8 * program.table.column(GROUP),
            settings_bytes=8 * settings.table.shape[1],
            scalars=scalars.ctypes.data,
            scalars_bytes=8 * scalars.shape[1],
            chunk_count=len(chunks),
            chunks=chunks.ctypes.data,
            totals=totals.ctypes.data,
            totals_bytes=8 * totals.shape[1],
            cursors=self._cursors.ctypes.data,
        )
        fields = np.array(job, np.int64)
        cost = int((chunks[:, STOP] - chunks[:, START]).sum()) + _CHUNK_COST * len(chunks)
        memory = (fields, scalars, chunks, spills)
        self._ready[each] = _Ready(partial(driver.run, fields.ctypes.data), cost, totals, memory)
        return self._ready[each]

    def _kernel(self, each: Pass) -> Kernel:
        return compile_pass(each, self._program.table, self._program.precision, len(self._view_axes))

    def _facts(self, name: str) -> Table:
        return self._table[:, self._program.table.column(name)]

    def _cut(self, each: Pass) -> Table:
        if each.domain is ELEMENT and self._element_chunks is not None:
            return self._element_chunks
        counts = self._facts(count_of(each.domain))
        if not each.totals and counts.sum() >= _PLENTY_OF_CHUNKS * CHUNK_LENGTH:
            return cut(counts, 4 * CHUNK_LENGTH)
        if not each.axis_totals:
            return cut(counts, CHUNK_LENGTH)
        return cut(counts, np.maximum(CHUNK_LENGTH, _ROWS_FOR_A_SPILL * self._spill_lengths(each)))

    def _spill_lengths(self, each: Pass) -> Table:
        strides = (self._facts(stride_of(each.axis_to(array))) for array in each.axis_totals)
        return sum(strides, np.zeros(len(self._table), np.int64))

    def _make_room_for_spills(self, each: Pass, chunks: Table) -> np.ndarray:
        lengths = self._spill_lengths(each)[chunks[:, TABLE_ROW]]
        # A tensor's first chunk begins all of its totals itself.
        lengths[chunks[:, START] == 0] = 0
        spills = np.empty(lengths.sum(), self._program.precision)
        chunks[:, SPILL] = spills.ctypes.data + (lengths.cumsum() - lengths) * spills.itemsize
        return spills
