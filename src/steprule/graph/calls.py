"""A call of a function of a whole matrix. No kernel does that: an array library does, between two passes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Protocol

from steprule.graph.shapes import ELEMENT
from steprule.graph.symbols import Symbol, node, ordered, unspread, with_args


class MatrixLibrary(Protocol):
    """What such a function may use. Each argument is a stack of matrices."""

    def waits_for_launches(self, x: Any) -> bool:
        """Whether starting a product takes longer than computing it, unless the matrices are large."""

    def transposed(self, x: Any) -> Any: ...

    def joined(self, stacks: list[Any]) -> Any: ...

    def product(self, left: Any, right: Any) -> Any: ...

    def add_product(self, keep: float, x: Any, scale: float, left: Any, right: Any) -> Any:
        """`keep * x + scale * left @ right`, rounded only once if the library can."""

    def add_identity(self, x: Any, scale: float) -> Any: ...


class MatrixFunction(Protocol):
    """It must commute with transposing, since it sees matrices in memory order."""

    @property
    def allows_bfloat16(self) -> bool:
        """Whether it may be given bfloat16 matrices, where the hardware multiplies those faster."""

    def family(self, shape: Sequence[int]) -> Hashable:
        """Stacks whose shapes have the same family may be given to it together."""

    def __call__(self, library: MatrixLibrary, stacks: list[Any]) -> list[Any]:
        """A stack of the same shape for each."""


def of_matrix(function: MatrixFunction, x: Symbol) -> Symbol:
    """A rule may make one such call, and may take no reduction of its result."""
    return node("call", (unspread(x),), "real", ELEMENT, function)


def find_call(outputs: Iterable[Symbol]) -> Symbol | None:
    return next((symbol for symbol in ordered(outputs) if symbol.op == "call"), None)


def with_result(outputs: Iterable[Symbol], call: Symbol, result: Symbol) -> list[Symbol]:
    """The same values, with `result` in the place of the call."""
    outputs, new = list(outputs), {call: result}
    for symbol in ordered(outputs, stop_at={call}):
        if symbol is not call:
            new[symbol] = with_args(symbol, (new[arg] for arg in symbol.args))
    return [new[output] for output in outputs]
