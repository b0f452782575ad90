"""The Python entry point: fixes the plan, and gives the study that the folder holds or comes to hold."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steprule.compare import wording
from steprule.compare.entrants import Entrant, Entry, load_entrants, parse_entries
from steprule.compare.errors import StudyError
from steprule.compare.fingerprint import file_fingerprints
from steprule.compare.folder import StudyFolder
from steprule.compare.plan import DECAY_FORMS, PRESETS, Plan, choose, goal_of, require_whole
from steprule.compare.tasks import find_task
from steprule.compare.trial import Trial
from steprule.extras import needs_extra


@dataclass(frozen=True)
class Study:
    """A finished study. `results` is the content of results.json, and `str(study)` gives the verdicts in words."""

    report: Path
    results: dict[str, Any] = field(repr=False)

    def verdict(self, first: str, second: str) -> str:
        """How `first` did against `second`: "better", "worse", "equivalent" or "undecided"."""
        wanted = [first.strip().casefold(), second.strip().casefold()]
        for pair in self.results["comparisons"]:
            names = [pair["first"].casefold(), pair["second"].casefold()]
            if names == wanted:
                return pair["verdict"]
            if names == wanted[::-1]:
                return {"better": "worse", "worse": "better"}.get(pair["verdict"], pair["verdict"])
        raise StudyError(f"This study did not compare {first} with {second}.")

    def __str__(self) -> str:
        return f"{wording.summary(self.results)}\n\nReport: {self.report}"


def compare(
    task: str | Callable[[Trial], Any],
    optimizers: str | Iterable[str | Entrant] = "adam,nadam",
    *,
    out: str | os.PathLike[str] = "study",
    preset: str = "quick",
    steps: int | None = None,
    metric: str | None = None,
    goal: str | None = None,
    log_scale: bool | None = None,
    margin: float | None = None,
    trials: int | None = None,
    searches: int | None = None,
    seeds: int | None = None,
    widen: int = 0,
    seed: int = 0,
    weight_decay: float = 0.0,
    decay_form: str = "decoupled",
    size: str | None = None,
    data: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    threads: int = 1,
    scheduler: str | None = None,
    quiet: bool = False,
) -> Study:
    """Tunes each optimizer on the same budget, reruns the winners on fresh seeds, and judges every pair.

    `task` is a function of a `Trial`, `"file.py:function"`, or a built-in task's name. Calling again with the same
    plan goes on from the runs saved in `out`. docs/comparing.md describes each option.
    """
    source = find_task(task, size, data)
    entries = parse_entries(optimizers)
    preset = choose("preset", preset, PRESETS)
    budget = PRESETS[preset]
    metric = _given(metric, source.metric).strip().removeprefix("val_").removeprefix("test_")
    plan = Plan(
        task=source.name,
        code=source.code,
        entrants={name: _identity(entry) for name, entry in entries.items()},
        steps=_given(steps, source.steps),
        metric=metric,
        goal=goal_of(metric, goal),
        log_scale=_given(log_scale, metric.lower() == "perplexity"),
        margin=float(_given(margin, source.margin if metric == source.metric else 0)),
        preset=preset,
        trials=_given(trials, budget.trials),
        tuned=budget.tuned,
        searches=_given(searches, budget.searches),
        seeds=_given(seeds, budget.seeds),
        widen=widen,
        seed=seed,
        weight_decay=float(weight_decay),
        decay_form=choose("decay form", decay_form, DECAY_FORMS),
    )
    require_whole("threads", threads, 1)
    require_whole("workers", _given(workers, 0), 0)
    if workers is not None and scheduler is not None:
        raise StudyError("Give workers or a scheduler, not both: a cluster has its own workers.")

    folder = StudyFolder(out)
    folder.check(plan)
    results = folder.finished_results()
    if results is None:
        # These load slowly, and a finished study needs none of them.
        with needs_extra("compare"):
            from steprule.compare.runner import finish
            from steprule.compare.worker import Job

        job = Job(plan, source.load(), load_entrants(entries), threads)
        results = finish(job, folder, workers, scheduler, quiet)
    study = Study(folder.report, results)
    if not quiet:
        print(study)
    return study


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _identity(entry: Entry) -> dict[str, Any]:
    return entry.identity() if isinstance(entry, Entrant) else file_fingerprints(entry.path)
