"""What a task is given for one run."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from steprule.compare.design.entrants import TASK, Entrant
from steprule.compare.design.plan import Plan, require_whole
from steprule.compare.design.runs import CENTRE, Run, Seeds
from steprule.compare.errors import StudyError
from steprule.compare.running.factory import OptimizerFactory
from steprule.compare.usercode.fingerprint import digest

MAX_CURVE_POINTS = 100
# Beyond this, squares overflow in the statistics.
DIVERGENCE_BOUND = 1e100


class Diverged(BaseException):
    """Ends a run early. It is no `Exception`, so that a task's own error handling lets it through."""


class _WatchedSeeds(Seeds):
    """Notes whether the batch seed was ever read, by name, by index or by unpacking."""

    batches_read = False

    def __getattribute__(self, name: str) -> Any:
        if name == "batches":
            self.batches_read = True
        return super().__getattribute__(name)

    def __getitem__(self, index: Any) -> Any:
        if "batches" in self._fields[index]:
            self.batches_read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[int]:
        self.batches_read = True
        return super().__iter__()


class Trial:
    """One run of a task: train for `steps` steps with `optimizer` and `seeds`, and `report` metrics.

    `settings` has this run's value of each name in the study's `tune`. `final` is False for a run that serves only
    to tune, whose test metrics are ignored and need not be computed.
    """

    def __init__(self, plan: Plan, entrant: Entrant, run: Run) -> None:
        self.steps = plan.steps
        self.seeds = _WatchedSeeds(*run.seeds)
        self.settings = {name: run.settings[TASK + name] for name in plan.tune}
        self.final = run.phase == CENTRE
        self.optimizer = OptimizerFactory(
            plan, entrant, run.settings, lambda weights: self.fingerprint(weights=weights)
        )
        self._plan = plan
        self._curves: dict[str, list[tuple[int, float, float]]] = {}
        self._hashes: dict[str, str] = {}
        self._divergence: str | None = None
        self._started = time.perf_counter()

    def batches(self, count: int, size: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the step, from 1 to `steps`, and `size` indices below `count`, shuffled anew for each epoch."""
        require_whole("The batch size", size, 1)
        require_whole("The number of examples", count, size)
        rng = np.random.default_rng(self.seeds.batches)
        for step in range(self.steps):
            start = step % (count // size) * size
            if start == 0:
                order = rng.permutation(count)
            if step == 0:
                self.fingerprint(batches=order)
            yield step + 1, order[start : start + size]

    def due(self, step: int, reports: int = 10) -> bool:
        """Whether to evaluate after this step: true `reports` times, evenly spaced, and always at the last step."""
        return step * reports // self.steps > (step - 1) * reports // self.steps

    def report(self, step: int, **metrics: Any) -> None:
        """Records metrics such as `val_loss` and `test_loss`. The last value of each is the run's result.

        A value that is not finite ends the run as diverged.
        """
        seconds = round(time.perf_counter() - self._started, 5)
        for name, reported in metrics.items():
            if name.startswith("test_") and not self.final:
                continue
            value = float(reported.item() if hasattr(reported, "item") else reported)
            if not abs(value) < DIVERGENCE_BOUND:
                self.diverge(f"{name} was {value:.3g} at step {step}")
            self._curves.setdefault(name, []).append((int(step), seconds, value))

    def diverge(self, reason: str = "the task said so") -> None:
        """Ends the run as diverged."""
        self._divergence = str(reason) or "no reason given"
        raise Diverged

    def fingerprint(self, *, weights: Any = None, batches: Any = None) -> None:
        """Hashes the initial weights or the batch order, so that the report can show that runs were paired.

        The torch and NumPy factories do this for the weights, and `batches()` does it for the order.
        """
        for name, arrays in (("weights", weights), ("batches", batches)):
            if arrays is not None:
                self._hashes[name] = digest(self._hashes.get(name), arrays)

    def outcome(self) -> dict[str, Any]:
        if self._divergence is None:
            self._check_complete()
        return {
            "diverged": self._divergence,
            "metrics": {name: curve[-1][2] for name, curve in self._curves.items()},
            "curves": {name: _thinned(curve) for name, curve in self._curves.items() if self.final},
            "hashes": self._hashes,
            "used_batch_seed": self.seeds.batches_read,
            "built": self.optimizer.built,
            "state_bytes": self.optimizer.state_bytes(),
            "seconds": time.perf_counter() - self._started,
        }

    def _check_complete(self) -> None:
        metric = self._plan.criterion.metric
        if self.optimizer.built is None:
            raise StudyError("The task never built its optimizer with trial.optimizer.")
        if f"val_{metric}" not in self._curves:
            reported = ", ".join(self._curves) or "nothing"
            raise StudyError(f"The task must call trial.report(step, val_{metric}=...), but it reported {reported}.")
        for name in self._curves.keys() & {f"val_{metric}", f"test_{metric}"}:
            if self._plan.criterion.log_scale and self._curves[name][-1][2] <= 0:
                raise StudyError(f"{name} was {self._curves[name][-1][2]}, but a log scale needs positive values.")


def _thinned(curve: list[tuple[int, float, float]]) -> list[list[float]]:
    kept = np.linspace(0, len(curve) - 1, min(len(curve), MAX_CURVE_POINTS)).round().astype(int)
    return [list(curve[index]) for index in kept]
