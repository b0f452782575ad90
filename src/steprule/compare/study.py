"""The Python entry point: turns the options into a plan, and gives the study."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

from steprule.compare.design.criterion import GOALS, KNOWN_GOALS, Criterion
from steprule.compare.design.entrants import Entrant, Entry, parse_entries
from steprule.compare.design.plan import DECAY_FORMS, PRESETS, Plan, choose, require_whole
from steprule.compare.design.ranges import Range, Span, as_range, task_range
from steprule.compare.errors import StudyError
from steprule.compare.reporting import terminal
from steprule.compare.request import Request
from steprule.compare.running.folder import StudyFolder
from steprule.compare.running.machines import Machines, gpu_names
from steprule.compare.running.trial import Trial
from steprule.compare.tasks import TaskSource, find_task
from steprule.compare.usercode.fingerprint import file_fingerprints


@dataclass(frozen=True)
class Study:
    """A finished study. `results` is the content of results.json, and `str(study)` gives the answer in words.

    A study in format 1 gave verdicts but no answer, so its `best`, `settings` and `code` are None.
    """

    report: Path
    results: dict[str, Any] = field(repr=False)

    @property
    def best(self) -> str | None:
        """The name of the optimizer to use. None if every one diverged."""
        return self._answer("use")

    @property
    def settings(self) -> dict[str, float] | None:
        """The tuned settings to use it with. Those of the task begin with `task.`."""
        return self._answer("settings")

    @property
    def code(self) -> str | None:
        """The lines that build it in the task's framework."""
        return self._answer("code")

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
        return f"{terminal.summary(self.results)}\n\nReport: {self.report}"

    def _answer(self, part: str) -> Any:
        return self.results.get("answer", {}).get(part)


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
    weight_decay: float | Span | str = 0.0,
    decay_form: str | None = None,
    tune: Mapping[str, Span] | None = None,
    size: str | None = None,
    data: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    threads: int = 1,
    gpus: str | Iterable[int] | None = None,
    scheduler: str | None = None,
    quiet: bool = False,
) -> Study:
    """Says which optimizer to use for a task, with which settings, and how much at most that choice loses.

    `task` is a function of a `Trial`, `"file.py:function"`, or a built-in task's name. Calling again goes on from the
    runs saved in `out`, also with other optimizers, another margin or another metric. docs/comparing.md describes
    each option.
    """
    source = find_task(task, size, data)
    entries = parse_entries(optimizers)
    machines = Machines(workers, threads, gpu_names(gpus), scheduler)
    folder = StudyFolder(out)
    preset = choose("preset", preset, PRESETS)
    budget = PRESETS[preset]
    counts = {"trials": trials, "searches": searches, "seeds": seeds}
    for name, count in counts.items():
        require_whole(name, _given(count, 1), 1)
    decay = _decay(weight_decay)
    plan = Plan(
        task=source.name,
        code=source.code,
        entrants={name: _identity(entry) for name, entry in entries.items()},
        steps=_given(steps, _usual_steps(source, folder)),
        criterion=_criterion(source, metric, goal, log_scale, margin),
        preset=preset,
        trials=_given(trials, budget.trials),
        tuned=budget.tuned,
        rounds=_given(seeds, budget.rounds) * _given(searches, 1),
        widen=widen,
        seed=seed,
        weight_decay=decay,
        # One number means something else in each form, so it comes with one form for all.
        decay_form=choose(
            "decay form", decay_form or ("decoupled" if isinstance(decay, float) else "own"), DECAY_FORMS
        ),
        tune={name: task_range(name, span) for name, span in sorted((tune or {}).items())},
    )
    given = {name: value for name, value in (counts | {"margin": margin}).items() if value is not None}
    study = Study(folder.report, Request(plan, given, source, entries, folder).results(machines, quiet))
    if not quiet:
        # A name may hold characters that the terminal lacks.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(str(study).encode(encoding, "backslashreplace").decode(encoding))
    return study


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _identity(entry: Entry) -> dict[str, Any]:
    return entry.identity() if isinstance(entry, Entrant) else file_fingerprints(entry.path)


def _usual_steps(source: TaskSource, folder: StudyFolder) -> int:
    """A built-in task's length may change between releases, and a stored study keeps its own."""
    stored = folder.stored_plan()
    if source.built_in and stored is not None and stored["plan"]["task"] == source.name:
        return stored["plan"]["steps"]
    return source.steps


def _criterion(
    source: TaskSource, metric: str | None, goal: str | None, log_scale: bool | None, margin: float | None
) -> Criterion:
    name = _given(metric, source.metric).strip().removeprefix("val_").removeprefix("test_")
    if goal is None and name.lower() not in KNOWN_GOALS:
        raise StudyError(f"Is a low or a high {name} better? Set goal to min or max.")
    is_logarithmic = name.lower() == "perplexity"
    if margin is None and name == source.metric and log_scale in (None, is_logarithmic):
        margin = source.margin
    return Criterion(
        metric=name,
        goal=KNOWN_GOALS[name.lower()] if goal is None else choose("goal", goal, GOALS),
        log_scale=_given(log_scale, is_logarithmic),
        margin=None if margin is None else float(margin),
    )


def _decay(weight_decay: float | Span | str) -> float | Range | str:
    if isinstance(weight_decay, str):
        if weight_decay.strip().lower() != "tune":
            raise StudyError(f"weight_decay is a number, a range or 'tune', not {weight_decay!r}.")
        return "tune"
    if not isinstance(weight_decay, SupportsFloat):
        return as_range("weight_decay", weight_decay)
    if not 0 <= float(weight_decay) < math.inf:
        raise StudyError(f"weight_decay must be zero or more, not {weight_decay}.")
    return float(weight_decay)
