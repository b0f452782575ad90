"""Cheaper float32 arithmetic for a step on 8-bit state, which is far coarser than anything that this gives up."""

from collections import Counter
from collections.abc import Iterable, Set

from steprule.graph.functions import where
from steprule.graph.shapes import BLOCK, ELEMENT, TENSOR
from steprule.graph.symbols import Symbol, apply, ordered, with_args
from steprule.storage.bits import SMALLEST_NORMAL


def with_shortcuts(values: Iterable[Symbol], positive: Set[Symbol]) -> list[Symbol]:
    """`positive` has the settings that are known to be well above zero. `ratio` takes a subnormal divisor for zero."""
    values, new = list(values), dict[Symbol, Symbol]()
    symbols = ordered(values)
    readers = Counter([*values, *(arg for symbol in symbols for arg in symbol.args)])
    shared: set[Symbol] = set()
    for symbol in symbols:
        new[symbol] = _cheapest(with_args(symbol, (new[arg] for arg in symbol.args)), positive, shared)
        if readers[symbol] > 1:
            shared.add(new[symbol])
    return [new[value] for value in values]


def _cheapest(symbol: Symbol, positive: Set[Symbol], shared: Set[Symbol]) -> Symbol:
    if symbol.op in ("div", "ratio") and symbol.args[1].varies is ELEMENT:
        quotient, divisor = apply("quick_div", *symbol.args), symbol.args[1]
        if symbol.op == "div" or _is_positive(divisor, positive):
            return quotient
        return where(abs(divisor) < SMALLEST_NORMAL["float32"], 0, quotient)
    if symbol.op == "mul" and symbol.args[0].varies is TENSOR:
        scaled = _scaled_by_block(symbol.args[0], symbol.args[1], shared)
        if scaled is not None:
            return scaled
    return symbol


def _scaled_by_block(factor: Symbol, product: Symbol, shared: Set[Symbol]) -> Symbol | None:
    """`factor * product` at no cost for each element, if a block's scale is in the product and can take the factor."""
    if product.op != "mul" or product in shared:
        return None
    left, right = product.args
    if right.varies is BLOCK:
        return left * (factor * right)
    scaled = _scaled_by_block(factor, left, shared)
    return None if scaled is None else scaled * right


def _is_positive(symbol: Symbol, positive: Set[Symbol]) -> bool:
    """As a root plus ε is. It may still be NaN."""
    return symbol.op == "add" and symbol.args[1] in positive and _is_never_negative(symbol.args[0])


def _is_never_negative(symbol: Symbol) -> bool:
    if symbol.op in ("mul", "div"):
        return all(map(_is_never_negative, symbol.args))
    return symbol.op == "sqrt" or (symbol.op == "constant" and symbol.detail >= 0)
