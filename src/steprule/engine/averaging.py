"""Puts an average of the weights in their place for evaluation, and brings the training weights back.

A 16-bit weight's remainder belongs to the training weight, and is never touched here.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from steprule.backends.arrays.library import Tensor
from steprule.engine.allocation import check_memory, laid_out_like
from steprule.engine.ema import ema_decay_of
from steprule.engine.engine import Engine
from steprule.engine.host import Arrays
from steprule.engine.inputs import Group, ParamState, State, naming, parameter_name
from steprule.engine.interrupts import uninterrupted
from steprule.engine.options import SHOWS_AVERAGE
from steprule.engine.several_rules import rule_of
from steprule.engine.state.remainders import joined
from steprule.graph.shapes import ELEMENT
from steprule.rules import Average, Rule
from steprule.storage.average import AVERAGE, AVERAGE_COUNT
from steprule.storage.bits import HALVES, precision_for

# After `eval()`, the training weight waits in the state under this key, so that checkpoints carry it.
TRAINING_WEIGHT = "training_weight"


def _average_of(rule: Rule, group: Group) -> Average | None:
    return rule.average or (None if ema_decay_of(rule, group) is None else Average(AVERAGE))


def begun_average(rule: Rule, group: Group, state: ParamState) -> Average | None:
    """None also for a parameter that has not been stepped, which is its own average."""
    average = _average_of(rule, group)
    return average if average and average.key in state and state.get(AVERAGE_COUNT.key, 1) > 0 else None


class _AveragedWeight:
    """One parameter that has an average."""

    def __init__(self, arrays: Arrays, average: Average, param: Tensor, state: ParamState, group: Group) -> None:
        self._arrays, self._average, self._group = arrays, average, group
        self.param, self.state, self._weight = param, state, arrays.local(param)
        self._dtype = arrays.dtype(self._weight)
        check_memory(arrays, self._weight, written=True)
        for key in state.keys() & {average.key, TRAINING_WEIGHT}:
            if tuple(state[key].shape) != tuple(param.shape):
                raise ValueError(f"its state {key!r} has shape {tuple(state[key].shape)}, not {tuple(param.shape)}")

    def copy(self) -> Tensor:
        return self._like_weight(self._weight, self._dtype, copy=True)

    def assign(self, value: Tensor) -> None:
        self._arrays.assign(self._weight, value)

    def average_for(self, training: Tensor) -> Tensor:
        """Rounded to the weight's dtype."""
        return self._like_weight(self._average.of(self._exact(training), self._anchor(), self._group), self._dtype)

    def training_weight(self) -> Tensor:
        """The one that was put aside. Without one, or where the weight was edited, it follows from the average."""
        shown, anchor = self._like_weight(self._weight, precision_for(self._dtype)), self._anchor()
        reach = self._average.reach(self._group)
        # An average that does not depend on the weight says nothing about it, so there an edit is taken as it is.
        derived = self._like_weight(anchor + (shown - anchor) / reach if reach else shown, self._dtype)
        if TRAINING_WEIGHT not in self.state:
            return derived
        kept = self._like_weight(self._arrays.local(self.state[TRAINING_WEIGHT]), self._dtype)
        is_unedited = (self._weight == self.average_for(kept)) | (self._weight == kept)
        return self._arrays.library.xp.where(is_unedited, kept, derived)

    def _anchor(self) -> Tensor:
        return self._like_weight(self._arrays.local(self.state[self._average.key]), precision_for(self._dtype))

    def _exact(self, training: Tensor) -> Tensor:
        if self._dtype in HALVES:
            return joined(self._arrays, training, self.state)
        return self._like_weight(training, self._dtype)

    def _like_weight(self, value: Tensor, dtype: str, copy: bool = False) -> Tensor:
        # NumPy's arithmetic on an array without axes gives a scalar.
        return laid_out_like(self._arrays, value, self._weight, dtype, copy or not self._arrays.is_array(value))


