"""Runs a program over a table of CPU tensors in one native call."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numba
import numpy as np
from numba import types

from steprule.kernels.chunks import COLUMNS, START, STOP, Table, cut
from steprule.kernels.native import (
    call64,
    call_float,
    compile_cached,
    peek64,
    peek_float,
    poke64,
    poke_float,
    swap_float_mode,
    take_next,
)
from steprule.kernels.program import Program
from steprule.kernels.threads import ELEMENTS_PER_THREAD, POOL_SIZE, run_with_threads
from steprule.kernels.vector import compile_program

CHUNK_LENGTH = 16384
# Reaching a chunk takes about as long as stepping this many elements.
_CHUNK_COST = 32
_FLUSH_TO_ZERO = 0x8000
_CHUNK_BYTES, _CURSOR_BYTES = 8 * len(COLUMNS), 128

# A job is one block of eight-byte fields, which is quicker to pass, and to compile for, than a dozen arrays.
(
    _PREPARE, _SWEEP, _WORK, _NEEDS_GRAD,
    _TABLE, _ROWS, _ROW_BYTES, _SCALARS, _SCALAR_BYTES, _SETTING_BYTES,
    _CHUNKS, _CHUNK_COUNT, _TOTALS, _CURSORS,
    _CONTROLS,
) = range(0, 120, 8)  # fmt: skip


def _work(job: int, thread: int, threads: int) -> int:
    """Each thread takes its own share first, which its cache may still hold, and then helps the others."""
    # Stored state is never subnormal, but a product on the way may be.
    mode = swap_float_mode(-1, _FLUSH_TO_ZERO)
    share, scalar_bytes = thread, peek64(job + _SCALAR_BYTES)
    while share < thread + threads:
        cursor = peek64(job + _CURSORS) + share % threads * _CURSOR_BYTES
        at = take_next(cursor)
        if at >= peek64(cursor + 8):
            share += 1
            continue
        chunk, total = peek64(job + _CHUNKS) + at * _CHUNK_BYTES, 0.0
        scalars = peek64(job + _SCALARS) + peek64(chunk) * scalar_bytes
        if peek64(scalars + scalar_bytes - 8):
            row = peek64(job + _TABLE) + peek64(chunk) * peek64(job + _ROW_BYTES)
            total = call_float(peek64(job + _SWEEP), (row, scalars, chunk, 0))
        poke_float(peek64(job + _TOTALS) + 8 * at, total)
    swap_float_mode(0, mode)
    return 0


def _run(job: int, settings: int, scale: float, go: float, due: float, threads: int, spread: int) -> float:
    poke_float(job + _CONTROLS, scale)
    poke_float(job + _CONTROLS + 8, go)
    poke_float(job + _CONTROLS + 16, due)
    row_bytes, scalar_bytes, count = peek64(job + _ROW_BYTES), peek64(job + _SCALAR_BYTES), peek64(job + _CHUNK_COUNT)
    for at in range(peek64(job + _ROWS)):
        row, scalars, active = peek64(job + _TABLE) + at * row_bytes, peek64(job + _SCALARS) + at * scalar_bytes, 0.0
        if peek64(row) or not peek64(job + _NEEDS_GRAD):
            group = settings + peek64(row + row_bytes - 8) * peek64(job + _SETTING_BYTES)
            active = call_float(peek64(job + _PREPARE), (row, group, job + _CONTROLS, scalars))
        poke64(scalars + scalar_bytes - 8, active != 0)
    for thread in range(threads):
        poke64(peek64(job + _CURSORS) + thread * _CURSOR_BYTES, count * thread // threads)
        poke64(peek64(job + _CURSORS) + thread * _CURSOR_BYTES + 8, count * (thread + 1) // threads)
    if threads > 1:
        call64(spread, (peek64(job + _WORK), job, threads))
    else:
        call64(peek64(job + _WORK), (job, 0, 1))
    # Adding in order gives the same total for any number of threads.
    total = 0.0
    for at in range(count):
        total += peek_float(peek64(job + _TOTALS) + 8 * at)
    return total


@cache
def _load() -> tuple[Any, Any]:
    whole, real = types.int64, types.float64
    work = compile_cached(numba.cfunc, whole(whole, whole, whole), _work, error_model="numpy")
    signature = real(whole, whole, real, real, real, whole, whole)
    return work, compile_cached(numba.njit, signature, _run, nogil=True, error_model="numpy")


class CpuLauncher:
    """`table` has a row for each tensor: its addresses, its position in the optimizer, and its group.

    The owner keeps the addresses true. A gradient address of 0 skips the row.
    """

    def __init__(self, table: Table, sizes: Table, thread_limit: Callable[[], int]) -> None:
        self._table, self._thread_limit = table, thread_limit
        self._cursors = np.zeros((POOL_SIZE, _CURSOR_BYTES // 8), np.int64)
        self._jobs: dict[Program, tuple[Callable[..., float], Table, Table]] = {}
        self.use_chunks(cut(sizes, CHUNK_LENGTH))

    def use_chunks(self, chunks: Table) -> None:
        self._chunks, self._totals = chunks, np.zeros(len(chunks))
        self._elements = int((chunks[:, STOP] - chunks[:, START]).sum()) + _CHUNK_COST * len(chunks)
        self._chunk_fields = (chunks.ctypes.data, len(chunks), self._totals.ctypes.data)
        for _, job, _ in self._jobs.values():
            job[_CHUNKS // 8 : _CURSORS // 8] = self._chunk_fields

    def _make_job(self, program: Program) -> tuple[Callable[..., float], Table, Table]:
        (work, run), kernel, table = _load(), compile_program(program), self._table
        scalars = np.zeros((len(table), len(program.scalars) + 1), np.int64)
        job = np.array([
            kernel.prepare.address, kernel.sweep.address, work.address, program.needs_grad,
            table.ctypes.data, len(table), 8 * table.shape[1],
            scalars.ctypes.data, 8 * scalars.shape[1], 8 * len(program.settings),
            *self._chunk_fields, self._cursors.ctypes.data,
            0, 0, 0,
        ], np.int64)  # fmt: skip
        self._jobs[program] = partial(run, job.ctypes.data), job, scalars
        return self._jobs[program]

    def run(self, program: Program, settings: Any, controls: tuple[Any, Any, Any]) -> float:
        run, (scale, go, due) = (self._jobs.get(program) or self._make_job(program))[0], controls
        args = (settings.host_address(), float(scale), float(go), float(due))
        if self._elements < 2 * ELEMENTS_PER_THREAD:
            return run(*args, 1, 0)
        return run_with_threads(run, args, self._elements, self._thread_limit())
