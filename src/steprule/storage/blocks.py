"""8-bit codes with scales for each block of elements. In every format, zero bytes mean zero."""

from steprule.graph.functions import maximum, minimum, where
from steprule.graph.leaves import Array, Stores
from steprule.graph.shapes import BLOCK
from steprule.graph.symbols import Symbol, apply, lift
from steprule.storage.bits import MAGNITUDE_BITS, from_bits, to_bits, to_int, to_real
from steprule.storage.noise import Noise

BLOCK_LENGTH = 128
# After a slot's key, these name its codes and their optional second byte.
CODES, FINE = "_codes", "_fine"
# Adding this to a float32's bits doubles it.
OCTAVE = 1 << 23
_EXPONENT_BIAS = 127
_FINE_BITS = 8
# Dividing by less could overflow.
_LEAST_SCALE = 2.0**-100
_LARGEST = (2 - 2.0**-23) * 2.0**127


def size_bits(value: Symbol) -> Symbol:
    """The bits of `abs(value)`. They are ordered as the sizes are, with infinity and NaN last."""
    return to_bits(value) & MAGNITUDE_BITS


def _power_bits(exponent: int) -> int:
    """The bits of `2.0**exponent`."""
    return (exponent + _EXPONENT_BIAS) * OCTAVE


def _block_max(bits: Symbol) -> Symbol:
    """Negative integers count as zero."""
    return apply("block_max", bits)


def _finite_or_zero(value: Symbol) -> Symbol:
    """A numerator that is not finite has ruined its own weight already, and must not reach the block's scale."""
    return where(abs(value) <= _LARGEST, value, 0)


class Linear:
    """Evenly spaced codes, for values of one size, such as a moment divided by the root of its second moment.

    fine: a second byte divides each level into 256.
    """

    def __init__(self, key: str, fine: bool = False) -> None:
        self.codes, self.scale = Array(key + CODES, "int8"), Array(f"{key}_scale", "float32", BLOCK)
        self.arrays: tuple[Array, ...] = (self.codes, self.scale)
        self.fine = Array(key + FINE, "uint8") if fine else None
        if self.fine:
            self.arrays += (self.fine,)

    def read(self) -> Symbol:
        if self.fine:
            return to_real((self.codes.load() << _FINE_BITS) + self.fine.load()) * (self.scale.load() / 2**_FINE_BITS)
        return to_real(self.codes.load()) * self.scale.load()

    def write(self, value: Symbol, noise: Noise) -> Stores:
        """A value that is not finite gets some code. Either its root is zero, or it has ruined its weight already."""
        # Such a value must not reach the block's scale. An octave higher, its bits wrap below zero.
        largest = maximum(_block_max(size_bits(value) + OCTAVE) - OCTAVE, 0)
        # Just under 127, so that rounding up cannot overflow.
        scale = from_bits(largest) * (1 / 126.99)
        # The level is formed with 16 bits of fraction, so that rounding it is an addition of integers.
        parts = 2.0 ** (16 + (_FINE_BITS if self.fine else 0))
        level = (to_int(value * (parts / maximum(scale, _LEAST_SCALE))) + noise.bits(16)) >> 16
        return _split(level, self.codes, self.fine) | {self.scale: where(scale < _LEAST_SCALE, 0, scale)}


def _split(level: Symbol, codes: Array, fine: Array | None) -> Stores:
    return {codes: level >> _FINE_BITS, fine: level & 255} if fine else {codes: level}


def _extremes(bits: Symbol, least: int) -> tuple[Symbol, Symbol]:
    """A block's smallest and largest size, of those from `least` upwards. Both are `least` if there are none."""
    largest = maximum(_block_max(bits), least)
    # Subtracting from this reverses the order of the sizes from `least` upwards, and makes the others wrap below zero.
    mirror = MAGNITUDE_BITS + least
    smallest = mirror - _block_max(mirror - bits)
    return minimum(maximum(smallest, least), largest), largest


class _Grid:
    """Levels from 1 to `levels`, evenly spaced in a float's bits, that cover a block's sizes from `least` upwards.

    Each level is a multiple of the spacing, which is a power of two. So the levels stay where they are as the block's
    extremes move, and a value that has not changed is not rounded again. And no two neighbouring levels lie across a
    power of two, so that rounding the bits without bias also rounds the value without bias.
    """

    def __init__(self, bits: Symbol, levels: int, least: int) -> None:
        smallest, largest = _extremes(bits, least)
        # One interval is spare for moving the top up to a multiple. A second byte needs room to divide the spacing.
        narrowest = maximum(to_real(largest - smallest) * (1 / (levels - 2)), 2**_FINE_BITS)
        # The next power of two above that.
        self.shift = (to_bits(narrowest) >> 23) - (_EXPONENT_BIAS - 1)
        self.spacing = to_int(from_bits((self.shift + _EXPONENT_BIAS) << 23))
        self.top = (largest + (self.spacing - 1)) & -self.spacing
        # The bits at level 0.
        self.bottom = self.top - levels * self.spacing


