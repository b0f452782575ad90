"""Paired t intervals that allow for many rivals, for a look after each round, and for unfinished tuning."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from scipy import special

ALPHA = 0.05
FIRST_LOOK = 3  # rounds before anything is decided, unless the plan has fewer


@dataclass(frozen=True)
class Evidence:
    """An entrant's loss in each round, and how much more tuning may yet lower it."""

    losses: Mapping[int, float]
    gain_left: float


@dataclass(frozen=True)
class Lead:
    """How much lower one entrant's loss is than another's, over the rounds that both ran."""

    rounds: int
    mean: float
    low: float
    high: float
    confidence: float
    error: float
    # False if neither loss ever changed, so that the noise is unknown.
    varies: bool

    def verdict(self, margin: float) -> str:
        if not self.varies and self.mean != 0:
            return "undecided"
        if self.low > 0 and self.mean > margin:
            return "better"
        if self.high < 0 and self.mean < -margin:
            return "worse"
        if -margin <= self.low and self.high <= margin:
            return "equivalent"
        return "undecided"


def look_alpha(number: int, last: int) -> float:
    """The share of the error that is spent after a round: half after the last, and the rest evenly before it."""
    if last <= FIRST_LOOK:
        return ALPHA
    return ALPHA / 2 if number == last else ALPHA / 2 / (last - FIRST_LOOK)


def lead(first: Evidence, second: Evidence, last_round: int, comparisons: int) -> Lead | None:
    """None with fewer than two rounds in common. `comparisons` is how many such intervals must hold together."""
    shared = sorted(first.losses.keys() & second.losses.keys())
    count = len(shared)
    if count < 2:
        return None
    gaps = [second.losses[number] - first.losses[number] for number in shared]
    mean = math.fsum(gaps) / count
    error = math.sqrt(math.fsum((gap - mean) ** 2 for gap in gaps) / (count - 1) / count)
    alpha = look_alpha(shared[-1], last_round) / comparisons
    reach = t_quantile(1 - alpha / 2, count - 1) * error
    # Seed noise and tuning error are independent.
    low, high = mean - math.hypot(reach, second.gain_left), mean + math.hypot(reach, first.gain_left)
    if not any(gaps):
        # The same optimizer under two names: whatever tuning is left, is left for both.
        low = high = 0.0
    varies = any(len(set(own.losses.values())) > 1 for own in (first, second))
    return Lead(count, mean, low, high, 1 - alpha, error, varies)


@functools.cache
def t_quantile(probability: float, freedom: int) -> float:
    return float(special.stdtrit(freedom, probability))
