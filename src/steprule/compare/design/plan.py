"""Everything that is fixed before the first run."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from steprule.compare.design.criterion import Criterion
from steprule.compare.design.ranges import Range
from steprule.compare.errors import StudyError

MAX_ENTRANTS = 20
MAX_TRIALS, MAX_ROUNDS, MAX_WIDEN = 1000, 200, 4
DECAY_FORMS = ("decoupled", "coupled", "own")


class Preset(NamedTuple):
    trials: int  # first learning rates
    tuned: int  # 1: the learning rate; 2: also momentum; 3: also ε
    rounds: int


PRESETS = {"quick": Preset(4, 1, 7), "standard": Preset(6, 2, 14), "thorough": Preset(8, 3, 30)}


@dataclass(frozen=True)
class Plan:
    """`code` and `entrants` hold fingerprints. `criterion` is what the runs are tuned for, and stopped by."""

    task: str
    code: dict[str, str]
    entrants: dict[str, Any]
    steps: int
    criterion: Criterion
    preset: str
    trials: int
    tuned: int
    rounds: int
    widen: int
    seed: int
    # A number for all, a range to tune in, or "tune" for the usual range of each entrant's form.
    weight_decay: float | Range | str
    decay_form: str
    tune: dict[str, Range]

    def __post_init__(self) -> None:
        require_whole("steps", self.steps, 1)
        require_whole("seed", self.seed, 0)
        require_whole("trials", self.trials, 1, MAX_TRIALS)
        require_whole("widen", self.widen, 0, MAX_WIDEN)
        if not 2 <= self.rounds <= MAX_ROUNDS:
            raise StudyError(f"A study takes at least 2 seeds, and at most {MAX_ROUNDS}, not {self.rounds}.")
        if not 1 <= len(self.entrants) <= MAX_ENTRANTS:
            raise StudyError(f"A study takes 1 to {MAX_ENTRANTS} optimizers, not {len(self.entrants)}.")

    @property
    def trials_each(self) -> int:
        """Wider ranges give everyone more first trials, as closely spaced as over the usual four decades."""
        return int(self.trials + self.trials * self.widen // 2)

    @cached_property
    def hash(self) -> str:
        """Of all that a run's settings and result depend on, but for its own entrant."""
        fixed = self.record() | {"entrants": None, "margin": None}
        return hashlib.sha256(json.dumps(fixed, sort_keys=True, default=int).encode()).hexdigest()[:16]

    def record(self) -> dict[str, Any]:
        fields = asdict(self)
        return fields.pop("criterion") | fields


def require_whole(name: str, value: Any, least: int, most: float = np.inf) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        limits = f"of at least {least}" if most == np.inf else f"from {least} to {most:,}"
        raise StudyError(f"{name} must be a whole number {limits}, not {value!r}.")


def choose(name: str, value: str, choices: Collection[str]) -> str:
    """One of the choices, whatever its letter case or the spaces around it."""
    word = value.strip().lower()
    if word not in choices:
        raise StudyError(f"Unknown {name} {value!r}. Choose from {', '.join(choices)}.")
    return word


def differences(saved: Mapping[str, Any], wanted: Mapping[str, Any]) -> Iterator[str]:
    """How the record of one plan differs from another's, in words. Entrants may come and go, but not change."""
    for key, value in wanted.items():
        before = saved.get(key)
        if before == value:
            continue
        if key == "entrants":
            if changed := sorted(name for name in value.keys() & saved[key].keys() if saved[key][name] != value[name]):
                yield f"an optimizer changed: {', '.join(changed)}"
        elif key == "code":
            changed = sorted(name for name in saved[key] | value if saved[key].get(name) != value.get(name))
            yield f"the task code changed: {', '.join(changed)}"
        else:
            yield f"{key} was {before} and is now {value}"
