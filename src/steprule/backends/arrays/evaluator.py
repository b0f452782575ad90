"""Follows a graph with the operations of any array library."""

from collections.abc import Collection, Iterable, MutableMapping

from steprule.backends.arrays.library import ArrayLibrary, Operations, Tensor
from steprule.graph.operations import on_numbers
from steprule.graph.shapes import TENSOR, summed_axes
from steprule.graph.symbols import Symbol, ordered


class Evaluator:
    """Computes some outputs, again and again, and frees each temporary after its last use.

    The values of `inputs` are always supplied, so what they are made of is never computed.
    """

    def __init__(self, outputs: Iterable[Symbol], inputs: Collection[Symbol] = ()) -> None:
        self.outputs = list(outputs)
        self.order = ordered(self.outputs, stop_at=set(inputs))
        self.leaves = [symbol for symbol in self.order if symbol.op == "leaf"]
        last_reader = {arg: symbol for symbol in self.order for arg in symbol.args if arg.varies}
        self._freed_after: dict[Symbol, list[Symbol]] = {symbol: [] for symbol in self.order}
        for arg in last_reader.keys() - set(self.outputs):
            self._freed_after[last_reader[arg]].append(arg)

    def __call__(
        self,
        library: ArrayLibrary,
        precision: str,
        known: MutableMapping[Symbol, Tensor],
        ops: Operations | None = None,
    ) -> list[Tensor]:
        """`known` holds the leaves, and keeps per-tensor values for the next call. `ops` replaces the library's."""
        ops = ops or library.operations(precision)
        for symbol in self.order:
            if symbol not in known:
                known[symbol] = _compute(symbol, [known[arg] for arg in symbol.args], library, precision, ops)
            for arg in self._freed_after[symbol]:
                del known[arg]
        results = [known[symbol] for symbol in self.outputs]
        for symbol in self.outputs:
            if symbol.varies:
                known.pop(symbol, None)
        return results


def _compute(symbol: Symbol, args: list[Tensor], library: ArrayLibrary, precision: str, ops: Operations) -> Tensor:
    if symbol.op == "constant":
        return symbol.detail
    if symbol.op == "total":
        axes = summed_axes(symbol.args[0].varies, symbol.varies, len(args[0].shape))
        return library.add_along(args[0], None if symbol.varies is TENSOR else axes)
    if symbol.op == "call":
        return symbol.detail(library, [args[0][None]])[0][0]
    is_number = [isinstance(arg, int | float) for arg in args]
    if all(is_number):
        return on_numbers(symbol.op, symbol.kind, args)
    if symbol.op == "where" and is_number[0]:
        chosen, other = (1, 2) if args[0] else (2, 1)
        if symbol.args[chosen].varies is symbol.varies:
            return args[chosen]
        # It is the other branch that gives the result its shape.
        args[0] = library.constant(args[0], "bool", args[other])
    if symbol.varies:
        # A per-tensor array may be wider than the elements, and must not widen them.
        for at, arg in enumerate(symbol.args):
            if not arg.varies and arg.kind == "real" and not is_number[at]:
                args[at] = library.cast(args[at], precision)
    return ops[symbol.op](*args)
