"""An array that a kernel reads or writes, and the bit operations that formats are made of."""

from typing import NamedTuple

from steprule.trace import ELEMENT, Symbol, Value, apply, leaf

ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "int16": 2, "int8": 1, "uint8": 1}
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "bfloat16": 2.0**-7, "int8": 2.0**-5}
SMALLEST_NORMAL = {"float64": 2.0**-1022, "float32": 2.0**-126}
MAGNITUDE_BITS = 0x7FFFFFFF


class Array(NamedTuple):
    """`varies` says whether it holds a number for each element, for each block, or one for the tensor."""

    key: str
    dtype: str
    varies: int = ELEMENT

    @property
    def is_real(self) -> bool:
        """16-bit floats are loaded as integers, so that every back end converts them alike."""
        return self.dtype in ("float32", "float64")

    def load(self) -> Symbol:
        return leaf(self, self.varies, "real" if self.is_real else "int")


Stores = dict[Array, Symbol]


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
