"""The reductions that a rule may call, and how each is made of plain sums."""

import math
from collections.abc import Iterable
from typing import Literal

from steprule.graph.functions import sqrt, where
from steprule.graph.leaves import EXTENTS
from steprule.graph.shapes import ACROSS, DOWN, ELEMENT, Shape, Varies, direction_of
from steprule.graph.symbols import Symbol, TraceError, Value, lift, node, ordered, spread, unspread, with_args

Over = Literal["rows", "columns"] | None
REDUCTIONS = ("total", "mean", "norm")

# The largest float, times this and squared, can still be added up for 2³¹ elements.
SHRINK = {"float32": 2.0**-80, "float64": 2.0**-530}


def total(x: Value, over: Over = None) -> Symbol:
    """The sum over the whole tensor, or one sum for each of its "rows" or "columns"."""
    return _reduced("total", lift(x), over)


def mean(x: Value, over: Over = None) -> Symbol:
    """The mean over the whole tensor, or one mean for each of its "rows" or "columns"."""
    return _reduced("mean", lift(x), over)


def norm(x: Value, over: Over = None) -> Symbol:
    """The Euclidean norm of the whole tensor, or one norm for each of its "rows" or "columns"."""
    return _reduced("norm", lift(x), over)


def _reduced(op: str, x: Symbol, over: Over) -> Symbol:
    if over not in (None, "rows", "columns"):
        raise TraceError(f"over must be 'rows' or 'columns', or be left out. It is {over!r}")
    directions = x.varies & {None: ELEMENT, "rows": ACROSS, "columns": DOWN}[over]
    term = unspread(x)
    varies = Varies(term.varies & ~directions)
    if varies is not term.varies:
        result = node(op, (term,), "real", varies, over)
    else:
        result = abs(term) if op == "norm" else term
    # A term that was spread in some direction is the same all along it.
    repeats = _count(directions & ~term.varies)
    return spread(result * {"total": repeats, "mean": 1, "norm": repeats**0.5}[op], Varies(x.varies & ~directions))


def _count(directions: int) -> Value:
    return math.prod(extent for direction, extent in EXTENTS.items() if direction & directions)


def as_totals(outputs: Iterable[Symbol], precision: str) -> list[Symbol]:
    """The same values, with no reduction but `total`. That is the only one that back ends know."""
    outputs = list(map(unspread, outputs))
    new: dict[Symbol, Symbol] = {}
    for symbol in ordered(outputs):
        args = [new[arg] for arg in symbol.args]
        if symbol.op == "mean":
            new[symbol] = total(args[0], symbol.detail) / _count(args[0].varies & ~symbol.varies)
        elif symbol.op == "norm":
            plain, shrunk = (total(term, symbol.detail) for term in squares(args[0], precision))
            new[symbol] = norm_from_totals(plain, shrunk, precision)
        else:
            new[symbol] = with_args(symbol, args)
    return [new[output] for output in outputs]


def squares(x: Symbol, precision: str) -> tuple[Symbol, Symbol]:
    """The terms of a norm at two scales. The shrunk ones serve where the total of the plain ones overflows."""
    return x * x, (x * SHRINK[precision]) ** 2


def norm_from_totals(plain: Symbol, shrunk: Symbol, precision: str) -> Symbol:
    fits = plain < math.inf
    chosen = where(fits, plain, shrunk)
    # The root of 0 is kept out of the graph, because its derivative is infinite.
    return where(chosen == 0, 0, sqrt(where(chosen == 0, 1, chosen))) * where(fits, 1, 1 / SHRINK[precision])


def extents_of(shape: Shape) -> dict[Symbol, int]:
    """The value of each of the EXTENTS."""
    values = dict.fromkeys(EXTENTS.values(), 1)
    for axis, extent in enumerate(shape):
        values[EXTENTS[direction_of(axis, len(shape))]] *= extent
    return values
