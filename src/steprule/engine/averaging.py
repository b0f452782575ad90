"""Puts an average of the weights in their place for evaluation, and brings the training weights back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from steprule.engine.allocation import laid_out_like
from steprule.engine.engine import Engine
from steprule.engine.inputs import Group, State
from steprule.engine.interrupts import uninterrupted
from steprule.engine.options import SHOWS_AVERAGE, shows_average
from steprule.engine.several_rules import rule_of
from steprule.engine.state.averaged import (
    TRAINING_WEIGHT,
    AveragedWeight,
    average_of,
    averaged_weights,
    drop_training_weights,
    has_modes,
    in_other_mode,
    keeps_training_weights,
    with_states,
)
from steprule.graph.shapes import ELEMENT


class Averaging:
    """What a front end's optimizer needs to show the average of `ema_decay`, or one that a rule keeps itself."""

    param_groups: list[Group]
    state: Any
    _engine: Engine

    def _editing_weights(self) -> AbstractContextManager[object]:
        """The front end's conditions for writing to weights. It raises where not all of them can be reached."""
        raise NotImplementedError

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this block the parameters hold their average. Afterwards they are as before, bit for bit."""
        if not any(average_of(rule_of(group, self._engine.rule), group) for group in self.param_groups):
            raise RuntimeError("this optimizer keeps no average of its weights: construct it with ema_decay=")
        was_showing = shows_average(self.param_groups)
        unmarked = [group for group in self.param_groups if SHOWS_AVERAGE not in group]
        with self._editing_weights():
            settled = self._settled()
            weights = [] if was_showing else settled
            originals = [weight.copy() for weight in weights]
        self._engine.open_blocks += 1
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
                self._engine.open_blocks -= 1

    def _refuse_inside_block(self, action: str) -> None:
        if self._engine.open_blocks:
            raise RuntimeError(f"the optimizer cannot be {action} inside averaged_weights(): leave the block first")

    def _mark(self, is_showing: bool) -> None:
        for group in self.param_groups:
            group[SHOWS_AVERAGE] = is_showing

    def _members(self) -> list[list[Any]]:
        return [group["params"] for group in self.param_groups]

    def _averaged(self) -> list[AveragedWeight]:
        return averaged_weights(self._engine.host, self._engine.rule, self.param_groups, self._members(), self.state)

    def _settled(self) -> list[AveragedWeight]:
        """The averaged weights, brought into the optimizer's mode if the model was saved in the other."""
        weights, is_showing = self._averaged(), shows_average(self.param_groups)
        with uninterrupted():
            for weight in in_other_mode(weights, is_showing):
                weight.assign(weight.average_for(weight.kept()) if is_showing else weight.kept())
        return weights

    def _training_weights(self) -> dict[int, Any]:
        """For a checkpoint, by the identity of the state that each belongs in.

        Both modes save the same keys, because a distributed checkpoint reads only those that the loader has.
        """
        host, own, groups, found = self._engine.host, self._engine.rule, self.param_groups, {}
        if not any(rule_of(group, own).average for group in groups):
            return {}
        begun = {id(weight.param): weight for weight in self._averaged()} if shows_average(groups) else {}
        for group, param, _, state in with_states(host, groups, self._members(), self.state):
            is_missing = not host.arrays.is_array(state.get(TRAINING_WEIGHT)) and not host.arrays.awaits_shape(param)
            if is_missing and has_modes(rule_of(group, own), group):
                local = begun[id(param)].training_weight() if id(param) in begun else host.arrays.local(param)
                # Such a checkpoint is read in place, and must not reach the parameter by this way.
                copy = laid_out_like(host.arrays, local, local, host.arrays.dtype(local), copy=True)
                found[id(state)] = host.arrays.wrap(copy, param, ELEMENT)
        return found

    def _with_training_weights(self, states: Mapping[Any, Any]) -> dict[Any, Any]:
        """`states` has the live dicts, under a checkpoint's keys."""
        found = self._training_weights()
        return {
            key: {**each, TRAINING_WEIGHT: found[id(each)]} if id(each) in found else each
            for key, each in states.items()
        }


class Modes(Averaging):
    """Schedule-free's `train()` and `eval()`. It starts in training mode, and a checkpoint resumes in its own."""

    def eval(self) -> None:
        """Puts the average in the parameters, for evaluating or saving the model. No step is taken until `train()`."""
        with uninterrupted(), self._editing_weights():
            weights = self._settled()
            if shows_average(self.param_groups):
                return
            originals = [weight.copy() for weight in weights]
            self._mark(True)
            for weight, original in zip(weights, originals, strict=True):
                weight.put_aside(original)
            for weight, original in zip(weights, originals, strict=True):
                weight.assign(weight.average_for(original))

    def train(self) -> None:
        """Brings the training weights back, bit for bit."""
        self._refuse_inside_block("put in training mode")
        is_showing, has_stepped = shows_average(self.param_groups), self._engine.plan is not None
        if not is_showing:
            # Trainers call this before every step, but the modes can differ only from a load until the next one.
            if not has_stepped and keeps_training_weights(self.state):
                with self._editing_weights():
                    self._settled()
            return
        with uninterrupted(), self._editing_weights():
            weights = self._averaged()
            for weight, value in zip(weights, [weight.training_weight() for weight in weights], strict=True):
                weight.assign(value)
            # Otherwise the model may be yet to be loaded, and the next step needs these to check it.
            if has_stepped:
                drop_training_weights(self.state)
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
