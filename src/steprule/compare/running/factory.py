"""Builds a run's optimizer in whichever framework the task trains with."""

import math
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from steprule.compare.design import muon
from steprule.compare.design.entrants import DECAY, DECOUPLED, RATE_NAMES, Entrant
from steprule.compare.design.plan import Plan
from steprule.compare.errors import StudyError

ScheduleMaker = Callable[[float], Any]


class OptimizerFactory:
    """`trial.optimizer`. Keywords such as `max_grad_norm` go to every entrant's constructor alike."""

    def __init__(
        self, plan: Plan, entrant: Entrant, settings: Mapping[str, float], on_build: Callable[[Any], None]
    ) -> None:
        self._entrant = entrant
        self._arguments = entrant.arguments(settings, plan)
        self._on_build = on_build
        self._state_sizes: list[Callable[[], int]] = []
        self.lr: float = self._arguments[entrant.rate_name]
        # What the line to paste needs to know, once an optimizer has been built.
        self.built: dict[str, Any] | None = None

    def torch(self, params: Iterable[Any], **shared: Any) -> Any:
        """An optimizer for parameters or parameter groups. Attach a scheduler as usual."""
        listed: Any = params if hasattr(params, "ndim") else [_with_list(each) for each in params]
        optimizer = self._build_in_place("torch", listed, shared)
        # In the task's own order, which Muon's groups do not keep.
        groups = listed if isinstance(listed[0], dict) else [{"params": listed}]
        self._on_build([[each[1] if isinstance(each, tuple) else each for each in group["params"]] for group in groups])
        return optimizer

    def numpy(self, arrays: Any, **shared: Any) -> Any:
        """An optimizer whose `step(grads)` updates a list or dict of arrays in place."""
        optimizer = self._build_in_place("numpy", arrays, shared)
        self._on_build(arrays)
        return optimizer

    def optax(self, schedule: ScheduleMaker | None = None, **shared: Any) -> Any:
        """A `GradientTransformation`. `schedule` turns the tuned learning rate into an optax schedule."""
        transformation = self._build("optax", [], schedule, shared)
        if not hasattr(transformation, "_replace"):
            return transformation
        init = _MeasuredInit(transformation.init)
        self._state_sizes.append(lambda: init.state_bytes)
        return transformation._replace(init=init)

    def keras(self, schedule: ScheduleMaker | None = None, **shared: Any) -> Any:
        """A Keras optimizer. `schedule` turns the tuned learning rate into a `LearningRateSchedule`."""
        optimizer = self._build("keras", [], schedule, shared)
        self._state_sizes.append(lambda: _keras_bytes(optimizer.variables))
        return optimizer

    def __call__(self, *_: Any, **__: Any) -> None:
        raise StudyError("Name the framework: trial.optimizer.torch(params), .numpy(arrays), .optax() or .keras().")

    def state_bytes(self) -> int | None:
        """Of all the optimizers that were built. None if they do not show their state."""
        return sum(size() for size in self._state_sizes) if self._state_sizes else None

    def _build_in_place(self, framework: str, params: Any, shared: dict[str, Any]) -> Any:
        """For the front ends that take the parameters, or groups of them."""
        optimizer = self._build(framework, [params], None, shared)
        if hasattr(optimizer, "state"):
            self._state_sizes.append(lambda: _bytes(optimizer.state))
        if self.built is not None:
            self.built["groups_decay"] = any(group.get(DECAY) for group in getattr(optimizer, "param_groups", ()))
        return optimizer

    def _build(
        self, framework: str, positional: list[Any], schedule: ScheduleMaker | None, shared: dict[str, Any]
    ) -> Any:
        entrant = self._entrant
        if taken := shared.keys() & {*self._arguments, *RATE_NAMES, DECAY, DECOUPLED, "convention"}:
            raise StudyError(f"The study sets {', '.join(sorted(taken))}, so the task may not.")
        self.built = {
            "framework": framework,
            "shared": {key: repr(value) for key, value in shared.items()},
            "scheduled": schedule is not None,
        }
        arguments = self._arguments | shared
        if schedule is not None:
            arguments[entrant.rate_name] = schedule(self.lr)
        if entrant.rule is None:
            return entrant.constructor(*positional, **arguments)
        front_end = import_module(f"steprule.{framework}")
        constructor = front_end.from_rule(entrant.rule)
        if entrant.rule is muon.MUON:
            constructor = front_end.muon if framework == "optax" else constructor
            positional = [front_end.muon_groups(params, **muon.adamw_group(arguments)) for params in positional]
            arguments = muon.keywords(framework, arguments)
        if constructor.__name__ in vars(front_end) and getattr(front_end, constructor.__name__) is constructor:
            self.built["class"] = constructor.__name__
        return constructor(*positional, convention=entrant.convention, **arguments)


class _MeasuredInit:
    """An optax `init` that notes the size of the state, which the task keeps to itself."""

    def __init__(self, init: Callable[[Any], Any]) -> None:
        self._init = init
        self.state_bytes = 0

    def __call__(self, params: Any) -> Any:
        import jax

        state = self._init(params)
        self.state_bytes = max(self.state_bytes, _bytes(jax.tree.leaves(state)))
        return state

    @property
    def __self__(self) -> Any:
        """`steprule.transfer` finds a transformation's rule through its bound `init`."""
        return self._init.__self__  # type: ignore[attr-defined]


def _with_list(group: Any) -> Any:
    """A group whose parameters can be read twice. Anything else stays as it is."""
    if not isinstance(group, dict):
        return group
    return {**group, "params": [group["params"]] if hasattr(group["params"], "ndim") else list(group["params"])}


def _bytes(state: Any) -> int:
    if isinstance(state, Mapping | list | tuple):
        return sum(map(_bytes, state.values() if isinstance(state, Mapping) else state))
    return math.prod(state.shape) * state.dtype.itemsize if hasattr(state, "dtype") else 0


def _keras_bytes(variables: Iterable[Any]) -> int:
    # Importing Keras teaches NumPy the name bfloat16.
    return sum(math.prod(variable.shape) * np.dtype(variable.dtype).itemsize for variable in variables)
