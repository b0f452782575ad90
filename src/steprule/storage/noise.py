"""Noise for stochastic rounding. It uses no generator, so replicas and resumed runs agree."""

from steprule.graph.leaves import INDEX, POSITION
from steprule.graph.symbols import Symbol
from steprule.storage.bits import to_int, to_real

_GOLDEN = 0x9E3779B1
# The key of a number that is added to the POSITION of a weight that is rounded at random.
SEED = "rounding_seed"
# A seed is below this, which keeps that sum inside 32 bits. Until the first real step it is UNDRAWN.
SEEDS, UNDRAWN = 2**24, -1


class Noise:
    """One draw for each element, which is uniform and independent of other steps.

    The hashing is done once per tensor. Elements walk on from that seed by the golden ratio, which costs one addition.
    All of an element's roundings share its draw, which leaves each of them unbiased.
    """

    def __init__(self, t: Symbol) -> None:
        self._draw = INDEX * _GOLDEN + _mix(_mix(to_int(t)) + POSITION + _GOLDEN)

    def bits(self, count: int) -> Symbol:
        """The draw's top bits."""
        return _top_bits(self._draw, count)

    def fraction(self) -> Symbol:
        """From 0 to 1."""
        return to_real(self._draw) * 2.0**-32 + 0.5

    def below(self, power_of_two: Symbol | int) -> Symbol:
        """An integer from 0 up. It takes the draw's low bits, on which the top ones hardly depend."""
        return self._draw & (power_of_two - 1)


def _top_bits(x: Symbol, count: int) -> Symbol:
    return (x >> (32 - count)) & (2**count - 1)


def _mix(x: Symbol) -> Symbol:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ _top_bits(x, 16)) * multiplier
    return x ^ _top_bits(x, 16)
