"""What stepping in pieces needs of an array library: views, copies, and operations that write where they are told."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from steprule.graph.operations import Number
from steprule.graph.shapes import Shape

if TYPE_CHECKING:
    from steprule.backends.arrays.fused import FusedStep
    from steprule.backends.arrays.library import ArrayLibrary
    from steprule.program import Program

# An array of whichever library is in use. They share operators and little else, so no one type describes them.
type Tensor = Any
# Takes an operation's arguments, and `out`.
Writer = Callable[..., object]


class Device:
    """This one is NumPy's. torch subclasses it."""

    # The most elements in a piece. On a CPU, a piece should stay in the cache from one operation to the next.
    longest_piece = 2**16
    # The fixed cost of an operation, as the number of elements that can be copied in that time.
    cost_of_a_call = 2**11
    # Whether a comparison and a `where` are slower than several arithmetic operations.
    avoids_where = False
    # Whether a copy converts 16-bit floats.
    widens = False

    def __init__(self, library: "ArrayLibrary") -> None:
        self.library = library

    def queue(self) -> Hashable:
        """Operations that one thread gives to one queue run in order."""
        return None

    def is_flat(self, x: Tensor, order: Sequence[int] | None) -> bool:
        """Whether it can have a `span`: its elements follow each other in memory, in this order of axes or in C's."""
        return x.transpose(order or range(x.ndim)).flags.c_contiguous

    def span(self, x: Tensor, start: int, shape: Shape) -> Tensor:
        """A view of a flat array's elements from `start` on."""
        return x.ravel("K")[start : start + math.prod(shape)].reshape(shape)

    def zero_bytes(self, count: int) -> Tensor:
        return np.zeros(count, np.uint8)

    def upload(self, values: np.ndarray) -> Tensor:
        return values

    def download(self, x: Tensor) -> np.ndarray:
        return x

    def copy(self, targets: list[Tensor], sources: list[Tensor], are_flat: bool) -> None:
        """It converts and broadcasts. An integer that does not fit loses its high bits."""
        for target, source in zip(targets, sources, strict=True):
            target[...] = source

    def set_numbers(self, targets: list[Tensor], values: np.ndarray) -> None:
        """The targets are on the host, and have no axes."""
        self.copy(targets, list(values), are_flat=True)

    def clear(self, x: Tensor, indices: Tensor) -> None:
        x.reshape(-1)[indices] = 0

    def operand(self, number: Number, dtype: str, op: str, position: int) -> Tensor:
        """The number, in the form in which that operation takes it best."""
        return self.library.cast(number, dtype)

    def writer(self, op: str, precision: str) -> Writer:
        """Beside the element-wise operations, there are `copy`, `arange`, `sum`, `block_sum` and `block_max`."""
        return self._writers().get(op) or _copying_result(self.library.operations(precision)[op])

    def _writers(self) -> dict[str, Writer]:
        return {
            "copy": _copying_result(lambda x: x),
            "arange": lambda out: np.copyto(out, np.arange(out.size).reshape(out.shape)),
            "sum": _copying_result(np.sum),
            "block_sum": lambda x, out: np.sum(x, axis=1, out=out),
            "block_max": lambda x, out: np.max(x, axis=1, keepdims=True, initial=0, out=out),
        }

    def fused_step(self, program: "Program") -> "FusedStep | None":
        """The library's own operation for just this program's update, if it has one here."""
        return None


def _copying_result(operation: Callable[..., Tensor]) -> Writer:
    def write(*args: Tensor, out: Tensor) -> None:
        out[...] = operation(*args)

    return write
