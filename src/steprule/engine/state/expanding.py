"""Turns a live optimizer's compact state into plain floats. The planner packs it again at the next step."""

from collections.abc import Sequence
from dataclasses import replace

from steprule.engine.engine import Engine
from steprule.engine.inputs import Group, ParamState, State, naming
from steprule.engine.interrupts import uninterrupted
from steprule.engine.state.fitting import fit_state, stored_dtypes
from steprule.engine.state.members import Member, all_members


def expand_state(engine: Engine, groups: Sequence[Group], state: State) -> None:
    """Each parameter keeps its state's dict. Nothing changes unless all of them can be expanded."""
    changes = []
    for member in all_members(engine, groups, state):
        with naming(member.name):
            if _is_compact(member):
                changes.append((member.state, _expanded(member)))
    with uninterrupted():
        for old, new in changes:
            old.clear()
            old.update(new)


def _is_compact(member: Member) -> bool:
    host = member.engine.host
    # State in shared memory has torch's keys already, and a copy would no longer be shared.
    if any(host.state.is_shared(member.state.get(slot.key)) for slot in member.rule.state.values()):
        return False
    return not {"int8", "bfloat16"}.isdisjoint(stored_dtypes(host.arrays, member.rule, member.state).values())


def _expanded(member: Member) -> ParamState:
    engine, route = member.engine, member.route()
    plain = engine.programs.interned(replace(route.program, state_dtype=route.program.precision))
    return fit_state(engine.host, plain, route.path, member.param, member.state, member.settings)
