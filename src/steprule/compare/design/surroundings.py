"""What an entrant's runs say about the settings around one point: where to move, where to probe, and what is left."""

import functools

import numpy as np

from steprule.compare.design.curve import Curve, heights_in_groups

# Distances are in the units of a `Space`: decades, for the rate.
REACH = 0.6  # the longest move
CLEARANCE = 0.15  # how much nearer the centre stays to a run that worked than to any that failed
NARROWEST, WIDEST = 0.1, 0.5  # of a probe
# A probe is placed where the loss should rise by this many times the noise.
PROBE_RISE = 1.5
CAUTION = 0.1  # standard errors by which a move must promise a gain


class Surroundings:
    """`losses` are infinite for runs that diverged. The first seed's runs, which lie far apart, give the scale."""

    def __init__(
        self, centre: np.ndarray, lengths: np.ndarray, points: np.ndarray, losses: np.ndarray, groups: np.ndarray
    ) -> None:
        self._centre, self._lengths = centre, lengths
        offsets, finished = points - centre, np.isfinite(losses)
        heights = np.full(len(losses), np.inf)
        heights[finished] = heights_in_groups(losses[finished], groups[finished])
        scale = _typical(heights[finished & (groups == groups[0])]) or _typical(heights[finished])
        self._is_level = scale == 0
        self._curve = Curve(offsets[finished], losses[finished], groups[finished], scale or 1.0)
        # A run that blew up without overflowing marks a cliff as well as one that diverged.
        failed = heights > max(2 * scale, 8 * self._curve.noise)
        self._worked, self._failed = offsets[~failed], offsets[failed]

    def better_centre(self) -> np.ndarray:
        """The lowest point of the curve that lies among runs that worked, and clear of those that failed."""
        lowest, highest = self._worked.min(axis=0), self._worked.max(axis=0)
        # An end of a range that is too near to be probed counts as reached.
        lowest[self._centre + lowest < WIDEST / 4] = -np.inf
        highest[self._centre + highest > self._lengths - WIDEST / 4] = np.inf
        # Next to a cliff, the way down is open even if no run has been there.
        lowest[0] = min(lowest[0], self._failed[:, 0].min(initial=np.inf) - CLEARANCE)
        moves = self._in_range(np.clip(REACH * _moves(len(self._centre)), lowest, highest))
        safety = self._safety(moves)
        moves = moves[safety >= min(CLEARANCE, safety.max())]
        rise, error = self._curve.rise(moves)
        # Where the curve is flat or unknown, the centre stays.
        return self._centre + moves[np.argmin(rise + CAUTION * error)]

    def probes(self, axis: int, least: float) -> list[np.ndarray]:
        """A point to either side. Towards a failure, it halves the gap in which the cliff must lie."""
        direction = np.eye(len(self._centre))[axis]
        bend = self._curve.rise(np.array([direction, -direction]))[0].mean()
        width = np.sqrt(PROBE_RISE * self._curve.noise / bend) if bend > 0 else WIDEST
        width = min(max(min(width, WIDEST), least, NARROWEST), self._lengths[axis] / 2)
        down, up = (self._furthest_safe(side * width * direction) for side in (-1, 1))
        shorter, longer = sorted([down, up], key=lambda step: abs(step[axis]))
        # With no room on one side, both go to the other.
        steps = [down, up] if abs(shorter[axis]) >= width / 4 else [longer / 2, longer]
        return [self._centre + step for step in steps]

    def gain_left(self, reach: float, z: float) -> float:
        """How much lower the loss may be at settings within `reach`, at `z` standard errors."""
        moves = self._in_range(reach * _moves(len(self._centre)))
        # Settings right at a failure, or beyond it, are no gain.
        rise, error = self._curve.rise(moves[self._to_failure(moves) >= np.linalg.norm(moves, axis=1) / 10])
        return 0.0 if self._is_level else float((z * error - rise).max())

    def _furthest_safe(self, step: np.ndarray) -> np.ndarray:
        steps = self._in_range(np.linspace(1, 0, 21)[:, None] * step)
        return steps[np.argmax(self._safety(steps) >= 0)]

    def _in_range(self, moves: np.ndarray) -> np.ndarray:
        return np.clip(moves, -self._centre, self._lengths - self._centre)

    def _safety(self, moves: np.ndarray) -> np.ndarray:
        """How much nearer each lies to a run that worked than to one that failed."""
        return self._to_failure(moves) - _shortest(moves[:, None] - self._worked)

    def _to_failure(self, moves: np.ndarray) -> np.ndarray:
        """A run that failed at the centre's rate or above stands for all higher rates too."""
        gaps = moves[:, None] - self._failed
        too_high = self._failed[:, 0] > -NARROWEST / 4
        gaps[:, too_high, 0] = np.minimum(gaps[:, too_high, 0], 0)
        return _shortest(gaps)


def _shortest(gaps: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ijk,ijk->ij", gaps, gaps).min(axis=1, initial=np.inf))


def _typical(heights: np.ndarray) -> float:
    """The middle height above zero, unless most runs blew up. Zero if all are level."""
    rising = np.sort(heights[heights > 0])
    return float(min(rising[(len(rising) - 1) // 2], 100 * rising[:2].max())) if len(rising) else 0.0


@functools.cache
def _moves(settings: int) -> np.ndarray:
    """Candidate moves of length up to 1, denser near zero: none, along each axis, and in scattered directions."""
    line = np.linspace(-1, 1, 60) ** 2 * np.sign(np.linspace(-1, 1, 60))
    along = [np.outer(line, direction) for direction in np.eye(settings)]
    rng = np.random.default_rng(0)
    scattered = rng.normal(size=(300 * (settings - 1), settings))
    scattered *= rng.random((len(scattered), 1)) ** 1.5 / np.linalg.norm(scattered, axis=1, keepdims=True)
    return np.vstack([np.zeros(settings), *along, scattered])
