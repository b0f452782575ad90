"""Follows a graph with the operations of any array library."""

import operator
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from steprule.trace import COMPARISONS, Symbol, on_numbers, ordered

Operations = dict[str, Callable[..., Any]]


def operations(xp: Any) -> Operations:
    """The operations that rules need, from a module with NumPy's function names."""

    def ratio(a: Any, b: Any) -> Any:
        # Dividing by 1 in the unused branch keeps derivatives finite.
        zero = b == 0
        return xp.where(zero, 0.0, a / xp.where(zero, 1.0, b))

    return {
        **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "pow", "xor", *COMPARISONS)},
        **{op: getattr(xp, op) for op in ("abs", "sqrt", "exp", "log", "maximum", "minimum", "where")},
        "div": operator.truediv,
        "and": operator.and_,
        "or": operator.or_,
        "shl": operator.lshift,
        "shr": operator.rshift,
        "ratio": ratio,
        "flush": lambda x, smallest: xp.where(xp.abs(x) < smallest, 0.0, x),
    }


class Evaluator:
    """Computes some outputs, again and again, and frees each temporary after its last use."""

    def __init__(self, outputs: Iterable[Symbol]) -> None:
        self.outputs = list(outputs)
        self.order = ordered(self.outputs)
        self.leaves = [symbol for symbol in self.order if symbol.op == "leaf"]
        last_user = {arg: symbol for symbol in self.order for arg in symbol.args if arg.varies}
        self.finished: dict[Symbol, list[Symbol]] = {symbol: [] for symbol in self.order}
        for arg in last_user.keys() - set(self.outputs):
            self.finished[last_user[arg]].append(arg)

    def __call__(
        self,
        ops: Mapping[str, Callable[..., Any]],
        known: MutableMapping[Symbol, Any],
        narrow: Callable[[Any], Any] = lambda value: value,
    ) -> list[Any]:
        """`known` holds the leaves, and keeps per-tensor values for the next call.

        `narrow` casts a per-tensor array to the elements' dtype, where the two meet.
        """
        for symbol in self.order:
            if symbol not in known:
                known[symbol] = _compute(symbol, [known[arg] for arg in symbol.args], ops, narrow)
            for arg in self.finished[symbol]:
                del known[arg]
        results = [known[symbol] for symbol in self.outputs]
        for symbol in self.outputs:
            if symbol.varies:
                known.pop(symbol, None)
        return results


def _compute(symbol: Symbol, args: list[Any], ops: Mapping[str, Callable[..., Any]], narrow: Callable[..., Any]) -> Any:
    if symbol.op == "constant":
        return symbol.detail
    is_number = [isinstance(arg, int | float) for arg in args]
    if all(is_number):
        return on_numbers(symbol.op, symbol.kind, args)
    if symbol.op == "where" and is_number[0]:
        return args[1] if args[0] else args[2]
    if symbol.varies:
        for at, arg in enumerate(symbol.args):
            if not arg.varies and arg.kind == "real" and not is_number[at]:
                args[at] = narrow(args[at])
    return ops[symbol.op](*args)
