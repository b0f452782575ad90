"""The dtypes that arrays are stored in, and the bit operations that formats are made of."""

from steprule.graph.symbols import Symbol, Value, apply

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


def flush(x: Symbol, dtype: str = "float32") -> Symbol:
    """Zero in place of a subnormal number, on which processors are many times slower."""
    return apply("flush", x, SMALLEST_NORMAL[dtype])
