"""8-bit codes with scales for each block of elements. In both formats, zero bytes mean zero."""

from steprule.storage.array import (
    MAGNITUDE_BITS,
    SMALLEST_NORMAL,
    Array,
    Stores,
    flush,
    from_bits,
    to_bits,
    to_int,
    to_real,
)
from steprule.storage.noise import Noise
from steprule.trace import BLOCK, Symbol, apply, maximum, where

BLOCK_LENGTH = 128


def _block_max(bits: Symbol) -> Symbol:
    """Of integers that are not negative."""
    return apply("block_max", bits)


class Linear:
    """Evenly spaced codes, for values of one size, such as a moment divided by the root of its second moment."""

    def __init__(self, key: str) -> None:
        self.codes, self.scale = Array(f"{key}_codes", "int8"), Array(f"{key}_scale", "float32", BLOCK)
        self.arrays: tuple[Array, ...] = (self.codes, self.scale)

    def read(self) -> Symbol:
        return to_real(self.codes.load()) * self.scale.load()

    def write(self, value: Symbol, noise: Noise) -> Stores:
        # Just under 127, so that rounding up cannot overflow.
        scale = flush(from_bits(_block_max(to_bits(value) & MAGNITUDE_BITS)) * (1 / 126.99))
        codes = to_int(value * (1 / maximum(scale, SMALLEST_NORMAL["float32"])) + (noise.fraction() + 128)) - 128
        return {self.codes: codes, self.scale: scale}


class Logarithmic:
    """Codes spaced evenly in the float's bits between the block's smallest and largest size.

    An outlier therefore costs its neighbours precision, but does not round them to zero.
    """

    def __init__(self, key: str, signed: bool) -> None:
        self.signed = signed
        self.levels, self.octaves = (127, 24) if signed else (255, 42)
        self.codes = Array(f"{key}_codes", "int8" if signed else "uint8")
        self.top, self.spacing = Array(f"{key}_top", "float32", BLOCK), Array(f"{key}_spacing", "float32", BLOCK)
        self.arrays: tuple[Array, ...] = (self.codes, self.top, self.spacing)

    def read(self) -> Symbol:
        codes, spacing = self.codes.load(), to_int(self.spacing.load())
        level = maximum(codes, -codes) if self.signed else codes
        size = where(codes == 0, 0, from_bits(level * spacing + (to_bits(self.top.load()) - self.levels * spacing)))
        return where(codes < 0, -size, size) if self.signed else size

    def write(self, value: Symbol, noise: Noise) -> Stores:
        # A root is never subnormal.
        bits = to_bits(value if value.op == "sqrt" else flush(value)) & MAGNITUDE_BITS
        top = _block_max(bits)
        # Negating the bits reverses their order and leaves zero at zero, so this finds the smallest non-zero size.
        smallest = -_block_max(-bits & MAGNITUDE_BITS) & MAGNITUDE_BITS
        bottom = maximum(smallest, top - (self.octaves << 23))
        spacing = to_real(to_int(to_real(top - bottom) * (1 / (self.levels - 1))) + 1)
        depth = to_int(to_real(top - bits) * (1 / spacing) + noise.fraction())
        level = maximum(self.levels - depth, 1)
        # Out of range, a numerator falls to zero and a denominator rises: either way the step gets smaller.
        if self.signed:
            codes = where((bits < bottom) | (bits == 0), 0, where(value < 0, -level, level))
        else:
            codes = where(bits == 0, 0, level)
        return {self.codes: codes, self.top: from_bits(top), self.spacing: spacing}
