"""Describes tensors for the probe through libtorch's stable C interface."""

import ctypes
import sys
from functools import cache

import numpy as np
import torch
from numba.extending import register_jitable

from steprule.backends.cpu.native import call32, peek64, poke64, scratch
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

# The one private fact used: a tensor's handle comes straight after its Python header. `native_probe` checks it.
_HANDLE_OFFSET = object.__basicsize__
_GETTERS = (
    "layout",
    "dtype",
    "device_type",
    "device_index",
    "dim",
    "sizes",
    "strides",
    "data_ptr",
    "storage_size",
    "storage_offset",
)
_LAYOUT, _DTYPE, _DEVICE_TYPE, _DEVICE_INDEX, _DIM, _SIZES, _STRIDES, _DATA, _ROOM, _OFFSET = range(10)
_TENSOR, _PARAMETER, _STRIDED, _CPU, _CUDA, _ITEM_BYTES = range(10, 16)
_DTYPES, _CODES = ("float64", "float32", "bfloat16", "float16", "int16", "int8", "uint8"), 64


@register_jitable
def _get(context: int, getter: int, handle: int, out: int) -> int:
    """The field, or -1 if libtorch refuses."""
    poke64(out, 0)
    return -1 if call32(peek64(context + 8 * getter), (handle, out)) else peek64(out)


def _describe(tensor: int, context: int, address: int, written: int) -> int:
    kind, handle, out = peek64(tensor + TYPE_OFFSET), tensor + _HANDLE_OFFSET, scratch()
    if kind != peek64(context + 8 * _TENSOR) and kind != peek64(context + 8 * _PARAMETER):
        return UNUSABLE
    if _get(context, _LAYOUT, handle, out) != peek64(context + 8 * _STRIDED):
        return UNUSABLE
    device_type = _get(context, _DEVICE_TYPE, handle, out)
    layout = mix(SEED, device_type)
    if device_type == peek64(context + 8 * _CUDA):
        layout = mix(layout, _get(context, _DEVICE_INDEX, handle, out) << 8)
    elif device_type != peek64(context + 8 * _CPU):
        return UNUSABLE
    dtype, axes = _get(context, _DTYPE, handle, out), _get(context, _DIM, handle, out)
    sizes, strides = _get(context, _SIZES, handle, out), _get(context, _STRIDES, handle, out)
    # `min` and `in` are slow to compile.
    if not 0 <= dtype < _CODES or (axes | sizes | strides) < 0:
        return UNUSABLE
    empty, reach, steps = False, 1, 0
    for axis in range(axes):
        extent, stride = peek64(sizes + 8 * axis), peek64(strides + 8 * axis)
        layout, empty = mix(layout + 1, extent), empty or extent == 0
        if extent > 1:
            steps, reach = mix(steps, stride), reach + (extent - 1) * stride
    if empty:
        poke64(address, EMPTY_ADDRESS)
    else:
        layout, data = mix(layout, steps), _get(context, _DATA, handle, out)
        needed = (_get(context, _OFFSET, handle, out) + reach) * peek64(context + 8 * (_ITEM_BYTES + dtype))
        if -1 <= data <= 0 or _get(context, _ROOM, handle, out) < needed:
            return UNUSABLE
        poke64(address, data)
    return (layout & ~DTYPE_BITS) | (dtype + 1)


@cache
def native_probe() -> NativeProbe | None:
    """None where this build of torch or Python is not laid out as expected."""
    sample = torch.empty(2, 3, device="cpu")
    handle = ctypes.c_int64.from_address(id(sample) + _HANDLE_OFFSET).value
    if handle != getattr(sample, "_cdata", None) or not has_cpython_lists():
        return None
    context = np.zeros(_ITEM_BYTES + _CODES, np.int64)
    try:
        # Windows does not look for a symbol in a library's dependencies.
        library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
        getters = [library[f"aoti_torch_get_{name}"] for name in _GETTERS]
        context[:_TENSOR] = [ctypes.cast(getter, ctypes.c_void_p).value or 0 for getter in getters]
        constants = [
            library[f"aoti_torch_{name}"]() for name in ("layout_strided", "device_type_cpu", "device_type_cuda")
        ]
        for name in _DTYPES:
            context[_ITEM_BYTES + library[f"aoti_torch_dtype_{name}"]()] = getattr(torch, name).itemsize
    except (OSError, AttributeError):
        return None
    context[_TENSOR:_ITEM_BYTES] = id(torch.Tensor), id(torch.nn.Parameter), *constants
    probe = NativeProbe(_describe, context)
    return probe if probe.record([sample])[0, 0] == sample.data_ptr() else None
