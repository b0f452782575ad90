"""How often `compare` names a false winner, finds a real one, and keeps its word, on losses whose optimum is known.

Each simulated study goes through the real protocol. Only training is replaced, by a formula plus noise.
"""

import argparse
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steprule.compare.design.criterion import Criterion
from steprule.compare.design.plan import PRESETS
from steprule.compare.design.race import race
from steprule.compare.design.ranges import Range, Space
from steprule.compare.design.runs import Record, Run
from steprule.compare.design.standings import Standings
from steprule.compare.design.tuner import Tuner

BEST_LOSS, MARGIN = 1.0, 0.01  # the default margin is 1% of the best loss
FIRST_SEED = 10_000  # the protocol's constants were chosen on lower seeds
NOISES = {"high": 0.02, "low": 0.0005}
MOMENTUM = Range(5e-3, 0.5, one_minus=True)
# How far each of nine entrants is behind the first, in units of the planted lead.
ONE_AHEAD, MOSTLY_WORSE = [0] + [1] * 8, [0, 0, 1, 2, 2, 3, 3, 4, 5]


@dataclass(frozen=True)
class Landscape:
    """A parabola in the log of the rate, four times as steep above the optimum as below it.

    A cliff lies 0.3 decades above the optimum, give or take 0.05 from seed to seed. A second setting has an optimum
    too, and moves the best rate. A run has noise of its own, and three times as much that its seed shares.
    """

    cliff: bool
    noise: str
    settings: int

    @property
    def lead(self) -> float:
        """Twice the margin, and three standard deviations of one round's paired difference."""
        return max(2 * MARGIN, 3 * math.sqrt(2) * NOISES[self.noise])

    def excess(self, settings: dict[str, float], optimum: np.ndarray, cliff_shift: float = 0.0) -> float:
        momentum = math.log10(1 - settings["beta1"]) - optimum[1] if self.settings == 2 else 0.0
        rate = math.log10(settings["lr"]) - optimum[0] - momentum / 2
        if self.cliff and rate > 0.3 + cliff_shift:
            return math.inf
        return (0.6 if rate > 0 else 0.15) * rate**2 + 0.05 * momentum**2

    def space(self, shift: float) -> Space:
        ranges = {"lr": Range(1e-5 * shift, 0.1 * shift)} | ({"beta1": MOMENTUM} if self.settings == 2 else {})
        return Space(ranges, {"lr": 1e-3 * shift, "beta1": 0.9})


LANDSCAPES = [
    Landscape(cliff, noise, count) for count, noise, cliff in itertools.product((1, 2), NOISES, (False, True))
]


class Outcome(NamedTuple):
    any_winner: bool  # the leader was called better than some other entrant
    found: bool  # the first entrant was called better than all the others
    broke_bound: bool
    excess: float  # of the recommended settings over their own optimum
    runs: float  # for each entrant


def simulate(
    landscape: Landscape, behind: Sequence[float], seed: int, preset: str = "quick", margin: float | None = None
) -> Outcome:
    """Every second entrant has its range of rates shifted threefold."""
    rng = np.random.default_rng(seed)
    optimum, noise = rng.uniform([-3.5, -1.8], [-2, -0.7]), NOISES[landscape.noise]
    names = [str(number) for number in rng.permutation(len(behind))]
    floors = {name: BEST_LOSS + landscape.lead * units for name, units in zip(names, behind, strict=True)}

    def carry_out(runs: list[Run]) -> list[Record]:
        shared, cliff_shift = np.random.default_rng(runs[0].seeds.weights).normal(0, [3 * noise, 0.05])
        records = []
        for run in runs:
            loss = floors[run.entrant] + landscape.excess(run.settings, optimum, cliff_shift)
            loss += shared + rng.normal(0, noise)
            records.append(run.record() | {"diverged": "" if loss == math.inf else None, "metrics": {"val_loss": loss}})
        return records

    criterion, budget = Criterion("loss", "min", False, margin), PRESETS[preset]
    tuners = {name: Tuner(name, landscape.space(3 ** (int(name) % 2)), criterion, seed) for name in names}
    race(tuners, criterion, budget.trials, budget.rounds, carry_out)
    standings = Standings(tuners, criterion, budget.rounds)
    leader = standings.leader
    beaten = [standings.verdict(leader, name) == "better" for name in names if name != leader]
    excess = landscape.excess(tuners[leader].settings, optimum)
    return Outcome(
        any_winner=any(beaten),
        found=leader == names[0] and all(beaten),
        broke_bound=floors[leader] + excess - BEST_LOSS > (standings.bound() or 0.0),
        excess=excess,
        runs=np.mean([len(tuner.records) for tuner in tuners.values()]),
    )


def average(landscape: Landscape, behind: Sequence[float], studies: int, **options) -> Outcome:
    return Outcome(
        *np.mean(
            [simulate(landscape, behind, seed, **options) for seed in range(FIRST_SEED, FIRST_SEED + studies)], axis=0
        )
    )


def single_search_excess(landscape: Landscape, studies: int) -> float:
    """For scale: the excess of the best of eight Sobol trials on one seed, which is what steprule 0.1.0 chose."""
    from scipy.stats import qmc

    rng, space, found = np.random.default_rng(0), landscape.space(1), []
    for _ in range(studies):
        optimum = rng.uniform([-3.5, -1.8], [-2, -0.7])
        points = qmc.Sobol(landscape.settings, rng=rng).random(8) * space.lengths
        excesses = np.array([landscape.excess(space.settings(point), optimum) for point in points])
        found.append(excesses[np.argmin(excesses + rng.normal(0, NOISES[landscape.noise], 8))])
    return float(np.mean(found))


def row(landscape: Landscape, studies: int) -> dict[str, str]:
    twins, two = average(landscape, [0, 0], studies), average(landscape, [0, 1], studies)
    standard, no_margin = (
        average(landscape, [0, 0], studies, **one) for one in ({"preset": "standard"}, {"margin": 0})
    )
    nine = average(landscape, ONE_AHEAD, studies // 2)
    worse, all_twins = (average(landscape, behind, studies // 5) for behind in (MOSTLY_WORSE, [0] * 9))
    return {
        "Settings": str(landscape.settings),
        "Noise": landscape.noise,
        "Cliff": "yes" if landscape.cliff else "no",
        "False winner": f"{twins.any_winner:.1%}",
        "in `standard`": f"{standard.any_winner:.1%}",
        "with margin 0": f"{no_margin.any_winner:.1%}",
        "among 9": f"{all_twins.any_winner:.1%}",
        "Lead found, of 2; of 9": f"{two.found:.0%}; {nine.found:.0%}",
        "Bound broken": f"{max(case.broke_bound for case in (twins, two, nine, worse, all_twins)):.1%}",
        "Excess loss": f"{max(twins.excess, two.excess) / single_search_excess(landscape, studies):.2f}",
        "Runs: twins; a lead; 9": f"{twins.runs:.1f}; {two.runs:.1f}; {worse.runs:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000, help="for each figure; fewer with nine entrants")
    studies = parser.parse_args().studies
    for number, landscape in enumerate(LANDSCAPES):
        cells = row(landscape, studies)
        if number == 0:
            print(f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|")
        print(f"| {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
