"""Noise for stochastic rounding. It depends only on step, parameter and element, so replicas and resumed runs agree."""

from steprule.graph.leaves import INDEX, POSITION
from steprule.graph.symbols import Symbol
from steprule.storage.bits import to_int, to_real

_GOLDEN = 0x9E3779B1


class Noise:
    """Each draw is uniform, and independent of other steps.

    The hashing is done once per tensor. Elements walk on from that seed by the golden ratio, which costs one addition.
    """

    def __init__(self, t: Symbol) -> None:
        self._seed = _mix(to_int(t)) + POSITION
        self._shared = self._draw()

    def _draw(self) -> Symbol:
        self._seed = _mix(self._seed + _GOLDEN)
        return INDEX * _GOLDEN + self._seed

    def bits(self, count: int) -> Symbol:
        return _top_bits(self._draw(), count)

    def fraction(self) -> Symbol:
        """From 0 to 1. All callers get the same draw, which is cheaper and leaves each one's rounding unbiased."""
        return to_real(self._shared) * 2.0**-32 + 0.5

    def below(self, power_of_two: Symbol) -> Symbol:
        """An integer from 0 up. It takes the low bits of the shared draw, on which `fraction` hardly depends."""
        return self._shared & (power_of_two - 1)


def _top_bits(x: Symbol, count: int) -> Symbol:
    return (x >> (32 - count)) & (2**count - 1)


def _mix(x: Symbol) -> Symbol:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = (x ^ _top_bits(x, 16)) * multiplier
    return x ^ _top_bits(x, 16)
