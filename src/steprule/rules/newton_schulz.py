"""Muon's Newton-Schulz iteration, X ← (a + bR + cR²)X with R = XXᵀ, on stacks of matrices in any array library."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, NamedTuple

from steprule.graph.calls import MatrixLibrary

# From this ratio of its sides, a matrix takes fewer operations if the iteration runs on R alone for a while.
_LONG_AND_NARROW = 1.5
# R's rounding errors grow about twelvefold with each iteration, so it is soon formed from X again.
_FIRST_RUN, _LATER_RUNS = 2, 3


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
        """The size of R, and whether the iteration runs on R alone."""
        short, long = sorted(shape[-2:])
        return short, long > _LONG_AND_NARROW * short

    def __call__(self, library: MatrixLibrary, stacks: list[Any]) -> list[Any]:
        _, is_narrow = self.family(stacks[0].shape)
        done = 0
        while done < self.steps:
            longest = _LATER_RUNS if done else _FIRST_RUN
            run = min(longest, self.steps - done) if is_narrow else 1
            stacks = self._iterate(library, stacks, run)
            done += run
        return stacks

    def _iterate(self, library: MatrixLibrary, stacks: list[Any], steps: int) -> list[Any]:
        """All the small matrices here are polynomials in R, so they are symmetric and commute."""
        a, b, c = self.coefficients
        gram = library.joined([_gram(library, x) for x in stacks])
        # One iteration multiplies X by a + extra.
        extra = library.add_product(b, gram, c, gram, gram)
        if steps == 1:
            return [library.add_product(a, x, 1, *pair) for x, pair in _operands(stacks, extra)]
        factor = library.add_identity(extra, a)
        for _ in range(steps - 1):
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
        part = small[first : first + x.shape[0]]
        yield x, (part, x) if _is_wide(x) else (x, part)
        first += x.shape[0]
