"""The check before every step: where each array is now, and whether it still has the layout that was planned for.

A layout is a hash of shape, strides and device, with a code for the dtype in its low byte. Hosts describe their arrays
natively, at a few nanoseconds a field. PythonProbe stands behind that.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from steprule.backends.chunks import Table
from steprule.backends.cpu.native import call64, compile_cached, peek64

DTYPE_BITS = 0xFF
# No array has these layouts: a dtype's code is never 0.
UNUSABLE, NEVER = 0x100, 0x200
STALE, UNMOVED = -2, -1
# Stands in for the address of an array with no elements, because 0 marks an absent one.
EMPTY_ADDRESS = 16
# In place of a count of gradients, this makes a scan write the layouts down, not compare them.
_RECORD = -1

TYPE_OFFSET = object.__basicsize__ - 8
_LENGTH_OFFSET, _ITEMS_OFFSET = object.__basicsize__, object.__basicsize__ + 8
DESCRIBE_SIGNATURE = types.int64(types.int64, types.int64, types.int64, types.int64)
# A hash starts from this. A small number would cancel against an extent or a stride.
SEED = 0x6A09E667F3BCC908


@register_jitable
def mix(layout: int, value: int) -> int:
    mixed = (layout ^ value) * 0x2545F4914F6CDD1D
    return mixed ^ ((mixed >> 29) & 0x7FFFFFFFF)


class Probe(Protocol):
    def layouts(self, arrays: list[Any]) -> Table: ...

    def present(self, arrays: list[Any]) -> list[int]:
        """The indices of those that are not None."""

    def scan(
        self, owners: list[object], planned: list[object], arrays: list[Any], grad_count: int, found: Table
    ) -> int:
        """STALE unless `owners` are the `planned` objects and each array has the layout in `found[1]`.

        Otherwise it writes the addresses to `found[0]`, and gives the last index whose address moved, or UNMOVED.
        The first `grad_count` arrays are only read, and may be None.
        """


def _scan(
    describe: int, context: int, none: int, owners: int, planned: int, arrays: int, grad_count: int, found: Table
) -> int:
    count, total = peek64(owners + _LENGTH_OFFSET), peek64(arrays + _LENGTH_OFFSET)
    if count != peek64(planned + _LENGTH_OFFSET) or total != found.shape[1]:
        return STALE
    for at in range(count):
        if peek64(peek64(owners + _ITEMS_OFFSET) + 8 * at) != peek64(peek64(planned + _ITEMS_OFFSET) + 8 * at):
            return STALE
    moved, items = UNMOVED, peek64(arrays + _ITEMS_OFFSET)
    for at in range(total):
        array, before = peek64(items + 8 * at), found[0, at]
        if array == none and at < grad_count:
            found[0, at] = 0
        else:
            layout = call64(describe, (array, context, found.ctypes.data + 8 * at, numba.int64(at >= grad_count)))
            if grad_count == _RECORD:
                found[1, at] = layout
            elif layout != found[1, at]:
                return STALE
        if found[0, at] != before:
            moved = at
    return moved


@cache
def _load_scan() -> Any:
    # It holds the GIL, so no object changes under it.
    return compile_cached(numba.njit, (*[types.int64] * 7, types.int64[:, ::1]), _scan)


class NativeProbe:
    """`describe(object, context, address out, written)` is a Numba function that gives the layout."""

    def __init__(self, describe: Callable[..., int], context: Table) -> None:
        self._describe, self._context = compile_cached(numba.cfunc, DESCRIBE_SIGNATURE, describe), context
        self._scan, self._fixed = _load_scan(), (self._describe.address, context.ctypes.data, id(None))

    def scan(
        self, owners: list[object], planned: list[object], arrays: list[Any], grad_count: int, found: Table
    ) -> int:
        return self._scan(*self._fixed, id(owners), id(planned), id(arrays), grad_count, found)

    def record(self, arrays: list[Any]) -> Table:
        """Addresses and layouts as they are."""
        found = np.zeros((2, len(arrays)), np.int64)
        self.scan(arrays, arrays, arrays, _RECORD, found)
        return found

    def layouts(self, arrays: list[Any]) -> Table:
        return self.record(arrays)[1]

    def present(self, arrays: list[Any]) -> list[int]:
        items = ctypes.c_int64.from_address(id(arrays) + _ITEMS_OFFSET).value
        identities = np.frombuffer(ctypes.string_at(items, 8 * len(arrays)), np.int64)
        return (identities != id(None)).nonzero()[0].tolist()


def has_cpython_lists() -> bool:
    """Whether lists and types lie where `_scan` looks for them."""
    sample = [None, int, list]
    length, kind = (ctypes.c_int64.from_address(id(sample) + at).value for at in (_LENGTH_OFFSET, TYPE_OFFSET))
    return length == len(sample) and kind == id(list)
