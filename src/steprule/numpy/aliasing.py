"""Finds gradients that lie in a weight's memory. The gradient of x·y is y, which a step may change too soon."""

from itertools import repeat
from operator import is_
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds


class WeightMemory:
    """Made for one list of weights, which the caller keeps alive."""

    def __init__(self, weights: list[Any]) -> None:
        arrays = [weight for weight in weights if isinstance(weight, np.ndarray)]
        self._starts, self._ends = np.array(list(map(byte_bounds, arrays)), np.int64).reshape(-1, 2).T
        self._owners: set[int] = set()
        for array in arrays:
            owner: object = array
            while owner is not None:
                self._owners.add(id(owner))
                owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)

    def separated(self, grads: list[Any]) -> list[Any]:
        """`grads`, with a copy of each that meets a weight."""
        bases = map(getattr, grads, repeat("base"), repeat(None))
        if all(map(is_, bases, repeat(None))) and self._owners.isdisjoint(map(id, grads)):
            return grads
        return [grad.copy() if isinstance(grad, np.ndarray) and self._meets(grad) else grad for grad in grads]

    def _meets(self, grad: np.ndarray) -> bool:
        owner = grad if grad.base is None else grad.base
        if isinstance(owner, np.ndarray) and owner.base is None and id(owner) not in self._owners:
            return False
        start, end = byte_bounds(grad)
        return bool(((self._starts < end) & (start < self._ends)).any())