class _Logarithmic:
    """Codes spaced evenly in the float's bits between the block's smallest and largest size.

    An outlier therefore costs its neighbours precision, but does not round them to zero.
    """

    levels: int

    def __init__(self, key: str, dtype: str) -> None:
        self.codes = Array(key + CODES, dtype)
        self.top, self.spacing = Array(f"{key}_top", "float32", BLOCK), Array(f"{key}_spacing", "float32", BLOCK)
        self.arrays: tuple[Array, ...] = (self.codes, self.top, self.spacing)

    def _step(self) -> Symbol:
        return to_int(self.spacing.load())

    def _bottom(self) -> Symbol:
        """The bits at level 0."""
        return to_bits(self.top.load()) - self.levels * self._step()

    def _scales(self, top: Symbol, spacing: Symbol) -> Stores:
        return {self.top: from_bits(top), self.spacing: to_real(spacing)}


class SignedLogarithmic(_Logarithmic):
    """For a velocity. One that is too far below the block's largest falls to zero."""

    levels = 127
    # Room for a spike of 1e12 above the neighbours' own spread. More would let one dead element coarsen the block.
    octaves = 56

    def __init__(self, key: str) -> None:
        super().__init__(key, "int8")

    def read(self) -> Symbol:
        codes = self.codes.load()
        size = where(codes == 0, 0, from_bits(maximum(codes, -codes) * self._step() + self._bottom()))
        return where(codes < 0, -size, size)

    def write(self, value: Symbol, noise: Noise) -> Stores:
        bits = size_bits(_finite_or_zero(value))
        # The lowest level lies a little under the bottom, and must not be subnormal.
        smallest, top = _extremes(bits, _power_bits(-125))
        bottom = maximum(smallest, top - self.octaves * OCTAVE)
        narrowest = to_real(top - bottom) * (1 / (self.levels - 1.01))
        # Rounded up to an eighth of an octave, so that the levels do not move with every change of the smallest size.
        spacing = to_int(from_bits(to_bits(narrowest) | (OCTAVE // 8 - 1))) + 1
        depth = to_int(to_real(top - bits) * (1 / to_real(spacing)))
        # The bits are not linear across a power of two, so the chance of each level comes from the values.
        above, below = from_bits(top - depth * spacing), from_bits(top - depth * spacing - spacing)
        falls = above - abs(value) > noise.fraction() * (above - below)
        level = self.levels - depth - lift(falls, "int")
        codes = where(bits < bottom, 0, where(value < 0, -level, level))
        return {self.codes: codes, **self._scales(top, spacing)}


class UnsignedLogarithmic(_Logarithmic):
    """For a denominator. It covers all of float32's range, and holds infinity and NaN as the end of that range.

    is_root: the range is that of the roots of float32 numbers.
    fine: a second byte divides each level into 256.
    nearest: rounds to the nearest level, not stochastically.
    """

    levels = 255

    def __init__(self, key: str, is_root: bool, fine: bool = False, nearest: bool = False) -> None:
        super().__init__(key, "uint8")
        bottom_exponent, self.top_exponent = (-63, 64) if is_root else (-126, 126)
        self.least, self.most = _power_bits(bottom_exponent), _power_bits(self.top_exponent)
        self.is_root, self.nearest = is_root, nearest
        self.fine = Array(key + FINE, "uint8") if fine else None
        self._fine_bits = _FINE_BITS if fine else 0
        if self.fine:
            self.arrays += (self.fine,)

    def read(self) -> Symbol:
        codes = self.codes.load()
        bottom = self._bottom()
        if self.fine:
            bottom += self.fine.load() * (self._step() >> _FINE_BITS)
        return from_bits(codes * self._step() + where(codes == 0, 0, bottom))

    def write(self, value: Symbol, noise: Noise) -> Stores:
        bits, grid, offset = self._place(value, noise)
        # The offset and the bottom have no bit in common, and `|` shares an instruction with the offset's `&`.
        level = where(bits < self.least, 0, (bits + (offset | -grid.bottom)) >> (grid.shift - self._fine_bits))
        return _split(level, self.codes, self.fine) | self._scales(grid.top, grid.spacing)

    def rounded(self, value: Symbol, noise: Noise) -> Symbol:
        """What `write` makes of a value. One that is out of range is left as it is."""
        bits, grid, offset = self._place(value, noise)
        on_grid = from_bits((bits + offset) & -(grid.spacing >> self._fine_bits))
        return where((bits >= self.least) & (bits < self.most), on_grid, value)

    def _place(self, value: Symbol, noise: Noise) -> tuple[Symbol, _Grid, Symbol]:
        """The value's bits, its block's grid, and what to add to the bits before rounding them down."""
        # A root is never negative, and the comparison is false for NaN.
        size, most = value if self.is_root else abs(value), 2.0**self.top_exponent
        bits = to_bits(where(size < most, size, most))
        grid = _Grid(bits, self.levels, self.least)
        interval = grid.spacing >> self._fine_bits
        return bits, grid, interval >> 1 if self.nearest else noise.below(interval)
