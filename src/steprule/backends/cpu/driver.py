"""The native loop that runs any pass's kernel over a table of tensors, on one thread or several."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numba
from numba import types
from numba.core.ccallback import CFunc

from steprule.backends.chunks import COLUMNS, TABLE_ROW
from steprule.backends.cpu.native import (
    FLUSH_TO_ZERO,
    call64,
    compile_cached,
    peek64,
    poke64,
    poke_float,
    swap_float_mode,
    take_next,
)


class Job(NamedTuple):
    """One block of eight-byte fields, which is quicker to pass, and to compile for, than a dozen arrays.

    Arrays and functions are given by address, and each `_bytes` field is the size of a row of the array before it.
    """

    prepare: int
    sweep: int
    finish: int
    work: int
    needs_grad: int
    flushes_subnormals: int
    tensors: int
    table: int
    table_bytes: int
    group_offset: int
    settings_bytes: int
    # For each tensor: whether it is active, and then its scalars.
    scalars: int
    scalars_bytes: int
    chunk_count: int
    chunks: int
    # For each chunk: its share of the tensor's totals.
    totals: int
    totals_bytes: int
    # For each thread: the next chunk of its share, and the end of that share.
    cursors: int
    scale: int = 0
    go: int = 0
    window_ends: int = 0


# Each field's offset. Numba reads a global tuple as constants.
_AT = Job(*range(0, 8 * len(Job._fields), 8))
_CHUNK_BYTES = 8 * len(COLUMNS)
# Apart by two cache lines, so that threads do not contend.
CURSOR_BYTES = 128


def _work(job: int, thread: int, threads: int) -> int:
    """Each thread takes its own share first, which its cache may still hold, and then helps the others."""
    # Stored state is never subnormal, but a product on the way may be.
    mode = swap_float_mode(-1, FLUSH_TO_ZERO * peek64(job + _AT.flushes_subnormals))
    share, totals_bytes = thread, peek64(job + _AT.totals_bytes)
    while share < thread + threads:
        cursor = peek64(job + _AT.cursors) + share % threads * CURSOR_BYTES
        at = take_next(cursor)
        if at >= peek64(cursor + 8):
            share += 1
            continue
        chunk, totals = peek64(job + _AT.chunks) + at * _CHUNK_BYTES, peek64(job + _AT.totals) + at * totals_bytes
        tensor = peek64(chunk + 8 * TABLE_ROW)
        scalars = peek64(job + _AT.scalars) + tensor * peek64(job + _AT.scalars_bytes)
        if peek64(scalars):
            row = peek64(job + _AT.table) + tensor * peek64(job + _AT.table_bytes)
            call64(peek64(job + _AT.sweep), (row, scalars + 8, chunk, totals))
        else:
            for offset in range(0, totals_bytes, 8):
                poke_float(totals + offset, 0.0)
    swap_float_mode(0, mode)
    return 0


def _run(job: int, settings: int, scale: float, go: float, window_ends: float, threads: int, spread: int) -> None:
    poke_float(job + _AT.scale, scale)
    poke_float(job + _AT.go, go)
    poke_float(job + _AT.window_ends, window_ends)
    table, table_bytes = peek64(job + _AT.table), peek64(job + _AT.table_bytes)
    scalars, scalars_bytes = peek64(job + _AT.scalars), peek64(job + _AT.scalars_bytes)
    for tensor in range(peek64(job + _AT.tensors)):
        row, cells, active = table + tensor * table_bytes, scalars + tensor * scalars_bytes, 0
        if peek64(row) or not peek64(job + _AT.needs_grad):
            group = settings + peek64(row + peek64(job + _AT.group_offset)) * peek64(job + _AT.settings_bytes)
            active = call64(peek64(job + _AT.prepare), (row, group, job + _AT.scale, cells + 8))
        poke64(cells, active)

    count = peek64(job + _AT.chunk_count)
    for thread in range(threads):
        cursor = peek64(job + _AT.cursors) + thread * CURSOR_BYTES
        poke64(cursor, count * thread // threads)
        poke64(cursor + 8, count * (thread + 1) // threads)
    if threads > 1:
        call64(spread, (peek64(job + _AT.work), job, threads))
    else:
        call64(peek64(job + _AT.work), (job, 0, 1))

    # Adding the chunks' shares in order gives the same totals for any number of threads.
    if peek64(job + _AT.finish):
        for at in range(count):
            chunk = peek64(job + _AT.chunks) + at * _CHUNK_BYTES
            totals = peek64(job + _AT.totals) + at * peek64(job + _AT.totals_bytes)
            tensor = peek64(chunk + 8 * TABLE_ROW)
            if peek64(scalars + tensor * scalars_bytes):
                call64(peek64(job + _AT.finish), (table + tensor * table_bytes, 0, chunk, totals))


class Driver(NamedTuple):
    work: CFunc
    run: Callable[..., None]


@cache
def load_driver() -> Driver:
    whole, real = types.int64, types.float64
    work = compile_cached(numba.cfunc, whole(whole, whole, whole), _work, error_model="numpy")
    signature = types.void(whole, whole, real, real, real, whole, whole)
    return Driver(work, compile_cached(numba.njit, signature, _run, nogil=True, error_model="numpy"))
