"""The probe in plain Python, for builds of Python or of a framework that the native one does not know."""

import numpy as np

from steprule.backends.chunks import Table
from steprule.engine.host import Arrays
from steprule.engine.planning.probe import DTYPE_BITS, EMPTY_ADDRESS, STALE, UNMOVED, UNUSABLE
from steprule.storage.bits import ITEM_BYTES

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(ITEM_BYTES, 1)}


class PythonProbe:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def layouts(self, arrays: list[object]) -> Table:
        return np.array([self._describe(array, written=True)[1] for array in arrays], np.int64)

    def present(self, arrays: list[object]) -> list[int]:
        return [at for at, array in enumerate(arrays) if array is not None]

    def scan(
        self, owners: list[object], planned: list[object], arrays: list[object], grad_count: int, found: Table
    ) -> int:
        if list(map(id, owners)) != list(map(id, planned)) or len(arrays) != found.shape[1]:
            return STALE
        addresses, layouts = found.tolist()
        moved = UNMOVED
        for at, array in enumerate(arrays):
            is_absent = array is None and at < grad_count
            address, layout = (0, layouts[at]) if is_absent else self._describe(array, written=at >= grad_count)
            if layout != layouts[at]:
                return STALE
            if address != addresses[at]:
                found[0, at], moved = address, at
        return moved

    def _describe(self, array: object, written: bool) -> tuple[int, int]:
        """Its address and its layout."""
        arrays = self._arrays
        if not (arrays.is_array(array) and arrays.is_plain(array)) or arrays.memory_fault(array, written):
            return 0, UNUSABLE
        geometry, code = arrays.geometry(array), _DTYPE_CODES.get(arrays.dtype(array))
        if code is None:
            return 0, UNUSABLE
        layout = hash((geometry.shape, geometry.strides, getattr(array, "device", None))) & ~DTYPE_BITS
        return arrays.address(array) if geometry.size else EMPTY_ADDRESS, layout | code