class Averaging:
    """What a front end's optimizer needs to show the average of `ema_decay`, or one that a rule keeps itself."""

    param_groups: list[Group]
    state: Any
    _engine: Engine
    _open_blocks = 0

    def _editing_weights(self) -> AbstractContextManager[object]:
        """The front end's conditions for writing to weights. It raises where not all of them can be reached."""
        raise NotImplementedError

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this block the parameters hold their average. Afterwards they are as before, bit for bit."""
        if not any(_average_of(rule_of(group, self._engine.rule), group) for group in self.param_groups):
            raise RuntimeError("this optimizer keeps no average of its weights: construct it with ema_decay=")
        was_showing = self._shows_average()
        unmarked = [group for group in self.param_groups if SHOWS_AVERAGE not in group]
        with self._editing_weights():
            weights = [] if was_showing else self._averaged()
            originals = [weight.copy() for weight in weights]
        self._open_blocks += 1
        try:
            with self._editing_weights():
                self._mark(True)
                for weight, original in zip(weights, originals, strict=True):
                    weight.assign(weight.average_for(original))
            yield
        finally:
            with uninterrupted(), self._editing_weights():
                for weight, original in zip(weights, originals, strict=True):
                    weight.assign(original)
                self._mark(was_showing)
                for group in () if was_showing else unmarked:
                    group.pop(SHOWS_AVERAGE, None)
                self._open_blocks -= 1

    def _refuse_inside_block(self, action: str) -> None:
        if self._open_blocks:
            raise RuntimeError(f"the optimizer cannot be {action} inside averaged_weights(): leave the block first")

    def _shows_average(self) -> bool:
        return any(group.get(SHOWS_AVERAGE) for group in self.param_groups)

    def _mark(self, shows_average: bool) -> None:
        for group in self.param_groups:
            group[SHOWS_AVERAGE] = shows_average

    def _averaged(self) -> list[_AveragedWeight]:
        host, weights = self._engine.host, {}
        places = ((at, index) for at, group in enumerate(self.param_groups) for index in range(len(group["params"])))
        for position, (at, index) in enumerate(places):
            group = self.param_groups[at]
            param = group["params"][index]
            state = self.state.get(host.state.key(position, param), {})
            if average := begun_average(rule_of(group, self._engine.rule), group, state):
                with naming(parameter_name(group, at, index)):
                    weights[id(param)] = _AveragedWeight(host.arrays, average, param, state, group)
        return list(weights.values())


class Modes(Averaging):
    """Schedule-free's `train()` and `eval()`. It starts in training mode, and a checkpoint resumes in its own."""

    def eval(self) -> None:
        """Puts the average in the parameters, for evaluating or saving the model. No step is taken until `train()`."""
        with uninterrupted(), self._editing_weights():
            if self._shows_average():
                return
            weights, arrays = self._averaged(), self._engine.host.arrays
            originals = [weight.copy() for weight in weights]
            self._mark(True)
            for weight, original in zip(weights, originals, strict=True):
                weight.state[TRAINING_WEIGHT] = arrays.wrap(original, weight.param, ELEMENT)
            for weight, original in zip(weights, originals, strict=True):
                weight.assign(weight.average_for(original))

    def train(self) -> None:
        """Brings the training weights back, bit for bit."""
        self._refuse_inside_block("put in training mode")
        # Trainers call this before every step.
        if not self._shows_average():
            return
        with uninterrupted(), self._editing_weights():
            weights = self._averaged()
            for weight, value in zip(weights, [weight.training_weight() for weight in weights], strict=True):
                weight.assign(value)
                weight.state.pop(TRAINING_WEIGHT, None)
            self._mark(False)

    def load_state_dict(self, state_dict: Any) -> None:
        """Takes the checkpoints of the schedulefree package too."""
        groups = state_dict.get("param_groups", ()) if isinstance(state_dict, Mapping) else ()
        if groups and "state" in state_dict and all("k" in each and "format_version" not in each for each in groups):
            state_dict = _from_schedulefree(groups, state_dict["state"])
        super().load_state_dict(state_dict)  # type: ignore[misc]


def _from_schedulefree(groups: Sequence[Group], states: State) -> dict[str, Any]:
    """That package keeps the count, the sums and the mode in the groups."""
    groups, states = [dict(group) for group in groups], dict(states)
    for group in groups:
        group[SHOWS_AVERAGE] = not group.pop("train_mode")
        scalars = {"step": group.pop("k"), "weight_sum": group.pop("weight_sum"), "lr_max": group.pop("lr_max")}
        states |= {key: {**states[key], **scalars} for key in group["params"] if states.get(key)}
    return {"state": states, "param_groups": groups}
