"""The dtypes that arrays are stored in, and the bit operations that formats are made of."""

from collections.abc import Iterable

from steprule.graph.functions import where
from steprule.graph.shapes import ELEMENT
from steprule.graph.symbols import Symbol, Value, apply, ordered, with_args

HALVES = ("bfloat16", "float16")
ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "int8": 1, "uint8": 1}
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "bfloat16": 2.0**-7, "int8": 2.0**-5}
SMALLEST_NORMAL = {"float64": 2.0**-1022, "float32": 2.0**-126}
MAGNITUDE_BITS = 0x7FFFFFFF


def precision_for(weight_dtype: str) -> str:
    """The dtype of the arithmetic, and of plain state."""
    return "float64" if weight_dtype == "float64" else "float32"


def to_bits(x: Value) -> Symbol:
    """The bits of `x` as a float32."""
    return apply("to_bits", x)


def from_bits(bits: Symbol) -> Symbol:
    return apply("from_bits", bits)


def to_int(x: Symbol) -> Symbol:
    """Rounds towards zero."""
    return apply("to_int", x)


def to_real(n: Symbol) -> Symbol:
    return apply("to_real", n)


def with_quick_divisions(values: Iterable[Symbol]) -> list[Symbol]:
    """For float32 arithmetic on state that is far coarser than that. `ratio` takes a subnormal divisor for zero."""
    values, new = list(values), dict[Symbol, Symbol]()
    for symbol in ordered(values):
        args = [new[arg] for arg in symbol.args]
        if symbol.op == "div" and args[1].varies is ELEMENT:
            new[symbol] = apply("quick_div", *args)
        elif symbol.op == "ratio" and args[1].varies is ELEMENT:
            new[symbol] = where(abs(args[1]) < SMALLEST_NORMAL["float32"], 0, apply("quick_div", *args))
        else:
            new[symbol] = with_args(symbol, args)
    return [new[value] for value in values]


def flush(x: Symbol, dtype: str = "float32") -> Symbol:
    """Zero in place of a subnormal number, on which processors are many times slower."""
    return apply("flush", x, SMALLEST_NORMAL[dtype])
