"""How often `compare` raises a false alarm, and how often it finds a planted difference.

Each simulated study goes through the real search, choice and analysis. Only training is replaced: a run's loss is
noise shared by its seed, plus noise of its own, plus its entrant's planted shift.
"""

import argparse
import math
from functools import partial

import numpy as np
from scipy import stats

from steprule.compare import Entrant, Trial
from steprule.compare.plan import PRESETS, Plan
from steprule.compare.results import analyse
from steprule.compare.search import Schedule

# Preset, entrants, and the first entrant's lead in standard deviations of a paired difference.
CASES = [
    ("quick", 2, 0.0),
    ("quick", 5, 0.0),
    ("quick", 9, 0.0),
    ("standard", 2, 0.0),
    ("thorough", 2, 0.0),
    ("quick", 2, 1.0),
    ("quick", 2, 2.0),
    ("standard", 2, 1.0),
    ("thorough", 2, 1.0),
]


def simulated_loss(number: int, lead: float, lr: float, trial: Trial) -> float:
    shared = np.random.default_rng(trial.seeds.weights).normal()
    own = np.random.default_rng([trial.seeds.dropout, number, int(lr * 1e9)]).normal()
    return 3 * shared + own / math.sqrt(2) - lead


def simulated_entrant(number: int, lead: float) -> Entrant:
    return Entrant(str(number), lambda lr: partial(simulated_loss, number, lead, lr), space={"lr": (1e-4, 1.0)})


def simulate(preset: str, count: int, lead: float, seed: int) -> list[dict]:
    """The comparisons of one study."""
    entrants = {str(number): simulated_entrant(number, lead if number == 0 else 0.0) for number in range(count)}
    fixed = {"steps": 1, "metric": "loss", "goal": "min", "log_scale": False, "margin": 0.0, "widen": 0}
    decay = {"weight_decay": 0.0, "decay_form": "decoupled"}
    plan = Plan(
        "simulation",
        {},
        dict.fromkeys(entrants),
        preset=preset,
        seed=seed,
        **fixed,
        **decay,
        **PRESETS[preset]._asdict(),
    )
    schedule, records = Schedule(plan, entrants), {}
    for runs in (schedule.tuning_runs, lambda: schedule.tuned_runs(records)):
        for run in runs():
            trial = Trial(plan, entrants[run.entrant], run)
            trial.report(1, val_loss=trial.optimizer.optax()(trial))
            records[run.id] = run.record() | trial.outcome() | {"environment": {}}
    return analyse(plan, entrants, list(records.values()))["comparisons"]


def observed_rate(preset: str, count: int, lead: float, studies: int) -> float:
    """The share of studies that declare any winner or, if there is a true one, that one."""

    def declares(pair: dict) -> bool:
        return pair["verdict"] == "better" and (not lead or pair["first"] == "0")

    return np.mean([any(map(declares, simulate(preset, count, lead, seed))) for seed in range(studies)])


def expected_rate(preset: str, lead: float) -> float:
    if not lead:
        return 0.05
    budget = PRESETS[preset]
    freedom = (budget.searches if budget.searches > 1 else budget.seeds) - 1
    return stats.nct.sf(stats.t.isf(0.025, freedom), freedom, lead * math.sqrt(budget.searches * budget.seeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    studies = parser.parse_args().studies
    print("preset    entrants  planted  observed  theory  sampling error (95%)")
    for preset, count, lead in CASES:
        observed, expected = observed_rate(preset, count, lead, studies), expected_rate(preset, lead)
        error = 1.96 * math.sqrt(expected * (1 - expected) / studies)
        print(f"{preset:9} {count:8} {lead:8.1f} {observed:9.1%} {expected:7.1%}  ±{error:.1%}", flush=True)


if __name__ == "__main__":
    main()
