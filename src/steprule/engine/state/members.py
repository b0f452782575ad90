"""An optimizer's parameters with their groups and state, for work on them between steps."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from steprule.backends.arrays.library import Tensor
from steprule.engine.engine import Engine
from steprule.engine.inputs import Group, ParamState, State, parameter_name
from steprule.engine.planning.gradients import GradientForm
from steprule.engine.planning.routing import Route, choose_route
from steprule.rules import Rule, Variant


class Member(NamedTuple):
    """`state` is the live dict under `key`, or an empty one that the optimizer does not hold."""

    engine: Engine
    param: Tensor
    name: str
    group: Group
    variant: Variant
    settings: Mapping[str, Any]
    key: Hashable
    state: ParamState

    @property
    def rule(self) -> Rule:
        return self.variant.rule

    def route(self) -> Route:
        """How the next step would treat it. Raises ValueError if it cannot be stepped."""
        engine = self.engine
        return choose_route(engine.host, engine.programs, self.param, self.variant, self.settings, GradientForm())


def all_members(engine: Engine, groups: Sequence[Group], state: State) -> Iterator[Member]:
    """A parameter that is listed twice counts where it comes first, as in a step."""
    table, seen = engine.groups, set()
    table.refresh(groups)
    listed = ((at, index, param) for at, group in enumerate(groups) for index, param in enumerate(group["params"]))
    for position, (at, index, param) in enumerate(listed):
        if id(param) not in seen:
            seen.add(id(param))
            name, key = parameter_name(groups[at], at, index), engine.host.state.key(position, param)
            yield Member(
                engine, param, name, groups[at], table.variants[at], table.settings[at], key, state.get(key, {})
            )
