"""The memory limit: a plain Numba loop that reads and writes an optimizer's own arrays and does nothing else."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from steprule.kernels.chunks import ROW, START, STOP, cut
from steprule.kernels.threads import start_pool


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
        row, offset, length = addresses[chunks[at, ROW]], 4 * chunks[at, START], chunks[at, STOP] - chunks[at, START]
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


def touching(arrays: list[list[Any]]) -> Callable[[], None]:
    """`arrays` holds, for each parameter, its float32 gradient, its weight, and up to two arrays of state."""
    start_pool()
    addresses = np.array([[array.ctypes.data for array in row] for row in arrays])
    chunks = cut(np.array([row[0].size for row in arrays]), 16384)

    def touch(keep_alive: Any = arrays) -> None:
        _touch(addresses, chunks, np.float32(0))

    return touch
