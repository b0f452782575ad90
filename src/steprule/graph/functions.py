"""The element-wise functions that a rule may call."""

from steprule.graph.symbols import Symbol, Value, apply


def sqrt(x: Value) -> Symbol:
    return apply("sqrt", x)


def exp(x: Value) -> Symbol:
    return apply("exp", x)


def log(x: Value) -> Symbol:
    return apply("log", x)


def maximum(a: Value, b: Value) -> Symbol:
    return apply("maximum", a, b)


def minimum(a: Value, b: Value) -> Symbol:
    return apply("minimum", a, b)


def where(condition: Symbol | bool, a: Value, b: Value) -> Symbol:
    """`a` where the condition holds, and `b` elsewhere."""
    return apply("where", condition, a, b)


def ratio(a: Value, b: Value) -> Symbol:
    """`a / b`, and 0 where `b` is 0."""
    return apply("ratio", a, b)


def sign(x: Value) -> Symbol:
    return where(x > 0, 1, where(x < 0, -1, x))
