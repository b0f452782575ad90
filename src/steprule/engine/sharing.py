"""Keeps state in shared memory up to date where a kernel cannot work on it directly."""

from collections.abc import Mapping
from typing import Any

from steprule.engine.host import Host
from steprule.kernels.program import STEP


class WorkingCopy:
    """Stands in for `state[key]` during a step, in the dtype and layout that the kernel needs."""

    def __init__(self, host: Host, state: Mapping[str, Any], key: str, copy: Any) -> None:
        self._host, self._state, self._key = host, state, key
        self._shared, self._copy = state[key], host.local(copy)
        self._shape, self._count_before = self._shared.shape, 0.0

    def is_current(self) -> bool:
        return self._shared.shape == self._shape and self._state.get(self._key) is self._shared

    def read(self) -> None:
        self._host.assign(self._copy, self._host.local(self._shared).reshape(self._copy.shape))
        if self._key == STEP.key:
            self._count_before = self._copy.item()

    def write_back(self) -> None:
        shared = self._host.local(self._shared)
        # A counter that differs only in shape is stepped through a view.
        if self._host.address(shared) == self._host.address(self._copy):
            return
        if self._key == STEP.key:
            # Other processes may have counted steps of their own meanwhile.
            self._host.assign(shared, shared.item() + self._copy.item() - self._count_before)
        else:
            self._host.assign(shared, self._copy.reshape(shared.shape))
