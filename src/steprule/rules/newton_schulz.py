"""Muon's Newton-Schulz iteration, X ← (a + bR + cR²)X with R = XXᵀ, on stacks of matrices in any array library."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

from steprule.graph.calls import MatrixLibrary

# From this ratio of its sides, a matrix takes fewer operations if the iteration runs on R alone for a while.
_LONG_AND_NARROW = 1.5
# Two iterations can share one R, but that multiplies R's rounding errors by a². A singular value that they push 5% too
# high then grows without bound. So a pair is never the last iteration, and is taken only within these limits.
_MOST_STEPS_FOR_PAIRS, _LARGEST_A_FOR_PAIRS = 5, 3.5
# In a smaller R, bfloat16's errors do not average out.
_SHORTEST_SIDE_FOR_BFLOAT16_PAIRS = 32
# A pair takes less arithmetic, but more launches.
_SHORTEST_SIDE_FOR_GPU_PAIRS = 512


class NewtonSchulz(NamedTuple):
    coefficients: tuple[float, float, float]
    steps: int
    allows_bfloat16: bool = False

    def __str__(self) -> str:
        return "newton_schulz"

    def check(self) -> None:
        if len(self.coefficients) != 3 or not all(isinstance(each, Real) for each in self.coefficients):
            raise ValueError(f"Coefficients must be a tuple of exactly 3 values. They are {self.coefficients!r}")
        if not isinstance(self.steps, int) or not 0 <= self.steps < 100:
            raise ValueError(f"Number of steps must be less than 100, and a whole number. It is {self.steps!r}")

    def family(self, shape: Sequence[int]) -> tuple[int, bool]:
        """The size of R, and whether it pays to iterate on R alone."""
        short, long = sorted(shape[-2:])
        return short, long > _LONG_AND_NARROW * short

    def __call__(self, library: MatrixLibrary, stacks: list[Any]) -> list[Any]:
        pairs = (self.steps - 1) // 2 if self.steps and self._may_pair(library, stacks[0]) else 0
        for _ in range(pairs):
            stacks = self._twice(library, stacks)
        for _ in range(self.steps - 2 * pairs):
            stacks = self._once(library, stacks)
        return stacks

    def _may_pair(self, library: MatrixLibrary, x: Any) -> bool:
        short, is_narrow = self.family(x.shape)
        is_precise = short >= _SHORTEST_SIDE_FOR_BFLOAT16_PAIRS or "bfloat16" not in str(x.dtype)
        is_gentle = self.steps <= _MOST_STEPS_FOR_PAIRS and abs(self.coefficients[0]) <= _LARGEST_A_FOR_PAIRS
        is_large = short >= _SHORTEST_SIDE_FOR_GPU_PAIRS or not library.waits_for_launches(x)
        return is_narrow and is_large and is_precise and is_gentle

    def _once(self, library: MatrixLibrary, stacks: list[Any]) -> list[Any]:
        a, b, c = self.coefficients
        gram = library.joined([_gram(library, x) for x in stacks])
        extra = library.add_product(b, gram, c, gram, gram)
        return [library.add_product(a, x, 1, *pair) for x, pair in _operands(stacks, extra)]

    def _twice(self, library: MatrixLibrary, stacks: list[Any]) -> list[Any]:
        """All the small matrices here are polynomials in R, so they are symmetric and commute."""
        a, b, c = self.coefficients
        gram = library.joined([_gram(library, x) for x in stacks])
        # One iteration multiplies X by a + extra.
        extra = library.add_product(b, gram, c, gram, gram)
        factor = library.add_identity(extra, a)
        half = library.add_product(a, gram, 1, extra, gram)
        gram = library.add_product(a, half, 1, half, extra)
        extra = library.add_product(b, gram, c, gram, gram)
        factor = library.add_product(a, factor, 1, extra, factor)
        return [library.product(*pair) for _, pair in _operands(stacks, factor)]


def _is_wide(x: Any) -> bool:
    return x.shape[-2] <= x.shape[-1]


def _gram(library: MatrixLibrary, x: Any) -> Any:
    return library.product(x, library.transposed(x)) if _is_wide(x) else library.product(library.transposed(x), x)


def _operands(stacks: list[Any], small: Any) -> Iterator[tuple[Any, tuple[Any, Any]]]:
    """Each stack, and the left and right factor for multiplying it by its own part of the `small` matrices."""
    first = 0
    for x in stacks:
        part = small[first : first + x.shape[0]] if len(stacks) > 1 else small
        yield x, (part, x) if _is_wide(x) else (x, part)
        first += x.shape[0]
