"""Runs a program over a table of CPU tensors in one native call."""

from functools import cache
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from steprule.kernels.chunks import ROW, START, STOP, Table, cut
from steprule.kernels.native import call_float, compile_cached, swap_float_mode, take_next
from steprule.kernels.program import Program
from steprule.kernels.threads import run_in_parallel
from steprule.kernels.vector import compile_program

CHUNK_LENGTH = 16384
_FLUSH_TO_ZERO = 0x8000
_CACHE_LINE_WORDS = 16


@register_jitable
def _prepare(prepare: int, needs_grad: bool, table: Any, settings: Any, controls: Any, scalars: Any) -> None:
    for row in range(len(table)):
        active = 0.0
        if table[row, 0] or not needs_grad:
            group = settings.ctypes.data + table[row, -1] * settings.strides[0]
            cells = scalars.ctypes.data + row * scalars.strides[0]
            active = call_float(
                prepare, (table.ctypes.data + row * table.strides[0], group, controls.ctypes.data, cells)
            )
        scalars[row, -1] = active != 0


@register_jitable
def _sweep(sweep: int, table: Any, scalars: Any, chunks: Any, at: int) -> float:
    row = chunks[at, ROW]
    if not scalars[row, -1]:
        return 0.0
    cells, chunk = scalars.ctypes.data + row * scalars.strides[0], chunks.ctypes.data + at * chunks.strides[0]
    return call_float(sweep, (table.ctypes.data + row * table.strides[0], cells, chunk, 0))


def _serial(
    prepare: int, sweep: int, needs_grad: bool, table: Any, settings: Any, controls: Any, scalars: Any, chunks: Any
) -> float:
    _prepare(prepare, needs_grad, table, settings, controls, scalars)
    # Stored state is never subnormal, but a product on the way may be.
    mode = swap_float_mode(-1, _FLUSH_TO_ZERO)
    total = 0.0
    for at in range(len(chunks)):
        total += _sweep(sweep, table, scalars, chunks, at)
    swap_float_mode(0, mode)
    return total


@register_jitable
def _work(
    thread: int, threads: int, cursors: Any, sweep: int, table: Any, scalars: Any, chunks: Any, totals: Any
) -> None:
    """Each thread takes its own share first, which its cache may still hold, and then helps the others."""
    mode = swap_float_mode(-1, _FLUSH_TO_ZERO)
    for turn in range(thread, thread + threads):
        share = turn - threads if turn >= threads else turn
        while True:
            at = take_next(cursors.ctypes.data + share * cursors.strides[0])
            if at >= cursors[share, 1]:
                break
            totals[at] = _sweep(sweep, table, scalars, chunks, at)
    swap_float_mode(0, mode)


def _parallel(
    prepare: int, sweep: int, needs_grad: bool, table: Any, settings: Any, controls: Any, scalars: Any, chunks: Any,
    totals: Any, cursors: Any, threads: int,
) -> float:  # fmt: skip
    _prepare(prepare, needs_grad, table, settings, controls, scalars)
    for thread in range(threads):
        cursors[thread, 0] = len(chunks) * thread // threads
        cursors[thread, 1] = len(chunks) * (thread + 1) // threads
    for thread in numba.prange(threads):
        _work(numba.int64(thread), threads, cursors, sweep, table, scalars, chunks, totals)
    # Adding in order gives the same total for any number of threads.
    total = 0.0
    for at in range(len(chunks)):
        total += totals[at]
    return total


_INT, _INTS, _FLOATS = types.int64, types.int64[:, ::1], types.float64[::1]
_ARGUMENTS = (_INT, _INT, types.boolean, _INTS, types.float64[:, ::1], _FLOATS, _INTS, _INTS)


@cache
def _load_serial() -> Any:
    return compile_cached(numba.njit, _ARGUMENTS, _serial, nogil=True)


@cache
def _load_parallel() -> Any:
    arguments = (*_ARGUMENTS, _FLOATS, _INTS, _INT)
    return compile_cached(numba.njit, arguments, _parallel, nogil=True, parallel=True, error_model="numpy")


class CpuLauncher:
    """`table` has a row for each tensor: its addresses, its position in the optimizer, and its group.

    The owner keeps the addresses true. A gradient address of 0 skips the row.
    """

    def __init__(self, table: Table, sizes: Table, thread_limit: Any) -> None:
        self.table, self._thread_limit = table, thread_limit
        self._controls = np.zeros(3)
        self._cursors = np.zeros((numba.config.NUMBA_NUM_THREADS, _CACHE_LINE_WORDS), np.int64)
        self._loaded: dict[Program, tuple[int, int, Table]] = {}
        self.use_chunks(cut(sizes, CHUNK_LENGTH))

    def use_chunks(self, chunks: Table) -> None:
        self._chunks, self._totals = chunks, np.zeros(len(chunks))
        self._elements = int((chunks[:, STOP] - chunks[:, START]).sum())

    def run(self, program: Program, settings: Any, controls: tuple[Any, Any, Any]) -> float:
        if program not in self._loaded:
            kernel = compile_program(program)
            scalars = np.zeros((len(self.table), len(program.scalars) + 1), np.int64)
            self._loaded[program] = kernel.prepare.address, kernel.sweep.address, scalars
        prepare, sweep, scalars = self._loaded[program]
        cells = self._controls
        cells[0], cells[1], cells[2] = map(float, controls)
        args = (prepare, sweep, program.needs_grad, self.table, settings.on_host(), cells, scalars, self._chunks)
        total = run_in_parallel(
            _load_parallel, (*args, self._totals, self._cursors), self._elements, self._thread_limit()
        )
        return _load_serial()(*args) if total is None else total
