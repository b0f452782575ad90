"""16-bit floats. A value is packed into 32 bits: the 16-bit float, then 16 more bits of its fraction."""

from steprule.graph.functions import where
from steprule.graph.leaves import Array
from steprule.graph.symbols import Symbol
from steprule.storage.bits import MAGNITUDE_BITS, from_bits, to_bits, to_int, to_real
from steprule.storage.noise import Noise

INFINITY = {"bfloat16": 0x7F800000, "float16": 0x7C000000}
_QUIET_NAN = 0x7FC00000
_SIGN_BIT = 0x80000000
_EXPONENT_SHIFT = (127 - 15) << 23
_FLOAT16_NORMAL = 0x04000000


def pack(x: Symbol, dtype: str, noise: Symbol | int = 0) -> Symbol:
    """`noise`, which is under 2¹⁶, is added to the result."""
    if dtype == "bfloat16":
        bits = to_bits(x)
    else:
        size = abs(x)
        finite = where(size < 2.0**-14, to_int(size * 2.0**40), (to_bits(size) - _EXPONENT_SHIFT) << 3)
        bits = where(size < 2.0**16, finite, INFINITY[dtype]) | (to_bits(x) & _SIGN_BIT)
    # Rounding would carry some NaNs over into zero.
    return where(x != x, _QUIET_NAN, bits + noise)


def round_at_random(x: Symbol, dtype: str, noise: Noise) -> Symbol:
    """The 16 bits of the float above or below `x`, which is `x` on average."""
    return pack(x, dtype, noise.bits(16)) >> 16


def unpack(packed: Symbol, dtype: str) -> Symbol:
    if dtype == "bfloat16":
        return from_bits(packed)
    size = packed & MAGNITUDE_BITS
    finite = where(size < _FLOAT16_NORMAL, to_bits(to_real(size) * 2.0**-40), (size >> 3) + _EXPONENT_SHIFT)
    return from_bits(where(size < INFINITY[dtype], finite, (size >> 3) | INFINITY["bfloat16"]) | (packed & _SIGN_BIT))


def read_float(array: Array) -> Symbol:
    """The value in an array of any float dtype."""
    return array.load() if array.is_real else unpack(array.load() << 16, array.dtype)


def nearest_float(x: Symbol, array: Array) -> Symbol:
    """What to store in an array of any float dtype."""
    return x if array.is_real else (pack(x, array.dtype) + 0x8000) >> 16
