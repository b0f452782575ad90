"""A 16-bit parameter's value in float32, on its way out of an optimizer and into one."""

from steprule.backends.arrays.library import Tensor
from steprule.engine.allocation import laid_out_like
from steprule.engine.averaging import TRAINING_WEIGHT, begun_average
from steprule.engine.inputs import ParamState, State
from steprule.engine.options import SHOWS_AVERAGE
from steprule.engine.state.fitting import fit_state
from steprule.engine.state.members import Member
from steprule.engine.state.remainders import joined, split
from steprule.graph.shapes import ELEMENT
from steprule.program import STEP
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
    if TRAINING_WEIGHT not in state:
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
        self._route, weight = member.route(), self._arrays.local(member.param)
        self.visible, self._remainder = split(self._arrays, value, weight, self._route.program.weight.remainder)
        self._entries: ParamState = {}
        is_new = all(each is None for each in member.state.values())
        if is_new and self._remainder is not None:
            self._entries = self._first_state()
        # A copy of the rounded weight would pull the first step back to that.
        if self._entries or member.state.get(STEP.key) == 0:
            self._entries.update(self._copies())

    def _copies(self) -> ParamState:
        """The slots that start as the weight."""
        slots = (self._member.rule.state[name] for name in self._route.program.variant.slots)
        keys = [slot.key for slot in slots if slot.kind == "copy"]
        return {key: self._wrapped(joined(self._arrays, self.visible, {REMAINDER: self._remainder})) for key in keys}

    def _first_state(self) -> ParamState:
        """All of it, because checkpoints and their tools take any state for complete."""
        member, program = self._member, self._route.program
        state = fit_state(member.engine.host, program, self._route.path, member.param, {}, member.settings)
        # Where no count is kept, only the lack of a buffer says that the first step is still to come.
        return {REMAINDER: state[REMAINDER]} if program.hides_step else state

    def install(self, state: State) -> None:
        member, arrays = self._member, self._arrays
        if self._remainder is None and not member.state:
            return
        own = state.setdefault(member.key, {})
        own.update(self._entries)
        old = arrays.local(own.get(REMAINDER))
        if self._remainder is None:
            own.pop(REMAINDER, None)
        elif arrays.is_array(old) and (old.shape, old.dtype) == (self._remainder.shape, self._remainder.dtype):
            # A CUDA graph, or another process, may know its address.
            arrays.assign(old, self._remainder)
        else:
            own[REMAINDER] = self._wrapped(self._remainder)

    def _wrapped(self, local: Tensor) -> Tensor:
        return self._arrays.wrap(local, self._member.param, ELEMENT)
