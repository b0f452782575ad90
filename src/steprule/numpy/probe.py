"""Describes arrays for the probe from the fields of NumPy's C structures, which its ABI fixes."""

from functools import cache

import numpy as np

from steprule.backends.cpu.native import peek32, peek64, poke64
from steprule.engine.planning.probe import (
    DTYPE_BITS,
    EMPTY_ADDRESS,
    SEED,
    TYPE_OFFSET,
    UNUSABLE,
    NativeProbe,
    has_cpython_lists,
    mix,
)

_HEAD = object.__basicsize__
_DATA, _AXES, _SIZES, _STRIDES, _BASE, _DTYPE, _FLAGS = range(_HEAD, _HEAD + 56, 8)
_DTYPE_CHARACTERS, _DTYPE_NUMBER, _DTYPE_BYTES = _HEAD + 8, _HEAD + 12, _HEAD + 24
_WRITEABLE, _BIG_ENDIAN, _FIRST_USER_DTYPE = 0x400, ord(">"), 256


def _describe(array: int, context: int, address: int, written: int) -> int:
    if peek64(array + TYPE_OFFSET) != peek64(context) or (written and not peek32(array + _FLAGS) & _WRITEABLE):
        return UNUSABLE
    dtype = peek64(array + _DTYPE)
    number, item_bytes = peek32(dtype + _DTYPE_NUMBER), peek64(dtype + _DTYPE_BYTES)
    code = number + 1 if number < _FIRST_USER_DTYPE else number - _FIRST_USER_DTYPE + 64
    if (peek32(dtype + _DTYPE_CHARACTERS) >> 16) & 0xFF == _BIG_ENDIAN or item_bytes < 1 or code > DTYPE_BITS:
        return UNUSABLE
    layout, steps, empty, whole = SEED, 0, False, True
    for axis in range(peek32(array + _AXES)):
        extent, stride = peek64(peek64(array + _SIZES) + 8 * axis), peek64(peek64(array + _STRIDES) + 8 * axis)
        layout, empty = mix(layout + 1, extent), empty or extent == 0
        if extent > 1:
            steps, whole = mix(steps, stride // item_bytes), whole and stride % item_bytes == 0
    poke64(address, EMPTY_ADDRESS if empty else peek64(array + _DATA))
    return ((layout if empty else mix(layout, steps)) & ~DTYPE_BITS) | code if whole or empty else UNUSABLE


@cache
def native_probe() -> NativeProbe | None:
    """None where this build of NumPy or Python is not laid out as expected."""
    if not (has_cpython_lists() and np.__version__.startswith("2.") and np.little_endian):
        return None
    return NativeProbe(_describe, np.array([id(np.ndarray)]))
