"""Which runs a plan calls for: the tuning trials, and then the chosen settings on fresh seeds."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steprule.compare.entrants import Entrant
from steprule.compare.plan import Plan

TUNING, TUNED, DEFAULTS = "tuning", "tuned", "defaults"
_SOBOL_STREAM, _TUNING_STREAM, _FRESH_STREAM = range(3)

# A finished run, as saved: the fields of its `Run`, and its outcome.
Record = dict[str, Any]


class Seeds(NamedTuple):
    """Separate random streams. Every entrant gets the same three, which pairs their runs."""

    weights: int
    batches: int
    dropout: int


@dataclass(frozen=True)
class Run:
    id: str
    entrant: str
    phase: str
    search: int
    index: int
    seeds: Seeds
    settings: dict[str, float]
    # Where each tuned setting lies in its range, from 0 to 1.
    positions: dict[str, float]

    def record(self) -> Record:
        return vars(self) | {"seeds": self.seeds._asdict()}


class Schedule:
    def __init__(self, plan: Plan, entrants: Mapping[str, Entrant]) -> None:
        self._plan = plan
        self._entrants = entrants
        # Names can hold any character, so files are named by number, in an order that the caller cannot change.
        self._numbers = {name: number for number, name in enumerate(sorted(entrants))}

    def tuning_runs(self) -> list[Run]:
        from scipy.stats import qmc

        plan = self._plan
        spaces = {name: entrant.search_space(plan.tuned, plan.widen) for name, entrant in self._entrants.items()}
        runs = []
        for search in range(plan.searches):
            # One sequence serves all entrants, so that none is luckier in its sample than another.
            rng = np.random.default_rng([plan.seed, _SOBOL_STREAM, search])
            sobol = qmc.Sobol(max(map(len, spaces.values())), rng=rng)
            points = sobol.random_base2((plan.trials_each - 1).bit_length())[: plan.trials_each]
            for index, point in enumerate(points.tolist()):
                for name, space in spaces.items():
                    positions = dict(zip(space, point, strict=False))
                    settings = {key: space[key].at(position) for key, position in positions.items()}
                    runs.append(self._run(name, TUNING, search, index, settings, positions))
        return runs

    def default_runs(self) -> list[Run]:
        rates = {name: entrant.default_rate() for name, entrant in self._entrants.items()}
        return [
            self._run(name, DEFAULTS, search, index, {self._entrants[name].rate_name: rate}, {})
            for search in range(self._plan.searches)
            for index in range(self._plan.seeds)
            for name, rate in rates.items()
            if rate is not None
        ]

    def tuned_runs(self, records: Mapping[str, Record]) -> list[Run]:
        return [
            self._run(name, TUNED, search, index, winner["settings"], winner["positions"])
            for (name, search), winner in winners(self._plan, list(records.values())).items()
            for index in range(self._plan.seeds)
        ]

    def _run(
        self, name: str, phase: str, search: int, index: int, settings: dict[str, float], positions: dict[str, float]
    ) -> Run:
        # The trials of a search share one seed, so that only their settings tell them apart.
        stream = [_TUNING_STREAM, search] if phase == TUNING else [_FRESH_STREAM, search, index]
        words = np.random.SeedSequence([self._plan.seed, *stream]).generate_state(3)
        seeds = Seeds(*(words >> 1).tolist())  # 31 bits suit every framework
        return Run(
            f"{self._numbers[name]}-{phase}-{search}-{index}", name, phase, search, index, seeds, settings, positions
        )


def validation_score(plan: Plan, record: Record) -> float | None:
    """None if the run diverged."""
    return None if record["diverged"] else record["metrics"][f"val_{plan.metric}"]


def winners(plan: Plan, records: list[Record]) -> dict[tuple[str, int], Record]:
    """The best trial on validation data, by entrant and search. A search in which all diverged has none."""
    finished = [record for record in records if record["phase"] == TUNING and not record["diverged"]]
    finished.sort(key=lambda record: (-plan.sign * record["metrics"][f"val_{plan.metric}"], record["index"]))
    best: dict[tuple[str, int], Record] = {}
    for record in finished:
        best.setdefault((record["entrant"], record["search"]), record)
    return best
