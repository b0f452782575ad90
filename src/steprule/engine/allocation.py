"""Makes arrays that are laid out as a weight's kernel expects them."""

import math

from steprule.backends.arrays.library import Tensor
from steprule.engine.geometry import Geometry
from steprule.engine.host import Arrays
from steprule.graph.leaves import Array
from steprule.graph.shapes import BLOCK, ELEMENT, Shape, shape_of
from steprule.storage.blocks import BLOCK_LENGTH

FLOATS = ("float64", "float32", "bfloat16", "float16")


def rows_are_whole_blocks(shape: Shape) -> bool:
    """Here a row is all that lies under one index of the first axis."""
    return len(shape) > 1 and math.prod(shape[1:]) % BLOCK_LENGTH == 0


def shape_for(array: Array, weight: Geometry) -> Shape:
    if array.varies is not BLOCK:
        return shape_of(array.varies, weight.shape)
    # Where blocks end with the rows, scales get a row each, and so can be sharded like the weight.
    if rows_are_whole_blocks(weight.shape):
        return weight.shape[0], math.prod(weight.shape[1:]) // BLOCK_LENGTH
    return (-(-weight.size // BLOCK_LENGTH),)


def empty_for(arrays: Arrays, array: Array, weight: Tensor) -> Tensor:
    if array.varies is ELEMENT:
        return arrays.empty(weight, array.dtype)
    geometry = arrays.geometry(weight)
    shape, order = shape_for(array, geometry), geometry.order
    if array.varies is BLOCK or geometry.contiguous:
        return arrays.empty(weight, array.dtype, shape)
    # Rows and columns follow the weight's memory order.
    in_order = arrays.empty(weight, array.dtype, tuple(shape[axis] for axis in order))
    return arrays.library.xp.moveaxis(in_order, tuple(range(len(order))), order)


def filled_for(arrays: Arrays, array: Array, weight: Tensor, value: Tensor | float) -> Tensor:
    filled = empty_for(arrays, array, weight)
    arrays.assign(filled, value)
    return filled


def laid_out_like(arrays: Arrays, local: Tensor, like: Tensor, dtype: str, copy: bool = False) -> Tensor:
    """`local` with the device and packed strides of `like`, copied only if need be."""
    fits = not copy and arrays.dtype(local) == dtype and local.device == like.device
    if fits and arrays.is_plain(like):
        fits = arrays.is_plain(local) and arrays.geometry(local).strides == arrays.geometry(like).packed
    if fits:
        return local
    fitted = arrays.empty(like, dtype)
    arrays.assign(fitted, local)
    return fitted


def check_memory(arrays: Arrays, local: Tensor, written: bool) -> None:
    if fault := arrays.memory_fault(local, written):
        raise ValueError(fault)
