"""Native helpers that let a flat loop use the values of rows and columns, whatever the tensor's memory order.

The loop works on a short piece at a time. `broadcast` first fills a buffer with a coarse array's value for each turn,
and `add_up` afterwards adds a buffer of terms into coarse totals. In memory order the loop is [outer, length, stride],
and the coarse array is [outer, stride].

A turn of the loop is thus `(outer * length + along) * stride + inner`, and `within` is its distance from the start of
its `outer`. For a stack of 4 by 5 matrices in C order, rows have the length 5 and the stride 1, and `outer` picks the
row. Columns have the length 4 and the stride 5: `outer` picks the matrix, `along` the row and `inner` the column.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numba
from numba import types
from numba.core.ccallback import CFunc

from steprule.backends.cpu.native import compile_cached

# In compiled code, a pointer.
Floats = list[float]


def _broadcast(buffer: Floats, coarse: Floats, start: int, stop: int, length: int, stride: int) -> None:
    count = stop - start
    if length == 1:
        for turn in range(count):
            buffer[turn] = coarse[start + turn]
        return
    outer, within = divmod(start, length * stride)
    along, inner = divmod(within, stride)
    done = 0
    while done < count:
        if stride == 1:
            run, value = min(length - along, count - done), coarse[outer]
            for turn in range(run):
                buffer[done + turn] = value
            along = length
        else:
            run, first = min(stride - inner, count - done), outer * stride + inner
            for turn in range(run):
                buffer[done + turn] = coarse[first + turn]
            along, inner = along + 1, 0
        done += run
        if along == length:
            outer, along = outer + 1, 0


def _add_up(
    buffer: Floats, coarse: Floats, spill: Floats, chunk_start: int, start: int, stop: int, length: int, stride: int
) -> None:
    """Totals belong to the chunk in which their `outer` begins. A later chunk adds its share into its own `spill`."""
    count = stop - start
    outer, within = divmod(start, length * stride)
    along, inner = divmod(within, stride)
    if start == chunk_start and within:
        for at in range(stride):
            spill[at] = 0
    done = 0
    while done < count:
        is_own = outer * length * stride >= chunk_start
        totals, first = (coarse, outer * stride + inner) if is_own else (spill, inner)
        if stride == 1:
            run, total = min(length - along, count - done), buffer[done]
            for turn in range(1, run):
                total += buffer[done + turn]
            totals[first] = totals[first] + total if along else total
            along = length
        else:
            run = min(stride - inner, count - done)
            if along:
                for turn in range(run):
                    totals[first + turn] += buffer[done + turn]
            else:
                for turn in range(run):
                    totals[first + turn] = buffer[done + turn]
            along, inner = along + 1, 0
        done += run
        if along == length:
            outer, along = outer + 1, 0


def _add_spill(coarse: Floats, spill: Floats, chunk_start: int, length: int, stride: int) -> None:
    outer, within = divmod(chunk_start, length * stride)
    if within:
        for at in range(stride):
            # The chunk before may have ended without reaching some of its totals.
            coarse[outer * stride + at] = spill[at] + (coarse[outer * stride + at] if at < within else 0)


class AxisHelpers(NamedTuple):
    broadcast: CFunc
    add_up: CFunc
    add_spill: CFunc


@cache
def axis_helpers(precision: str) -> AxisHelpers:
    floats, whole = types.CPointer(getattr(types, precision)), types.int64

    def compiled(function: Callable[..., None], arrays: int, numbers: int) -> CFunc:
        signature = types.void(*[floats] * arrays, *[whole] * numbers)
        # Reordering lets a row's terms be added in vector lanes. The order is still the same in every run.
        return compile_cached(numba.cfunc, signature, function, error_model="numpy", fastmath={"reassoc"})

    return AxisHelpers(compiled(_broadcast, 2, 4), compiled(_add_up, 3, 5), compiled(_add_spill, 2, 3))
