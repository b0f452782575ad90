"""What counts as better, and by how much."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from steprule.compare.design.runs import Record
from steprule.compare.errors import StudyError

GOALS = ("min", "max")
KNOWN_GOALS = {"loss": "min", "error": "min", "perplexity": "min", "accuracy": "max"}
# Without a margin, this share of the best score is one. A hundredth of an accuracy would hide real differences.
DEFAULT_SHARE, ACCURACY_SHARE = 0.01, 0.002


@dataclass(frozen=True)
class Criterion:
    """The protocol works on losses: the metric or its logarithm, with the sign that makes lower better."""

    metric: str
    goal: str
    log_scale: bool
    margin: float | None

    def __post_init__(self) -> None:
        if self.margin is not None and not 0 <= self.margin < math.inf:
            raise StudyError(f"margin must be zero or more, not {self.margin}.")

    @classmethod
    def of(cls, plan: Mapping[str, Any]) -> "Criterion":
        """From the record of a plan."""
        return cls(*(plan[field.name] for field in fields(cls)))

    @property
    def sign(self) -> int:
        return 1 if self.goal == "min" else -1

    @property
    def measure(self) -> tuple[str, str, bool]:
        """All that a loss depends on."""
        return self.metric, self.goal, self.log_scale

    @property
    def default_share(self) -> float:
        return ACCURACY_SHARE if self.metric.lower() == "accuracy" else DEFAULT_SHARE

    def can_score(self, record: Record) -> bool:
        return record["diverged"] is not None or f"val_{self.metric}" in record["metrics"]

    def loss(self, record: Record, split: str = "val") -> float:
        """Infinite if the run diverged."""
        if record["diverged"] is not None:
            return math.inf
        name = f"{split}_{self.metric}"
        if name not in record["metrics"]:
            raise StudyError(f"The saved runs lack {name}. They have {', '.join(record['metrics'])}.")
        value = record["metrics"][name]
        if self.log_scale and value <= 0:
            raise StudyError(f"{name} was {value}, but a log scale needs positive values.")
        return self.loss_of(value)

    def loss_of(self, score: float) -> float:
        if not self.log_scale:
            return self.sign * score
        return self.sign * (math.log(score) if score > 0 else -math.inf)

    def score(self, loss: float) -> float:
        """A loss in the metric's own units."""
        return math.exp(self.sign * loss) if self.log_scale else self.sign * loss

    def margin_beside(self, best_loss: float) -> float:
        """The margin as a difference of losses."""
        if self.log_scale:
            return math.log1p(self.default_share if self.margin is None else self.margin)
        return self.default_share * abs(best_loss) if self.margin is None else self.margin

    def amount(self, gap: float) -> float:
        """A difference of losses as it is shown: on a log scale, a ratio minus one."""
        # An interval from two rounds can be too wide for the exponential.
        return math.expm1(min(gap, 700)) if self.log_scale else gap
