"""Builds a run's optimizer in whichever framework the task trains with."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

from steprule.compare.entrants import DECAY_SETTINGS, RATE_NAMES, Entrant
from steprule.compare.errors import StudyError
from steprule.compare.plan import Plan

ScheduleMaker = Callable[[float], Any]


class OptimizerFactory:
    """`trial.optimizer`. Keywords such as `max_grad_norm` go to every entrant's constructor alike."""

    def __init__(
        self, plan: Plan, entrant: Entrant, settings: Mapping[str, float], on_build: Callable[[Any], None]
    ) -> None:
        self._plan = plan
        self._entrant = entrant
        self._arguments = entrant.arguments(settings)
        self._on_build = on_build
        self.lr: float = self._arguments[entrant.rate_name]
        # The framework and the task's own keywords, once an optimizer has been built.
        self.built: dict[str, str] | None = None

    def torch(self, params: Iterable[Any], **shared: Any) -> Any:
        """An optimizer for parameters or parameter groups. Attach a scheduler as usual."""
        optimizer = self._build("torch", [params], None, shared)
        self._on_build([group["params"] for group in optimizer.param_groups])
        return optimizer

    def numpy(self, arrays: Any, **shared: Any) -> Any:
        """An optimizer whose `step(grads)` updates a list or dict of arrays in place."""
        optimizer = self._build("numpy", [arrays], None, shared)
        self._on_build(arrays)
        return optimizer

    def optax(self, schedule: ScheduleMaker | None = None, **shared: Any) -> Any:
        """A `GradientTransformation`. `schedule` turns the tuned learning rate into an optax schedule."""
        return self._build("optax", [], schedule, shared)

    def keras(self, schedule: ScheduleMaker | None = None, **shared: Any) -> Any:
        """A Keras optimizer. `schedule` turns the tuned learning rate into a `LearningRateSchedule`."""
        return self._build("keras", [], schedule, shared)

    def __call__(self, *_: Any, **__: Any) -> None:
        raise StudyError("Name the framework: trial.optimizer.torch(params), .numpy(arrays), .optax() or .keras().")

    def _build(self, framework: str, positional: list[Any], schedule: ScheduleMaker | None, shared: dict) -> Any:
        entrant, plan = self._entrant, self._plan
        if taken := shared.keys() & {*self._arguments, *RATE_NAMES, *DECAY_SETTINGS, "convention"}:
            raise StudyError(f"The study sets {', '.join(sorted(taken))}, so the task may not.")
        self.built = {"framework": framework} | {key: repr(value) for key, value in shared.items()}
        arguments = self._arguments | shared
        if schedule is not None:
            arguments[entrant.rate_name] = schedule(self.lr)
        arguments |= entrant.decay_arguments(plan.weight_decay, plan.decay_form)
        if entrant.rule is None:
            return entrant.constructor(*positional, **arguments)
        constructor = import_module(f"steprule.{framework}").from_rule(entrant.rule)
        return constructor(*positional, convention=entrant.convention, **arguments)
