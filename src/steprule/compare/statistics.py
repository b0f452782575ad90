"""Paired t intervals with Holm's correction, and what follows from them. Larger scores are better here."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import stats

from steprule.compare.plan import MAX_NEEDED

ALPHA = 0.05
POWER = 0.8


@dataclass(frozen=True)
class Difference:
    """`first` minus `second`. Without an interval, `reason` says why there is none."""

    first: str
    second: str
    verdict: str
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    confidence: float | None = None
    p_value: float | None = None
    # For an undecided pair, how many observations would decide it; None if more than MAX_NEEDED.
    needed: int | None = None
    reason: str | None = None


def compare_pairs(scores: Mapping[str, np.ndarray | None], margin: float) -> list[Difference]:
    """Judges every pair. An entrant that diverged has None for its scores, and still counts in the correction.

    Each interval has the level at which Holm's procedure tested its pair, or at which the procedure stopped.
    So it excludes zero exactly when Holm's test rejects.
    """
    judged: dict[tuple[str, str], Difference] = {}
    gaps: dict[tuple[str, str], np.ndarray] = {}
    pairs = list(combinations(scores, 2))
    for pair in pairs:
        first, second = scores[pair[0]], scores[pair[1]]
        if first is None or second is None:
            judged[pair] = Difference(*pair, "undecided", reason="a run diverged")
        elif np.ptp(first) == np.ptp(second) == 0 and first[0] != second[0]:
            judged[pair] = Difference(*pair, "undecided", reason="the seeds changed nothing, so the noise is unknown")
        else:
            gaps[pair] = first - second

    p_values = {pair: _p_value(gap) for pair, gap in gaps.items()}
    hypotheses_left = len(pairs)
    for pair in sorted(gaps, key=p_values.__getitem__):
        alpha = ALPHA / hypotheses_left
        judged[pair] = _judge(pair, gaps[pair], p_values[pair], alpha, margin)
        hypotheses_left -= p_values[pair] < alpha
    return [judged[pair] for pair in pairs]


def _p_value(gaps: np.ndarray) -> float:
    if np.ptp(gaps) == 0:
        return float(gaps[0] == 0)
    return float(2 * stats.t.sf(abs(gaps.mean()) / gaps.std(ddof=1) * np.sqrt(len(gaps)), len(gaps) - 1))


def _judge(pair: tuple[str, str], gaps: np.ndarray, p_value: float, alpha: float, margin: float) -> Difference:
    count, mean, spread = len(gaps), float(gaps.mean()), float(gaps.std(ddof=1))
    reach = float(stats.t.isf(alpha / 2, count - 1) * spread / np.sqrt(count))
    low, high, needed = mean - reach, mean + reach, None
    if -margin <= low and high <= margin:
        verdict = "equivalent"
    elif p_value < alpha:
        verdict = "better" if mean > 0 else "worse"
    else:
        verdict = "undecided"
        # The interval must clear zero or fit inside the margin, whichever is easier.
        needed = observations_needed(max(abs(mean), margin - abs(mean)) / spread, alpha, count + 1)
    return Difference(*pair, verdict, mean, low, high, 1 - alpha, p_value, needed)


def observations_needed(effect: float, alpha: float, least: int) -> int | None:
    """The fewest observations with which a t test finds, four times in five, an effect given in standard deviations."""

    def enough(count: int) -> bool:
        return stats.nct.sf(stats.t.isf(alpha / 2, count - 1), count - 1, effect * np.sqrt(count)) >= POWER

    counts = range(least, MAX_NEEDED + 1)
    place = bisect_left(counts, True, key=enough)
    return counts[place] if place < len(counts) else None


def expected_best(worst_to_best: np.ndarray) -> np.ndarray:
    """The expected best of k trials drawn from these n, for k from 1 to n.

    A diverged trial is NaN and ranks worst. The mean is over the draws that hold at least one other trial.
    """
    count = len(worst_to_best)
    finished = ~np.isnan(worst_to_best)
    below = np.arange(count)
    weights = np.ones(count)
    means = np.empty(count)
    for k in range(1, count + 1):
        means[k - 1] = np.average(worst_to_best[finished], weights=weights[finished])
        # Rank i weighs C(i - 1, k - 1). Scaled to the top rank's weight, it cannot overflow.
        weights = weights * np.maximum(below - k + 1, 0) / max(count - k, 1)
    return means
