"""Who leads, who is out, and how much choosing the leader can cost."""

import math
import statistics
from collections.abc import Mapping
from itertools import takewhile

from steprule.compare.design.criterion import Criterion
from steprule.compare.design.intervals import FIRST_LOOK, Evidence, Lead, lead, t_quantile
from steprule.compare.design.runs import Record
from steprule.compare.design.tuner import Tuner

# Tuning that is left to do: how far from the centre it is looked for, and with how many standard errors of the curve.
# benchmarks/compare_calibration.py measures what these give.
IN_AN_INTERVAL, IN_THE_BOUND = (0.3, 1.8), (0.6, 2.0)
BOUND_RISK = 0.05
NOISY = 2.0  # times another entrant's spread over seeds


def steady_runs(tuner: Tuner, last_round: int) -> list[Record] | None:
    """The centre runs that count, or None if the entrant cannot be recommended.

    After one divergence, the centre has moved away and the evidence starts afresh. A second shows that this is no cure.
    """
    runs = tuner.centre_runs
    diverged = [run["round"] for run in runs if run["diverged"] is not None]
    settings = tuner.settings
    if settings is None or len(diverged) > 1 or (diverged and last_round - diverged[0] < FIRST_LOOK):
        return None
    if any(run["diverged"] is not None and run["settings"] == settings for run in tuner.records):
        return None
    return [run for run in runs if run["round"] > max(diverged, default=0)]


class Standings:
    """The state of a study after any round."""

    def __init__(self, tuners: Mapping[str, Tuner], criterion: Criterion, last_round: int) -> None:
        self._tuners, self._criterion, self._last_round = tuners, criterion, last_round
        # In order of name, so that the order of entry settles no tie.
        counted = {name: steady_runs(tuners[name], last_round) for name in sorted(tuners)}
        self.runs = {name: runs for name, runs in counted.items() if runs}
        metrics = [run["metrics"] for runs in self.runs.values() for run in runs]
        self.split = "test" if metrics and all(f"test_{criterion.metric}" in own for own in metrics) else "val"
        self.evidence = {
            name: Evidence(
                {run["round"]: criterion.loss(run, self.split) for run in runs},
                tuners[name].surroundings(criterion).gain_left(*IN_AN_INTERVAL),
            )
            for name, runs in self.runs.items()
        }
        self.ranking = self._ranked()
        self.margin = criterion.margin_beside(self.mean(self.ranking[0]) if self.ranking else 0.0)
        self.winner = self._outright_winner()
        # An entrant whose mean is better than the leader's, but which is too noisy to be trusted.
        self.passed_over: str | None = None
        self.leader = self._choose()

    def mean(self, name: str) -> float:
        return statistics.fmean(self.evidence[name].losses.values())

    def lead(self, first: str, second: str, comparisons: int | None = None) -> Lead | None:
        """By default, at the level that lets one entrant be compared with all the others."""
        if first not in self.evidence or second not in self.evidence:
            return None
        if comparisons is None:
            comparisons = 1 if self.winner in (first, second) else max(len(self._tuners) - 1, 1)
        return lead(self.evidence[first], self.evidence[second], self._last_round, comparisons)

    def verdict(self, first: str, second: str) -> str:
        found = self.lead(first, second)
        return "undecided" if found is None else found.verdict(self.margin)

    def clearly_behind(self, name: str) -> bool:
        """Whether some entrant has beaten it, and very likely by more than the margin."""
        ahead = takewhile(lambda other: other != name, self.ranking)
        leads = filter(None, (self.lead(other, name) for other in ahead))
        return any(
            found.verdict(self.margin) == "better" and found.mean - _one_sided(found) > self.margin for found in leads
        )

    def settled(self, live: list[str]) -> bool:
        """Whether the leader is tuned to within the margin, and has beaten or is equivalent to every live rival."""
        if self.leader is None or len(self.runs[self.leader]) < FIRST_LOOK:
            return False
        tuned = self.evidence[self.leader].gain_left <= self.margin / 2
        rivals = (name for name in live if name != self.leader)
        return tuned and all(self.verdict(self.leader, name) in ("better", "equivalent") for name in rivals)

    def bound(self) -> float | None:
        """How much lower a loss any entrant may reach at nearby settings than the leader at its own."""
        if self.leader is None:
            return None
        rivals = [name for name in self.ranking if name != self.leader]
        close = sum(self.verdict(self.leader, name) != "better" for name in rivals)
        bound = self._tuners[self.leader].surroundings(self._criterion).gain_left(*IN_THE_BOUND)
        for name in rivals:
            found = self.lead(name, self.leader)
            if found is None:
                return None
            bound = max(bound, found.mean + _one_sided(found, max(close, 1)) + self.evidence[name].gain_left)
        return bound

    def _ranked(self) -> list[str]:
        """Best first. Entrants that left early met other seeds, so each is measured against one that met the most."""
        if not self.evidence:
            return []
        reference = max((own.losses for own in self.evidence.values()), key=len)

        def gap(name: str) -> float:
            losses = self.evidence[name].losses
            gaps = [losses[number] - reference[number] for number in losses if number in reference]
            return statistics.fmean(gaps) if gaps else math.inf

        return sorted(self.evidence, key=gap)

    def _outright_winner(self) -> str | None:
        """To beat every rival is one claim, false if any part of it is. So it needs no allowance for their number."""
        leads = [self.lead(self.ranking[0], name, 1) for name in self.ranking[1:]]
        if leads and all(found and found.verdict(self.margin) == "better" for found in leads):
            return self.ranking[0]
        return None

    def _choose(self) -> str | None:
        if not self.ranking:
            return None
        unbeaten = (
            name for name in self.ranking if all(self.verdict(name, other) != "worse" for other in self.ranking)
        )
        best = next(unbeaten, self.ranking[0])
        for name in self.ranking:
            if name != best and self.verdict(best, name) == "undecided" and self._is_safer(name, best):
                self.passed_over = best
                return name
        return best

    def _is_safer(self, name: str, than: str) -> bool:
        own, other = (list(self.evidence[each].losses.values()) for each in (name, than))
        if len(own) < max(len(other), 2) or len(other) < 2:
            return False
        return statistics.stdev(other) > NOISY * statistics.stdev(own) and _pessimistic(own) < _pessimistic(other)


def _one_sided(found: Lead, comparisons: int = 1) -> float:
    return t_quantile(1 - BOUND_RISK / comparisons, found.rounds - 1) * found.error


def _pessimistic(losses: list[float]) -> float:
    error = statistics.stdev(losses) / math.sqrt(len(losses))
    return statistics.fmean(losses) + t_quantile(1 - BOUND_RISK, len(losses) - 1) * error
