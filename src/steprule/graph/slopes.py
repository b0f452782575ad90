"""How far a value can move when one element that it is made from moves a little."""

import math
from collections.abc import Mapping
from functools import cache
from itertools import product

from steprule.graph.functions import where
from steprule.graph.operations import ON_NUMBERS, on_numbers
from steprule.graph.reductions import REDUCTIONS
from steprule.graph.symbols import Symbol, apply, leaf, lift, ordered, unspread

# The lowest and the highest value.
Bounds = tuple[float, float]
_UNBOUNDED: Bounds = (-math.inf, math.inf)
_ZERO, _UNKNOWN = lift(0), leaf("unknown slope")
# These have their extremes where their arguments have theirs.
_MONOTONE = ("add", "sub", "mul", "neg", "maximum", "minimum")


@cache
def slope(value: Symbol, source: Symbol) -> Symbol:
    """The derivative where `value` is piecewise linear in `source`, and otherwise a leaf that has no value."""
    if value is source:
        return lift(1)
    # One element hardly moves a reduction.
    if value.kind != "real" or value.op in REDUCTIONS:
        return _ZERO
    slopes = [slope(arg, source) for arg in value.args]
    if all(each is _ZERO for each in slopes):
        return _ZERO
    return unspread(_chained(value.op, value.args, slopes))


def _chained(op: str, args: tuple[Symbol, ...], slopes: list[Symbol]) -> Symbol:
    match op:
        case "add" | "sub" | "neg":
            return apply(op, *slopes)
        case "mul":
            return slopes[0] * args[1] + args[0] * slopes[1]
        case "div" | "ratio" if slopes[1] is _ZERO:
            return apply(op, slopes[0], args[1])
        case "where":
            return where(args[0], *slopes[1:])
        case "maximum" | "minimum":
            return where(apply(op, *args) == args[0], *slopes)
        case "abs":
            return where(args[0] < 0, -slopes[0], slopes[0])
    return _UNKNOWN


def largest_size(value: Symbol, known: Mapping[Symbol, float]) -> float:
    """A bound on `abs(value)`, whatever the leaves are that are not `known`."""
    bounds: dict[Symbol, Bounds] = {}
    for symbol in ordered([value]):
        number = symbol.detail if symbol.op == "constant" else known.get(symbol)
        bounds[symbol] = _bounds(symbol, [bounds[arg] for arg in symbol.args]) if number is None else (number, number)
    return max(map(abs, bounds[value]))


def _bounds(symbol: Symbol, args: list[Bounds]) -> Bounds:
    if symbol.op == "where" and args[0] == _UNBOUNDED:
        values = [*args[1], *args[2]]
    elif symbol.op == "where":
        return args[1] if args[0][0] else args[2]
    elif symbol.op in ON_NUMBERS and (symbol.op in _MONOTONE or all(low == high for low, high in args)):
        values = [on_numbers(symbol.op, symbol.kind, corner) for corner in product(*args)]
    else:
        return _UNBOUNDED
    # NaN comes from an infinite end, such as times zero. The other corners then span the range.
    values = [value for value in values if value == value] or [0.0 if symbol.op == "mul" else math.inf]
    return min(values), max(values)
