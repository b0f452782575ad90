"""The range of a tuned setting, and the scale on which it is searched."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from steprule.compare.errors import StudyError

Settings = dict[str, float]

# The rate is measured in decades. Any other range is given this length, so that one probe width suits them all.
OTHER_LENGTH = 3.0
# How many decades beyond a built-in range of rates the search may go.
RATE_OVERRUN = 3.0


@dataclass(frozen=True)
class Range:
    """The values that a setting may take, searched on a log scale unless `linear`.

    With `one_minus`, it bounds one minus the setting, which suits momentum. With `whole`, values are integers.
    """

    low: float
    high: float
    one_minus: bool = False
    linear: bool = False
    whole: bool = False

    def __post_init__(self) -> None:
        if self.linear and not -math.inf < self.low < self.high < math.inf:
            raise StudyError(f"A range needs low < high, not {self.low} and {self.high}.")
        if not self.linear and not 0 < self.low < self.high < math.inf:
            raise StudyError(f"A range is log-uniform, so it needs 0 < low < high, not {self.low} and {self.high}.")
        if self.whole and (self.low % 1 or self.high % 1):
            raise StudyError(f"A range of whole numbers needs whole ends, not {self.low} and {self.high}.")

    def at(self, share: float) -> float:
        """The setting at a share from 0 to 1 of the range, in three digits, so that what is shown is what ran."""
        low, high = self.low, self.high
        value = low + (high - low) * share if self.linear else low * (high / low) ** share
        value = min(max(round(value) if self.whole else float(f"{value:.3g}"), low), high)
        if self.one_minus:
            value = round(1 - value, 15)
        return int(value) if self.whole else float(value)

    def share(self, setting: float) -> float:
        """The inverse of `at`. It is below 0 or above 1 for a setting outside the range."""
        value = 1 - setting if self.one_minus else setting
        if self.linear:
            return (value - self.low) / (self.high - self.low)
        return math.log(value / self.low) / math.log(self.high / self.low) if value > 0 else -math.inf

    def holds(self, setting: float) -> bool:
        return -1e-9 <= self.share(setting) <= 1 + 1e-9

    def widened(self, decades: float) -> "Range":
        return Range(self.low / 10**decades, self.high * 10**decades)


Span = Range | Sequence[float]


def as_range(name: str, span: Span) -> Range:
    return span if isinstance(span, Range) else Range(*_ends(name, span))


def task_range(name: str, span: Span) -> Range:
    """For a task's own setting, two integers mean whole numbers, and a range that reaches zero is linear."""
    if isinstance(span, Range):
        return span
    low, high = _ends(name, span)
    return Range(low, high, linear=low <= 0, whole=all(isinstance(end, int | np.integer) for end in span))


def _ends(name: str, span: Sequence[float]) -> tuple[float, float]:
    if np.shape(span) != (2,) or not all(isinstance(end, int | float | np.number) for end in span):
        raise StudyError(f"The range of {name} must be a Range or a pair (low, high), not {span!r}.")
    return float(span[0]), float(span[1])


class Space:
    """An entrant's tuned settings, learning rate first. A point has one coordinate for each, from 0 to its length.

    `defaults` are the optimizer's own values, where it has any. With `open_rate`, the range of rates says only where
    to look first.
    """

    def __init__(self, ranges: Mapping[str, Range], defaults: Mapping[str, float], open_rate: bool = False) -> None:
        self.rate_name = next(iter(ranges))
        self.first_rates = ranges[self.rate_name]
        self.ranges = dict(ranges)
        overrun = RATE_OVERRUN if open_rate else 0.0
        if open_rate:
            self.ranges[self.rate_name] = self.first_rates.widened(overrun)
        decades = math.log10(self.first_rates.high / self.first_rates.low)
        self.lengths = np.array([decades + 2 * overrun] + [OTHER_LENGTH] * (len(ranges) - 1))
        # The coordinates between which the first rates are spread.
        self.rate_window = (overrun, overrun + decades)
        middle = {name: span.at(0.5) for name, span in ranges.items()}
        self.start = np.clip(self.point(middle | dict(defaults)), 0, self.lengths)
        rate = defaults.get(self.rate_name)
        self.default_rate = rate if rate is not None and self.ranges[self.rate_name].holds(rate) else None

    def point(self, settings: Mapping[str, float]) -> np.ndarray:
        return np.array([span.share(settings[name]) for name, span in self.ranges.items()]) * self.lengths

    def settings(self, point: np.ndarray) -> Settings:
        shares = (point / self.lengths).tolist()
        return {name: span.at(share) for (name, span), share in zip(self.ranges.items(), shares, strict=True)}

    def holds(self, settings: Mapping[str, float]) -> bool:
        return all(name in self.ranges and self.ranges[name].holds(value) for name, value in settings.items())

    def grain(self, point: np.ndarray, axis: int) -> float:
        """The distance to the next whole number, for a setting that takes no others."""
        span = list(self.ranges.values())[axis]
        if not span.whole:
            return 0.0
        value = span.at(point[axis] / self.lengths[axis])
        return (span.share(value + 1) - span.share(value)) * self.lengths[axis]

    def at_bounds(self, point: np.ndarray) -> list[str]:
        """The settings that lie at an end of their range."""
        near = np.minimum(point, self.lengths - point) < np.minimum(0.05, self.lengths / 20)
        return [name for name, is_near in zip(self.ranges, near, strict=True) if is_near]
