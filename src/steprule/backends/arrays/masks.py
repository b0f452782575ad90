"""Rewrites a float32 graph without `where` or arrays of booleans, which torch does not vectorise on a CPU.

A condition becomes an integer, 0 or 1, and a choice becomes arithmetic on bits, which is exact for every value.
"""

from collections.abc import Iterable

from steprule.backends.arrays.rewriting import operation
from steprule.graph.operations import COMPARISONS
from steprule.graph.symbols import Symbol, lift, ordered, with_args

_ZERO, _ONE = lift(0, "int"), lift(1, "int")
_QUIET_NAN = lift(0x7FC00000, "int")
# The bits of 1.0, shifted by this, are 1.
_TO_MASK = lift(29, "int")


def without_where(outputs: Iterable[Symbol]) -> list[Symbol]:
    outputs, new = list(outputs), dict[Symbol, Symbol]()
    for symbol in ordered(outputs):
        if symbol.varies:
            new[symbol] = _rewritten(symbol, [new[arg] for arg in symbol.args])
        else:
            new[symbol] = lift(symbol, "int") if symbol.kind == "bool" else symbol
    return [new[output] for output in outputs]


def _rewritten(symbol: Symbol, args: list[Symbol]) -> Symbol:
    if symbol.op in COMPARISONS:
        # A comparison is quick if its result has the dtype of its arguments.
        result = operation(symbol.op, *args, kind=args[0].kind)
        return result if result.kind == "int" else operation("shr", _bits(result), _TO_MASK)
    if symbol.op != "where":
        return operation(symbol.op, *args) if symbol.kind == "bool" else with_args(symbol, args)
    (mask, a, b), condition = args, symbol.args[0]
    if symbol.kind == "real":
        return operation("from_bits", _choice(mask, _bits(a), _bits(b)))
    is_nan_test = condition.op == "ne" and condition.args[0] is condition.args[1]
    if is_nan_test and a is _QUIET_NAN and symbol.args[2] is operation("to_bits", condition.args[0]):
        return _bits(operation("quiet_nan", b.args[0]))
    return _choice(mask, a, b)


def _bits(x: Symbol) -> Symbol:
    if x.op == "constant" and repr(x.detail) == "0.0":
        return _ZERO
    return x.args[0] if x.op == "from_bits" else operation("to_bits", x)


def _choice(mask: Symbol, a: Symbol, b: Symbol) -> Symbol:
    if b is _ZERO:
        return operation("mul", a, mask)
    if a is _ZERO:
        return operation("add_product", b, b, mask, -_ONE)
    difference = a.args[1] if a.op == "add" and a.args[0] is b else operation("sub", a, b)
    return operation("add_product", b, difference, mask, _ONE)
