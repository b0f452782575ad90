"""How a weight is held: as it is, or as a 16-bit float plus the remainder that rounding left."""

from steprule.graph.functions import where
from steprule.graph.leaves import Array, Stores
from steprule.graph.symbols import Symbol
from steprule.storage.bits import ITEM_BYTES, MAGNITUDE_BITS
from steprule.storage.halves import INFINITY, pack, unpack
from steprule.storage.noise import Noise

REMAINDER = "weight_remainder"


class WeightFormat:
    def __init__(self, dtype: str, compact: bool) -> None:
        self.visible = Array("weight", dtype)
        self.remainder = None if self.visible.is_real else Array(REMAINDER, "int8" if compact else "int16")

    def read(self) -> Symbol:
        if self.remainder is None:
            return self.visible.load()
        rounded, remainder = self.visible.load() << 16, widen(self.remainder)
        size = rounded & MAGNITUDE_BITS
        # The user may have overwritten the weight with zero or infinity since the remainder was stored.
        fits = (size < INFINITY[self.visible.dtype]) & (size + remainder >= 0)
        return unpack(where(fits, rounded + remainder, rounded), self.visible.dtype)

    def write(self, value: Symbol, noise: Noise) -> Stores:
        if self.remainder is None:
            return {self.visible: value}
        packed = pack(value, self.visible.dtype)
        if dropped := dropped_bits(self.remainder):
            packed = packed + noise.bits(dropped)
        # Rounding ties away from zero leaves a remainder that is exactly the low bits, read as signed.
        return {self.visible: (packed + 0x8000) >> 16, self.remainder: packed >> dropped}


def dropped_bits(remainder: Array) -> int:
    return 16 - 8 * ITEM_BYTES[remainder.dtype]


def widen(remainder: Array) -> Symbol:
    return remainder.load() << dropped_bits(remainder)
