"""A 16-bit parameter's value in float32, on its way out of an optimizer and into one."""

from steprule.backends.arrays.library import Tensor
from steprule.engine.allocation import laid_out_like
from steprule.engine.inputs import State
from steprule.engine.options import SHOWS_AVERAGE
from steprule.engine.state.averaged import TRAINING_WEIGHT, begun_average
from steprule.engine.state.members import Member
from steprule.engine.state.remainders import joined, split
from steprule.graph.shapes import ELEMENT
from steprule.rules import Average
from steprule.storage.weights import REMAINDER


def shown_value(member: Member) -> Tensor:
    """What a 16-bit parameter holds just now, in float32: its training weight, or its average."""
    arrays, average = member.engine.host.arrays, begun_average(member.rule, member.group, member.state)
    weight = arrays.local(member.param)
    if average and member.group.get(SHOWS_AVERAGE):
        exact = _exact_average(member, average)
        is_unedited = laid_out_like(arrays, exact, weight, arrays.dtype(weight)) == weight
        return arrays.library.xp.where(is_unedited, exact, laid_out_like(arrays, weight, weight, "float32"))
    return joined(arrays, weight, member.state)


def _exact_average(member: Member, average: Average) -> Tensor:
    arrays, state = member.engine.host.arrays, member.state
    weight = arrays.local(member.param)
    anchor = laid_out_like(arrays, arrays.local(state[average.key]), weight, "float32")
    if not average.reach(member.group):
        return anchor
    if not arrays.is_array(state.get(TRAINING_WEIGHT)):
        raise RuntimeError(
            "the float32 average needs the training weights, which only eval() keeps: "
            "leave averaged_weights() or call train(), and then call eval()"
        )
    training = laid_out_like(arrays, arrays.local(state[TRAINING_WEIGHT]), weight, arrays.dtype(weight))
    return average.of(joined(arrays, training, state), anchor, member.group)


class NewWeight:
    """A float32 value, made ready for a 16-bit parameter. The caller stores `visible`, and then calls `install`."""

    def __init__(self, member: Member, value: Tensor) -> None:
        self._member, self._arrays = member, member.engine.host.arrays
        weight, remainder = self._arrays.local(member.param), member.route().program.weight.remainder
        self.visible, self._remainder = split(self._arrays, value, weight, remainder)

    def install(self, state: State) -> None:
        member, arrays = self._member, self._arrays
        if self._remainder is None and not member.state:
            return
        own = state.setdefault(member.key, {})
        old = arrays.local(own.get(REMAINDER))
        if self._remainder is None:
            own.pop(REMAINDER, None)
        elif arrays.is_array(old) and (old.shape, old.dtype) == (self._remainder.shape, self._remainder.dtype):
            # A CUDA graph, or another process, may know its address.
            arrays.assign(old, self._remainder)
        else:
            own[REMAINDER] = arrays.wrap(self._remainder, member.param, ELEMENT)
