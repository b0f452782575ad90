"""A parameter's two values, its training weight and its average, and which of them it holds.

A 16-bit weight's remainder belongs to the training weight, and is never touched here.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from steprule.backends.arrays.library import Tensor
from steprule.engine.allocation import check_memory, laid_out_like
from steprule.engine.ema import ema_decay_of
from steprule.engine.host import Arrays, Host
from steprule.engine.inputs import Group, ParamState, State, naming, parameter_name
from steprule.engine.options import SHOWS_AVERAGE
from steprule.engine.several_rules import rule_of
from steprule.engine.state.remainders import joined
from steprule.graph.shapes import ELEMENT
from steprule.program import STEP
from steprule.rules import Average, Rule
from steprule.storage.average import AVERAGE, AVERAGE_COUNT
from steprule.storage.bits import HALVES, precision_for
from steprule.storage.weights import REMAINDER

# Checkpoints carry the training weight under this key, because the model may be saved in the other mode.
# The live state has it after `eval()`, and from a load until the next step.
TRAINING_WEIGHT = "training_weight"
# Weights count as one of the two values if they are this much nearer to it, in squares. An export may round them.
_MUCH_NEARER = 16


def average_of(rule: Rule, group: Group) -> Average | None:
    return rule.average or (None if ema_decay_of(rule, group) is None else Average(AVERAGE))


def begun_average(rule: Rule, group: Group, state: ParamState) -> Average | None:
    """None also for a parameter that has not been stepped, which is its own average."""
    average = average_of(rule, group)
    count = state.get(STEP.key if rule.average else AVERAGE_COUNT.key, 1)
    return average if average and average.key in state and count > 0 else None


def has_modes(rule: Rule, settings: Mapping[str, Any]) -> bool:
    """Whether the average is computed from the weight, as schedule-free's is, and so is lost along with it."""
    return bool(rule.average and rule.average.reach(settings))


def keeps_training_weights(state: State) -> bool:
    return any(isinstance(each, Mapping) and TRAINING_WEIGHT in each for each in state.values())


def drop_training_weights(state: State) -> None:
    for each in state.values():
        if isinstance(each, dict):
            each.pop(TRAINING_WEIGHT, None)


def check_training_weight(
    arrays: Arrays, rule: Rule, param: Tensor, saved: Mapping[str, Any], settings: Mapping[str, Any]
) -> None:
    if not has_modes(rule, settings):
        return
    kept = saved.get(TRAINING_WEIGHT)
    if arrays.is_array(kept):
        _check_shape(saved, TRAINING_WEIGHT, param)
    elif settings.get(SHOWS_AVERAGE) and REMAINDER in saved:
        raise ValueError(
            f"it was saved in eval mode, but {TRAINING_WEIGHT!r} has not been read, and 16 bits cannot make up for it. "
            "With flatten_optimizer_state_dict=True, load into an optimizer that has not stepped"
        )


def _check_shape(state: Mapping[str, Any], key: str, param: Tensor) -> None:
    if tuple(state[key].shape) != tuple(param.shape):
        raise ValueError(f"its state {key!r} has shape {tuple(state[key].shape)}, not {tuple(param.shape)}")


class AveragedWeight:
    """One parameter that has an average."""

    def __init__(self, arrays: Arrays, average: Average, param: Tensor, state: ParamState, group: Group) -> None:
        self._arrays, self._average, self._group = arrays, average, group
        self.param, self.state, self._weight = param, state, arrays.local(param)
        self._dtype = arrays.dtype(self._weight)
        check_memory(arrays, self._weight, written=True)
        self.has_training_weight = arrays.is_array(state.get(TRAINING_WEIGHT))
        for key in (average.key, TRAINING_WEIGHT) if self.has_training_weight else (average.key,):
            _check_shape(state, key, param)

    def copy(self) -> Tensor:
        return self._like_weight(self._weight, self._dtype, copy=True)

    def assign(self, value: Tensor) -> None:
        self._arrays.assign(self._weight, value)

    def put_aside(self, training: Tensor) -> None:
        self.state[TRAINING_WEIGHT] = self._arrays.wrap(training, self.param, ELEMENT)

    def kept(self) -> Tensor:
        """The training weight that was put aside, or that came with a checkpoint."""
        return self._like_weight(self._arrays.local(self.state[TRAINING_WEIGHT]), self._dtype)

    def distances(self) -> tuple[float, ...]:
        """Squared, from what the parameter holds to the kept training weight, and to the average of that."""
        kept, precision = self.kept(), precision_for(self._dtype)
        held = self._like_weight(self._weight, precision)
        gaps = (held - self._like_weight(value, precision) for value in (kept, self.average_for(kept)))
        return tuple((gap * gap).sum().item() for gap in gaps)

    def average_for(self, training: Tensor) -> Tensor:
        """Rounded to the weight's dtype."""
        return self._like_weight(self._average.of(self._exact(training), self._anchor(), self._group), self._dtype)

    def training_weight(self) -> Tensor:
        """The one that was put aside. Without one, or where the weight was edited, it follows from the average."""
        shown, anchor = self._like_weight(self._weight, precision_for(self._dtype)), self._anchor()
        reach = self._average.reach(self._group)
        # An average that does not depend on the weight says nothing about it, so there an edit is taken as it is.
        derived = self._like_weight(anchor + (shown - anchor) / reach if reach else shown, self._dtype)
        if not self.has_training_weight:
            return derived
        kept = self.kept()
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


def with_states(
    host: Host, groups: Sequence[Group], members: Sequence[Sequence[Tensor]], state: State
) -> Iterator[tuple[Group, Tensor, str, ParamState]]:
    """Each parameter that has state, with its group and its name."""
    listed = ((at, index, param) for at, params in enumerate(members) for index, param in enumerate(params))
    for position, (at, index, param) in enumerate(listed):
        if own := state.get(host.state.key(position, param)):
            yield groups[at], param, parameter_name(groups[at], at, index), own


def averaged_weights(
    host: Host, own: Rule, groups: Sequence[Group], members: Sequence[Sequence[Tensor]], state: State
) -> list[AveragedWeight]:
    weights = {}
    for group, param, name, kept in with_states(host, groups, members, state):
        if not host.arrays.awaits_shape(param) and (average := begun_average(rule_of(group, own), group, kept)):
            with naming(name):
                weights[id(param)] = AveragedWeight(host.arrays, average, param, kept, group)
    return list(weights.values())


def in_other_mode(weights: Sequence[AveragedWeight], should_show_average: bool) -> list[AveragedWeight]:
    """Those that keep a training weight, if the model that was loaded into them was saved in the other mode."""
    known = [weight for weight in weights if weight.has_training_weight]
    distances = [weight.distances() for weight in known]
    to_training, to_average = (sum(pair[at] for pair in distances) for at in (0, 1))
    right, wrong = (to_average, to_training) if should_show_average else (to_training, to_average)
    return known if _MUCH_NEARER * wrong < right else []
