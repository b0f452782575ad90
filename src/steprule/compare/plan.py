"""Everything that is fixed before the first run."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from steprule.compare.errors import StudyError

MAX_ENTRANTS = 20
MAX_RUNS = 100_000
MAX_WIDEN = 4
MAX_NEEDED = 1000  # the most seeds that an undecided verdict asks for
GOALS = ("min", "max")
DECAY_FORMS = ("decoupled", "coupled")
_KNOWN_GOALS = {"loss": "min", "error": "min", "perplexity": "min", "accuracy": "max"}


class Preset(NamedTuple):
    trials: int
    tuned: int  # 1: the learning rate; 2: also momentum; 3: also ε
    searches: int
    seeds: int


PRESETS = {"quick": Preset(8, 1, 1, 5), "standard": Preset(16, 2, 1, 10), "thorough": Preset(32, 3, 5, 3)}


@dataclass(frozen=True)
class Plan:
    task: str
    code: dict[str, str]
    entrants: dict[str, Any]
    steps: int
    metric: str
    goal: str
    log_scale: bool
    margin: float
    preset: str
    trials: int
    tuned: int
    searches: int
    seeds: int
    widen: int
    seed: int
    weight_decay: float
    decay_form: str

    def __post_init__(self) -> None:
        for name, least in {"steps": 1, "trials": 1, "searches": 1, "seeds": 1, "widen": 0, "seed": 0}.items():
            require_whole(name, getattr(self, name), least)
        for name in ("margin", "weight_decay"):
            if not 0 <= getattr(self, name) < math.inf:
                raise StudyError(f"{name} must be zero or more, not {getattr(self, name)}.")
        if not 2 <= len(self.entrants) <= MAX_ENTRANTS:
            raise StudyError(f"A comparison takes 2 to {MAX_ENTRANTS} optimizers, not {len(self.entrants)}.")
        if self.observations < 2:
            raise StudyError("An interval needs at least 2 seeds or 2 searches.")
        if self.widen > MAX_WIDEN:
            raise StudyError(f"widen is at most {MAX_WIDEN}, not {self.widen}.")
        runs = len(self.entrants) * self.searches * (self.trials_each + 2 * self.seeds)
        if runs > MAX_RUNS:
            raise StudyError(f"This plan has up to {runs:,} runs, and the limit is {MAX_RUNS:,}.")

    @property
    def trials_each(self) -> int:
        """Tuning runs for each entrant in each search. Wider ranges give everyone the same extra budget."""
        return int(self.trials * 2**self.widen)

    @property
    def observations(self) -> int:
        """Independent searches are the observations if there are several; otherwise the fresh seeds are."""
        return self.searches if self.searches > 1 else self.seeds

    @property
    def sign(self) -> int:
        """The factor that makes a larger score the better one."""
        return 1 if self.goal == "max" else -1

    def record(self) -> dict[str, Any]:
        return asdict(self)


def require_whole(name: str, value: Any, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise StudyError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def choose(name: str, value: str, choices: Any) -> str:
    """One of the choices, whatever its letter case or the spaces around it."""
    word = value.strip().lower()
    if word not in choices:
        raise StudyError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
    return word


def goal_of(metric: str, goal: str | None) -> str:
    if goal is not None:
        return choose("goal", goal, GOALS)
    if metric.lower() not in _KNOWN_GOALS:
        raise StudyError(f"Is a low or a high {metric} better? Set goal to min or max.")
    return _KNOWN_GOALS[metric.lower()]


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """How the record of one plan differs from another's, in words."""
    for key, value in wanted.items():
        before = saved.get(key)
        if before == value:
            continue
        if not isinstance(value, dict) or not isinstance(before, dict):
            yield f"{key} was {before} and is now {value}"
        elif key == "entrants" and before.keys() != value.keys():
            yield f"the optimizers were {', '.join(before)} and are now {', '.join(value)}"
        else:
            changed = sorted(name for name in before | value if before.get(name) != value.get(name))
            yield f"{'the task code' if key == 'code' else 'an optimizer'} changed: {', '.join(changed)}"
