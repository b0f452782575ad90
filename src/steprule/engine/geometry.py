"""How an array's elements lie in memory."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from steprule.graph.shapes import Shape


class Geometry(NamedTuple):
    """Strides are in elements, and 0 along an axis of one. `dense` means no gaps and no overlap.

    `packed` are the strides that state and gradients must have: the same, or C order where these are not dense.
    `order` lists the axes from the widest packed stride to the narrowest.
    `reach` counts the places from the first element to the last. `run` is the length of the unbroken stretches of a
    view, or 0 if they do not follow each other in C order. In a 4 by 10 matrix, `[:, :6]` has runs of 6,
    `[:, ::2]` has runs of 1, and the transpose of either has 0.
    """

    shape: Shape
    strides: tuple[int, ...]
    packed: tuple[int, ...]
    order: tuple[int, ...]
    size: int
    reach: int
    run: int
    dense: bool
    contiguous: bool


@lru_cache(maxsize=4096)
def geometry(shape: Shape, raw_strides: tuple[int, ...]) -> Geometry:
    shape, size, axes = tuple(shape), math.prod(shape), tuple(range(len(shape)))
    matters = [size > 0 and extent > 1 for extent in shape]

    def pack(order: tuple[int, ...]) -> tuple[int, ...]:
        inner = {axis: math.prod(shape[later] for later in order[at + 1 :]) for at, axis in enumerate(order)}
        return tuple(inner[axis] if matters[axis] else 0 for axis in axes)

    strides = tuple(raw_strides[axis] if matters[axis] else 0 for axis in axes)
    order = tuple(sorted(axes, key=lambda axis: -strides[axis]))
    if pack(order) == strides:
        return Geometry(shape, strides, strides, order, size, size, size, dense=True, contiguous=strides == pack(axes))
    reach = run = 1
    for axis in reversed(axes):
        if not matters[axis]:
            continue
        # From the last axis outwards: while nothing has been skipped, an axis may continue the run.
        if run == reach == strides[axis]:
            run *= shape[axis]
        elif strides[axis] < reach:
            run = 0
        reach += (shape[axis] - 1) * abs(strides[axis])
    return Geometry(shape, strides, pack(axes), axes, size, reach, run, dense=False, contiguous=False)


def overlapping(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.intp]:
    """The indices of the ranges that meet another."""
    (order,) = lengths.nonzero()
    order = order[starts[order].argsort()]
    starts, ends = starts[order], (starts + lengths)[order]
    meets = np.zeros(len(order), bool)
    meets[1:] = starts[1:] < np.maximum.accumulate(ends)[:-1]
    meets[:-1] |= ends[:-1] > starts[1:]
    return order[meets]
