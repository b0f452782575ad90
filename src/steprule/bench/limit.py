"""The memory limit: a plain Numba loop that reads and writes an optimizer's own arrays and does nothing else."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from steprule.backends.chunks import START, STOP, TABLE_ROW, cut
from steprule.backends.cpu.threads import start_pool


@intrinsic
def _floats_at(context: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float32)
    return pointer(types.int64), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(pointer)
    )


@numba.njit(parallel=True)
def _touch(addresses: Any, chunks: Any, zero: Any) -> None:
    last = addresses.shape[1] - 1
    for at in numba.prange(len(chunks)):
        row, offset, length = (
            addresses[chunks[at, TABLE_ROW]],
            4 * chunks[at, START],
            chunks[at, STOP] - chunks[at, START],
        )
        g, p = _floats_at(row[0] + offset), _floats_at(row[1] + offset)
        m, v = _floats_at(row[min(2, last)] + offset), _floats_at(row[last] + offset)
        if last == 1:
            for i in range(length):
                p[i] += zero * g[i]
        elif last == 2:
            for i in range(length):
                change = zero * g[i]
                p[i] += change
                m[i] += change
        else:
            for i in range(length):
                change = zero * g[i]
                p[i] += change
                m[i] += change
                v[i] += change


@numba.njit(parallel=True, fastmath=True)
def _read(addresses: Any, chunks: Any, totals: Any) -> None:
    for at in numba.prange(len(chunks)):
        row, offset = addresses[chunks[at, TABLE_ROW]], 4 * chunks[at, START]
        g, p = _floats_at(row[0] + offset), _floats_at(row[1] + offset)
        m, v = _floats_at(row[2] + offset), _floats_at(row[3] + offset)
        total = np.float32(0)
        for i in range(chunks[at, STOP] - chunks[at, START]):
            total += g[i] + p[i] + m[i] + v[i]
        totals[at] = total


def touching(arrays: list[list[Any]], reads_first: bool = False) -> Callable[[], None]:
    """`arrays` holds, for each parameter, its float32 gradient, its weight, and up to two arrays of state.

    `reads_first` adds a pass that only reads all four, as a rule must that takes a norm of its own update.
    """
    start_pool()
    addresses = np.array([[array.ctypes.data for array in row] for row in arrays])
    chunks = cut(np.array([row[0].size for row in arrays]), 16384)
    totals = np.zeros(len(chunks), np.float32)

    def touch(keep_alive: Any = arrays) -> None:
        if reads_first:
            _read(addresses, chunks, totals)
        _touch(addresses, chunks, np.float32(0))

    return touch
