"""What each element-wise operation means, on Python numbers. Every back end must agree with this table.

Reals follow IEEE 754: no operation raises, and NaN spreads. Integers are 32 bits wide and wrap.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Literal

Kind = Literal["real", "int", "bool"]
Number = float | int | bool

COMPARISONS = ("lt", "le", "eq", "ne")
LOGICAL = ("and", "or", "xor")
# Any other operation gives the kind that it takes.
RESULT_KINDS: dict[str, Kind] = {
    **dict.fromkeys(COMPARISONS, "bool"),
    **dict.fromkeys(("to_int", "to_bits"), "int"),
    **dict.fromkeys(("to_real", "from_bits"), "real"),
}


def _divide(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


def _power(base: float, exponent: float) -> float:
    if -math.inf < base < 0 and math.isfinite(exponent) and exponent % 1:
        return math.nan
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        is_odd = exponent % 2 == 1
        return math.copysign(math.inf, base) if is_odd else math.inf


def _exp(x: float) -> float:
    try:
        return math.exp(x)
    except OverflowError:
        return math.inf


def _log(x: float) -> float:
    if x == 0:
        return -math.inf
    return math.log(x) if x > 0 else math.nan


ON_NUMBERS: dict[str, Callable[..., Number]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor", *COMPARISONS)},
    "div": _divide,
    # For float32. It may be off by a few units in the last place, and may take a subnormal divisor for zero.
    "quick_div": _divide,
    "pow": _power,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "exp": _exp,
    "log": _log,
    "maximum": lambda a, b: a if a > b or a != a else b,
    "minimum": lambda a, b: a if a < b or a != a else b,
    "ratio": lambda a, b: a / b if b else 0.0,
    "where": lambda condition, a, b: a if condition else b,
    "flush": lambda x, smallest: 0.0 if abs(x) < smallest else x,
    # A value that does not fit gives some integer, which differs between back ends.
    "to_int": int,
    "to_real": float,
}


def as_kind(value: Number, kind: Kind) -> Number:
    if kind == "int":
        return (int(value) + 2**31) % 2**32 - 2**31
    return bool(value) if kind == "bool" else float(value)


def on_numbers(op: str, kind: Kind, args: Iterable[Number]) -> Number:
    result = ON_NUMBERS[op](*args)
    return as_kind(result, kind) if kind == "int" else result
