"""Checks `compare` on real training: twins on the manual's regression task and on digits, and repeated studies."""

import argparse
import itertools
import tempfile
from collections.abc import Iterator
from unittest import mock

import numpy as np

import steprule
from steprule.compare import Entrant, Range, Study

X = np.random.default_rng(0).normal(size=(600, 20))
Y = X @ np.linspace(-1, 1, 20) + np.random.default_rng(1).normal(size=600)
REGRESSION_STEPS = 100


def regression(trial: steprule.compare.Trial) -> None:
    w = np.random.default_rng(trial.seeds.weights).normal(size=20)
    optimizer = trial.optimizer.numpy([w])
    for _, batch in trial.batches(500, size=25):
        optimizer.step([X[batch].T @ (X[batch] @ w - Y[batch]) / 25])
    trial.report(trial.steps, val_loss=np.mean((X[500:] @ w - Y[500:]) ** 2))


def expected_regression_loss(rates: np.ndarray, seeds: int = 2000) -> np.ndarray:
    """Adam's mean loss at each rate, from a recurrence written out for many seeds at once."""
    rng = np.random.default_rng(2)
    w = np.tile(rng.normal(size=(seeds, 1, 20)), (1, len(rates), 1))
    m, v = np.zeros_like(w), np.zeros_like(w)
    epochs = [rng.permuted(np.tile(np.arange(500), (seeds, 1)), axis=1) for _ in range(REGRESSION_STEPS // 20)]
    for t, batch in enumerate(np.split(np.hstack(epochs), REGRESSION_STEPS, axis=1), 1):
        g = (w @ X[batch].mT - Y[batch][:, None]) @ X[batch] / 25
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w -= rates[:, None] * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    return ((w @ X[500:].T - Y[500:]) ** 2).mean(axis=(0, 2))


def studies(count: int, task, optimizers, **options) -> Iterator[Study]:
    # Drawing the report would take most of the time.
    with mock.patch("steprule.compare.reporting.page.render", return_value=""):
        for seed in range(count):
            with tempfile.TemporaryDirectory() as out:
                yield steprule.compare(task, optimizers, out=out, seed=seed, workers=0, quiet=True, **options)


def twins(count: int, task, preset: str, **options) -> list[Study]:
    """Adam against Adam, with the range of rates shifted threefold. Both ranges hold the best rate."""
    momentum = {"beta1": Range(5e-3, 0.5, one_minus=True)} if preset == "standard" else {}
    entrants = [Entrant(f"x{k}", "adam", space={"lr": (k * 1e-4, k * 1.0)} | momentum) for k in (1, 3)]
    found = list(studies(count, task, entrants, preset=preset, **options))
    winners = sum(study.verdict("x1", "x3") in ("better", "worse") for study in found)
    runs = np.mean([len(study.results["runs"]) / 2 for study in found])
    name = getattr(task, "__name__", task)
    print(f"{name}, {preset}: a winner in {winners} of {count} studies; {runs:.1f} runs an entrant", flush=True)
    return found


def on_regression(count: int) -> None:
    found = twins(count, regression, "quick", steps=REGRESSION_STEPS)
    grid = np.geomspace(0.01, 1, 41)
    truth = expected_regression_loss(grid)

    def excess(rates: list[float]) -> np.ndarray:
        return np.interp(np.log(rates), np.log(grid), truth) - truth.min()

    lost = excess([study.settings["lr"] for study in found])
    broken = np.sum(lost > [study.results["answer"]["loses_at_most"] for study in found])
    # Eight trials lie half a decade apart. This baseline is even told which of them is truly the best.
    single = np.mean([excess(10 ** (np.arange(-4, 0, 0.5) + shift)).min() for shift in np.linspace(0, 0.5, 50)])
    print(f"bound broken in {broken}; loss above the optimum {lost.mean():.4f}, and {single:.4f} for eight trials")
    twins(count, regression, "standard", steps=REGRESSION_STEPS)


def on_digits(count: int) -> None:
    twins(count, "digits", "quick")


def repeated(count: int) -> None:
    """Two studies contradict each other if they decide a pair differently, or one rejects the other's choice."""
    found = list(studies(count, "digits", "paper"))
    for study in found:
        worse = [entrant["name"] for entrant in study.results["entrants"] if entrant["standing"] == "worse"]
        bound = study.results["answer"]["loses_at_most"]
        print(f"use {study.best} at {study.settings}, losing at most {bound:.3g}; worse: {worse}")
    contradictions = 0
    for one, other in itertools.permutations(found, 2):
        contradictions += one.best != other.best and other.verdict(other.best, one.best) == "better"
        for pair in one.results["comparisons"]:
            verdicts = {pair["verdict"], other.verdict(pair["first"], pair["second"])}
            contradictions += len(verdicts - {"undecided"}) > 1
    print(f"{contradictions} contradictions")


CHECKS = {"regression": (on_regression, 400), "digits": (on_digits, 60), "repeated": (repeated, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("--studies", type=int)
    arguments = parser.parse_args()
    check, count = CHECKS[arguments.check]
    check(arguments.studies or count)


if __name__ == "__main__":
    main()
