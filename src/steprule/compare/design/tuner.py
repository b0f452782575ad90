"""Tunes one entrant. Its runs depend on nothing but its own earlier ones, so rivals can come and go."""

from collections.abc import Iterator, Sequence

import numpy as np

from steprule.compare.design.criterion import Criterion
from steprule.compare.design.ranges import Settings, Space
from steprule.compare.design.runs import CENTRE, DEFAULTS, LOCATE, PROBE, Record, Run, grid_offset, round_seeds
from steprule.compare.design.surroundings import Surroundings

# Where in its range each setting other than the rate is first tried.
_FIRST_SHARES = np.array([1, 3, 5]) / 6
# Early rounds know little of the noise, so probes start at least this wide, and may narrow by this factor each turn.
_FIRST_WIDTH, _NARROWING = 0.2, 0.7


class Tuner:
    """Give `learn` the records of each batch of runs before asking for the next.

    `earlier` runs, made under another protocol, help to shape the curve.
    """

    def __init__(
        self, name: str, space: Space, criterion: Criterion, seed: int, earlier: Sequence[Record] = ()
    ) -> None:
        self.name, self.space = name, space
        self.records: list[Record] = []
        self.centre = space.start
        self._criterion, self._seed = criterion, seed
        self._start = space.settings(space.start)
        self._earlier = [record for record in earlier if space.holds(record["settings"])]
        self._around: Surroundings | None = None

    @property
    def settings(self) -> Settings | None:
        """The best known. None if every first trial diverged."""
        return None if self._around is None else self.space.settings(self.centre)

    @property
    def centre_runs(self) -> list[Record]:
        return [record for record in self.records if record["phase"] == CENTRE]

    def learn(self, records: Sequence[Record]) -> None:
        self.records += records
        if records and records[0]["phase"] == CENTRE:
            self._move_from(self.centre)

    def locate(self, trials: int) -> Iterator[list[Run]]:
        """Batches of runs on one seed, which find a first centre."""
        low, high = self.space.rate_window
        spacing, offset = (high - low) / trials, grid_offset(self._seed)
        rates = [low + (cell + offset) * spacing for cell in range(trials)]
        yield self._first_runs([_with(self.centre, 0, rate) for rate in rates], self.space.default_rate)
        while (rate := self._rate_further_out(spacing)) is not None:
            yield self._first_runs([_with(self.centre, 0, rate)])
        if all(record["diverged"] is not None for record in self.records):
            return
        for axis in range(1, len(self.centre)):
            values = _FIRST_SHARES * self.space.lengths[axis]
            # The runs so far stand for the value that is nearest to the start.
            values = np.delete(values, np.argmin(np.abs(values - self.space.start[axis])))
            yield self._first_runs([_with(self._best(), axis, value) for value in values])
        self._move_from(self._best())
        # A poor first centre would add its excess to the noise of every interval.
        yield self._first_runs(self.surroundings(self._criterion).probes(0, spacing / 3))
        self._move_from(self._best())

    def next_round(self) -> list[Run]:
        """A run at the centre and one to either side, on a fresh seed. Settings take turns to be probed."""
        number = len(self.centre_runs) + 1
        axis, turn = number % len(self.centre), (number - 1) // len(self.centre)
        least = max(_FIRST_WIDTH * _NARROWING**turn, self.space.grain(self.centre, axis))
        points = [self.centre, *self.surroundings(self._criterion).probes(axis, least)]
        seeds = round_seeds(self._seed, number)
        return [
            Run(self.name, PROBE if index else CENTRE, number, index, seeds, self.space.settings(point))
            for index, point in enumerate(points)
        ]

    def surroundings(self, criterion: Criterion) -> Surroundings:
        """Around the centre, by the metric that it was tuned for or by another."""
        if self._around is not None and criterion.measure == self._criterion.measure:
            return self._around
        return self._survey(criterion)

    def _survey(self, criterion: Criterion) -> Surroundings:
        # A task may report some metrics in its final runs alone.
        records = [run for run in self.records + self._earlier if run["phase"] == CENTRE or criterion.can_score(run)]
        points = np.array([self.space.point(self._start | record["settings"]) for record in records])
        losses = np.array([criterion.loss(record) for record in records])
        groups = np.array([record["seeds"]["weights"] for record in records])
        return Surroundings(self.centre, self.space.lengths, points, losses, groups)

    def _move_from(self, point: np.ndarray) -> None:
        self.centre = point
        self.centre = self._survey(self._criterion).better_centre()
        self._around = self._survey(self._criterion)

    def _first_runs(self, points: Sequence[np.ndarray], default_rate: float | None = None) -> list[Run]:
        wanted = [(LOCATE, self.space.settings(point)) for point in points]
        if default_rate is not None:
            wanted.append((DEFAULTS, self._start | {self.space.rate_name: default_rate}))
        seeds = round_seeds(self._seed, 0)
        return [
            Run(self.name, phase, 0, index, seeds, settings)
            for index, (phase, settings) in enumerate(wanted, len(self.records))
        ]

    def _best(self) -> np.ndarray:
        """Of the first runs. Of several that tie, it is the middle one."""
        lowest = min(map(self._criterion.loss, self.records))
        tied = [self.space.point(run["settings"]) for run in self.records if self._criterion.loss(run) == lowest]
        return sorted(tied, key=tuple)[len(tied) // 2]

    def _rate_further_out(self, spacing: float) -> float | None:
        """The next rate to try while the best lies at an edge, or all have diverged."""
        best, rates = self._best()[0], [self.space.point(record["settings"])[0] for record in self.records]
        if best == min(rates) or all(record["diverged"] is not None for record in self.records):
            rate = min(rates) - spacing
        elif best == max(rates):
            rate = max(rates) + spacing
        else:
            return None
        # In a very narrow range, the next rate can round to one that has run.
        is_new = all(self.space.settings(_with(self.centre, 0, rate)) != run["settings"] for run in self.records)
        return rate if is_new and 0 <= rate <= self.space.lengths[0] else None


def _with(point: np.ndarray, axis: int, value: float) -> np.ndarray:
    moved = point.copy()
    moved[axis] = value
    return moved
