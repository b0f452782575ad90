"""Tells whether the arrays of the array path still look as they did when they were checked."""

from itertools import compress

import numpy as np

from steprule.backends.arrays.library import Tensor
from steprule.engine.host import Host
from steprule.engine.planning.probe import STALE, UNUSABLE


class Watch:
    """The first `pinned` arrays must also keep their addresses. It holds none of the arrays.

    The probe does the work where it can. It cannot describe a subclass, or an array on a device without kernels.
    """

    def __init__(self, host: Host, arrays: list[Tensor], pinned: int = 0) -> None:
        self._host, self._probe, self._count = host, host.devices.probe(), len(arrays)
        layouts = self._probe.layouts(arrays)
        is_probed = layouts != UNUSABLE
        self._is_probed, self._is_other = is_probed.tolist(), (~is_probed).tolist()
        self._has_others, self._pinned_others = any(self._is_other), sum(self._is_other[:pinned])
        self._signatures = self._signatures_of_others(arrays)
        self._found = np.stack([np.zeros_like(layouts[is_probed]), layouts[is_probed]])
        self._scan(list(compress(arrays, self._is_probed)))
        self._addresses = self._found[0, : sum(self._is_probed[:pinned])]
        self._planned_addresses = self._addresses.tobytes()

    def holds(self, arrays: list[Tensor]) -> bool:
        if len(arrays) != self._count:
            return False
        if self._has_others:
            try:
                if self._signatures_of_others(arrays) != self._signatures:
                    return False
            except (AttributeError, RuntimeError):
                # It is not an array, or has no strides.
                return False
            arrays = list(compress(arrays, self._is_probed))
        return self._scan(arrays) and self._addresses.tobytes() == self._planned_addresses

    def _scan(self, arrays: list[Tensor]) -> bool:
        return self._probe.scan([], [], arrays, 0, self._found) != STALE

    def _signatures_of_others(self, arrays: list[Tensor]) -> list[object]:
        strides, others = self._host.arrays.library.strides, list(compress(arrays, self._is_other))
        places = map(self._host.arrays.place, others[: self._pinned_others])
        return [*((type(x), x.shape, x.dtype, x.device, strides(x)) for x in others), *places]
