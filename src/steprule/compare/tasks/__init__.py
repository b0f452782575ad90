"""Finds a task by name, by file or as a function, and says what identifies it without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from steprule.compare.datasets import Folder
from steprule.compare.design.plan import choose
from steprule.compare.errors import StudyError
from steprule.compare.running.trial import Trial
from steprule.compare.usercode.fingerprint import code_fingerprints, file_fingerprints
from steprule.compare.usercode.loading import parse_reference

Task = Callable[[Trial], Any]


@dataclass(frozen=True)
class TaskSource:
    """A task that may not have been imported yet, with the parts of the plan that it suggests."""

    name: str
    code: dict[str, str]
    load: Callable[[], Task]
    steps: int = 1000
    metric: str = "loss"
    margin: float | None = None
    script: Path | None = None
    built_in: bool = False


class _BuiltIn(NamedTuple):
    metric: str
    margin: float
    steps_by_size: dict[str, int]


# Raise this when a change to a built-in task changes its results, so that no study mixes old runs with new.
REVISION = 1
# Each has a module here with `prepare(size, folder)`, which returns the task.
BUILT_IN_TASKS = {
    "digits": _BuiltIn("loss", 0.01, {"full": 1000}),
    "word2vec": _BuiltIn("loss", 0.02, {"reduced": 4000, "full": 100_000}),
    "mnist": _BuiltIn("error", 0.002, {"reduced": 400, "full": 8590}),  # 10 epochs
    "ptb": _BuiltIn("perplexity", 0.01, {"reduced": 1500, "full": 30_199}),  # 13 epochs
}


def find_task(task: str | Task, size: str | None, data: Folder) -> TaskSource:
    reference = parse_reference(task) if isinstance(task, str) else None
    if isinstance(task, str) and reference is None:
        return _built_in(task, size, data)
    if size is not None or data is not None:
        raise StudyError("size and data are for the built-in tasks. Your own task reads its own data.")
    if reference is not None:
        name = f"{reference.path.name}:{reference.name}"
        return TaskSource(
            name, file_fingerprints(reference.path), lambda: _checked(reference.load()), script=reference.path
        )
    function = _checked(task)
    return TaskSource(getattr(function, "__name__", "task"), code_fingerprints(function), lambda: function)


def _built_in(task: str, size: str | None, data: Folder) -> TaskSource:
    name = task.strip().lower()
    if name not in BUILT_IN_TASKS:
        raise StudyError(f"Unknown task {task!r}. Give FILE.py:FUNCTION, or one of {', '.join(BUILT_IN_TASKS)}.")
    metric, margin, steps = BUILT_IN_TASKS[name]
    size = choose(f"size of {name}", size or next(iter(steps)), steps)
    return TaskSource(
        f"{name} ({size})" if len(steps) > 1 else name,
        {"built-in task": f"revision {REVISION}"},
        lambda: import_module(f"{__name__}.{name}").prepare(size, data),
        steps[size],
        metric,
        margin,
        built_in=True,
    )


def _checked(task: Any) -> Task:
    if not callable(task):
        raise StudyError(f"A task is a function of one trial, not a {type(task).__name__}.")
    return task
