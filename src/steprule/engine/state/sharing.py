"""Keeps state in shared memory up to date where a kernel cannot work on it directly."""

from collections.abc import Mapping
from typing import Any

from steprule.backends.arrays.library import Tensor
from steprule.engine.host import Arrays
from steprule.program import STEP


class WorkingCopy:
    """Stands in for `state[key]` during a step, in the dtype and layout that the kernel needs."""

    def __init__(self, arrays: Arrays, state: Mapping[str, Any], key: str, copy: Tensor) -> None:
        self._arrays, self._state, self._key = arrays, state, key
        self._shared, self._copy = state[key], arrays.local(copy)
        self._shape, self._count_before = self._shared.shape, 0.0

    def is_current(self) -> bool:
        return self._shared.shape == self._shape and self._state.get(self._key) is self._shared

    def read(self) -> None:
        self._arrays.assign(self._copy, self._arrays.local(self._shared).reshape(self._copy.shape))
        if self._key == STEP.key:
            self._count_before = self._copy.item()

    def write_back(self) -> None:
        shared = self._arrays.local(self._shared)
        # A counter that differs only in shape is stepped through a view.
        if self._arrays.address(shared) == self._arrays.address(self._copy):
            return
        if self._key == STEP.key:
            # Other processes may have counted steps of their own meanwhile.
            self._arrays.assign(shared, shared.item() + self._copy.item() - self._count_before)
        else:
            self._arrays.assign(shared, self._copy.reshape(shared.shape))
