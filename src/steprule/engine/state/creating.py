"""Creates state without a step. It is always complete, because checkpoints and their tools take it for that."""

from collections.abc import Iterable
from contextlib import suppress

from steprule.engine.ema import count_from_the_others
from steprule.engine.inputs import ParamState, State
from steprule.engine.state.averaged import TRAINING_WEIGHT, has_modes
from steprule.engine.state.fitting import fit_state
from steprule.engine.state.members import Member
from steprule.storage.weights import REMAINDER


def create_state(members: Iterable[Member], state: State) -> None:
    """For those that have none, or only a remainder. What cannot be stepped is reported when it has a gradient."""
    created: list[tuple[Member, ParamState, ParamState]] = []
    for member in members:
        old = state.get(member.key, {})
        if all(value is None for key, value in old.items() if key != REMAINDER):
            with suppress(ValueError):
                route = member.route()
                new = fit_state(member.engine.host, route.program, route.path, member.param, old, member.settings)
                created.append((member, old, new))
    count_from_the_others(state, ((old, new) for _, old, new in created))
    for member, _, new in created:
        if has_modes(member.rule, member.settings):
            # A flattened distributed checkpoint is read by the keys of the live state.
            new[TRAINING_WEIGHT] = None
        if new:
            state.setdefault(member.key, {}).update(new)
