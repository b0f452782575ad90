"""The shape of a value, relative to the tensor that is being stepped.

A tensor counts as a stack of matrices. Its last axis runs across a row, the one before it runs down a column, and any
leading axes pick the matrix. A vector is one row.
"""

from collections.abc import Iterable
from enum import IntEnum

Shape = tuple[int, ...]

# The directions in which a value can vary, as bits.
LEADING, DOWN, ACROSS = 1, 2, 4


class Varies(IntEnum):
    """What a value has one number for. Only TENSOR is false."""

    TENSOR = 0
    MATRIX = LEADING
    ROW = LEADING | DOWN
    COLUMN = LEADING | ACROSS
    ELEMENT = LEADING | DOWN | ACROSS
    # A run of elements in memory, which share the scales of an 8-bit format.
    BLOCK = 8


TENSOR, MATRIX, ROW, COLUMN, ELEMENT, BLOCK = Varies


def joined(parts: Iterable[Varies]) -> Varies:
    """How a function of these values varies. A row's value with a column's gives one for each element."""
    bits = 0
    for part in parts:
        bits |= part
    return ELEMENT if bits > BLOCK else Varies(bits)


def direction_of(axis: int, ndim: int) -> int:
    return {ndim - 1: ACROSS, ndim - 2: DOWN}.get(axis, LEADING)


def shape_of(varies: Varies, shape: Shape) -> Shape:
    """The shape of such a value, for a tensor of `shape`. It broadcasts against the tensor."""
    if varies in (TENSOR, ELEMENT):
        return tuple(shape) if varies else ()
    return tuple(extent if varies & direction_of(axis, len(shape)) else 1 for axis, extent in enumerate(shape))


def summed_axes(terms: Varies, result: Varies, ndim: int) -> tuple[int, ...]:
    """The axes that disappear when `terms` are added up into `result`."""
    return tuple(axis for axis in range(ndim) if terms & ~result & direction_of(axis, ndim))
