"""How a weight is held: as it is, as a 16-bit float plus the remainder that rounding left, or as that float alone."""

from steprule.graph.functions import where
from steprule.graph.leaves import Array, Stores
from steprule.graph.symbols import Symbol
from steprule.storage.bits import ITEM_BYTES, MAGNITUDE_BITS
from steprule.storage.halves import INFINITY, pack, read_float, round_at_random, unpack
from steprule.storage.noise import Noise

REMAINDER = "weight_remainder"


class WeightFormat:
    """`compact` gives a 16-bit weight's remainder 8 bits. With `stochastic` it has none, and is right on average."""

    def __init__(self, dtype: str, compact: bool, stochastic: bool = False) -> None:
        self.visible = Array("weight", dtype)
        self.remainder = (
            None if self.visible.is_real or stochastic else Array(REMAINDER, "int8" if compact else "int16")
        )

    def read(self) -> Symbol:
        if self.remainder is None:
            return read_float(self.visible)
        dtype, rounded, remainder = self.visible.dtype, self.visible.load() << 16, widen(self.remainder)
        # The user may have overwritten the weight with zero or infinity since the remainder was stored.
        if dtype == "bfloat16":
            # Only those two are their own double. What zero loses by this is subnormal even in float32.
            value = unpack(rounded, dtype)
            fits = value + value != value
        else:
            size = rounded & MAGNITUDE_BITS
            fits = (size < INFINITY[dtype]) & (size + remainder >= 0)
        return unpack(where(fits, rounded + remainder, rounded), dtype)

    def write(self, value: Symbol, noise: Noise) -> Stores:
        dtype = self.visible.dtype
        if self.visible.is_real:
            return {self.visible: value}
        if self.remainder is None:
            return {self.visible: round_at_random(value, dtype, noise)}
        dropped = dropped_bits(self.remainder)
        packed = pack(value, dtype, noise.below(2**dropped) if dropped else 0)
        # Rounding ties away from zero leaves a remainder that is exactly the low bits, read as signed.
        return {self.visible: (packed + 0x8000) >> 16, self.remainder: packed >> dropped}


def dropped_bits(remainder: Array) -> int:
    return 16 - 8 * ITEM_BYTES[remainder.dtype]


def widen(remainder: Array) -> Symbol:
    return remainder.load() << dropped_bits(remainder)
