"""Matrix products that reuse their memory. Fresh pages from the system can cost as much as half the arithmetic."""

import math
import weakref
from dataclasses import dataclass, field

from steprule.backends.arrays.library import Tensor
from steprule.engine.host import Arrays
from steprule.graph.shapes import Shape


@dataclass
class _Buffer:
    """It is free again once the result that was made in it has been dropped."""

    memory: Tensor
    size: int
    views: dict[Shape, Tensor] = field(default_factory=dict)
    result: "weakref.ref[Tensor] | None" = None


class Workspace:
    """A `MatrixLibrary` for one device and dtype. Do not keep a view of a result longer than the result itself."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._library = arrays, arrays.library
        self._buffers: list[_Buffer] = []

    def waits_for_launches(self, x: Tensor) -> bool:
        return self._library.waits_for_launches(x)

    def transposed(self, x: Tensor) -> Tensor:
        return self._library.transposed(x)

    def joined(self, stacks: list[Tensor]) -> Tensor:
        if len(stacks) == 1:
            return stacks[0]
        return self._library.joined(stacks, self._room(stacks[0], (sum(map(len, stacks)), *stacks[0].shape[1:])))

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        return self._library.product(left, right, self._room(left, (*left.shape[:-1], right.shape[-1])))

    def add_product(self, keep: float, x: Tensor, scale: float, left: Tensor, right: Tensor) -> Tensor:
        return self._library.add_product(keep, x, scale, left, right, self._room(x, x.shape))

    def add_identity(self, x: Tensor, scale: float) -> Tensor:
        return self._library.add_identity(x, scale, self._room(x, x.shape))

    def _room(self, like: Tensor, shape: Shape) -> Tensor:
        size = math.prod(shape)
        free = [buffer for buffer in self._buffers if buffer.result is None or buffer.result() is None]
        chosen = next((buffer for buffer in free if buffer.size >= size), None)
        if chosen is None:
            chosen = _Buffer(self._arrays.empty(like, self._arrays.dtype(like), (size,)), size)
            # It replaces a free one that is too small, so that there are never more than are in use at once.
            self._buffers = [buffer for buffer in self._buffers if not free or buffer is not free[-1]]
            self._buffers = sorted([*self._buffers, chosen], key=lambda buffer: buffer.size)
        if shape not in chosen.views:
            chosen.views[shape] = chosen.memory[:size].reshape(shape)
        # A new object, whose end can be noticed.
        result = chosen.views[shape][...]
        chosen.result = weakref.ref(result)
        return result
