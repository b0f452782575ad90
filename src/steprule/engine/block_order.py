"""The memory order that a tensor's 8-bit blocks follow, as a number, because some checkpoints keep no strides."""

import math
from collections.abc import Mapping
from typing import Any

from steprule.backends.arrays.library import Tensor
from steprule.engine.allocation import check_memory
from steprule.engine.geometry import Geometry
from steprule.engine.host import Arrays
from steprule.graph.shapes import ELEMENT
from steprule.storage.blocks import CODES, FINE

# State has this key only with 8-bit codes of two axes or more. Without it, the codes' own strides tell.
BLOCK_ORDER = "block_order"
# A float64 cannot number the orders of any more.
MOST_ORDERED_AXES = 18
SPLIT_BLOCKS = (
    "its saved state has another shape, or 8-bit blocks that would be split between shards. "
    "Load 8-bit state into an unsharded optimizer with state_dtype='bfloat16', and save that"
)


def number_of_order(weight: Geometry) -> int:
    """Its place among all orders of the axes, sorted. C order is 0."""
    order = () if weight.contiguous else weight.order
    later_and_lower = (sum(later < axis for later in order[at + 1 :]) for at, axis in enumerate(order))
    return sum(count * math.factorial(len(order) - 1 - at) for at, count in enumerate(later_and_lower))


def with_codes_in_order(arrays: Arrays, state: Mapping[str, Any], param: Tensor, number: float) -> dict[str, Any]:
    """The state of `param`, with codes whose strides say which elements share a block."""
    shape, ordered = tuple(arrays.local(param).shape), dict(state)
    order = _numbered_order(number, len(shape))
    for key, value in state.items():
        codes = arrays.local(value)
        # Codes of another shape are refused when they are read.
        if str(key).endswith((CODES, FINE)) and arrays.is_array(codes) and tuple(codes.shape) == shape:
            if any(order[:1]) and shape[0] != param.shape[0]:
                raise ValueError(SPLIT_BLOCKS)
            check_memory(arrays, codes, written=False)
            if (moved := _in_order(arrays, codes, order)) is not codes:
                ordered[key] = arrays.wrap(moved, param, ELEMENT)
    return ordered


def _numbered_order(number: float, ndim: int) -> tuple[int, ...]:
    """The axes, from the widest stride to the narrowest."""
    if not (number.is_integer() and 0 <= number < math.factorial(ndim)):
        raise ValueError(f"its state {BLOCK_ORDER!r} is {number}, which is no order of {ndim} axes")
    left, order, rest = list(range(ndim)), [], int(number)
    while left:
        at, rest = divmod(rest, math.factorial(len(left) - 1))
        order.append(left.pop(at))
    return tuple(order)


def _in_order(arrays: Arrays, codes: Tensor, order: tuple[int, ...]) -> Tensor:
    """The same values with these strides, copied only if need be."""
    xp, axes = arrays.library.xp, tuple(range(len(order)))
    outermost_first = xp.moveaxis(codes, order, axes)
    if arrays.geometry(outermost_first).contiguous:
        return codes
    copy = arrays.empty(codes, arrays.dtype(codes), tuple(outermost_first.shape))
    arrays.assign(copy, outermost_first)
    return xp.moveaxis(copy, axes, order)
