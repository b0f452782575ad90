"""Spares a parameter the planner's checks if one that looked the same to the probe has passed them.

That keeps planning cheap for a model whose tensors are replaced, or take turns to have gradients, on every step.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from steprule.backends.arrays.library import Tensor
from steprule.engine.geometry import Geometry
from steprule.engine.host import Host
from steprule.engine.inputs import ParamState
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.gradients import Handling
from steprule.engine.planning.probe import DTYPE_BITS, UNUSABLE
from steprule.engine.planning.routing import Route
from steprule.program import STEP

# A group, and a parameter of it with its gradient and its state.
Case = tuple[int, Tensor, Tensor, ParamState]
_MOST_REMEMBERED = 1024


class Look(NamedTuple):
    """`kind` is the same for cases that differ only in their weight's shape."""

    kind: Hashable
    geometry: Geometry


class Precedents:
    """Only for plain cases, in which nothing but the dtypes decides the route: see `remember`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._routes: dict[Hashable, Route] = {}
        # By the group, the state's keys and every array's layout.
        self._looks: dict[Hashable, Look] = {}

    def forget(self) -> None:
        self._routes.clear()

    def looks(self, cases: list[Case]) -> list[Look | None]:
        """How each case looks, or None if the probe cannot tell."""
        if len(self._looks) >= _MOST_REMEMBERED:
            self._looks.clear()
        arrays = [array for _, param, grad, state in cases for array in (param, grad, *state.values())]
        layouts, first = self._host.devices.probe().layouts(arrays).tolist(), 0
        looks: list[Look | None] = []
        for group, param, _, state in cases:
            own = layouts[first : first + 2 + len(state)]
            first += len(own)
            key = (group, *state, *own)
            look = self._looks.get(key)
            if look is None and UNUSABLE not in own:
                # An array that is laid out like the weight counts by its dtype alone.
                relative = [each if (each ^ own[0]) & ~DTYPE_BITS else each & DTYPE_BITS for each in own]
                kind = (group, param.device, param.ndim, *state, *relative)
                look = self._looks[key] = Look(kind, self._host.arrays.geometry(param))
            looks.append(look)
        return looks

    def route_for(self, look: Look | None, param: Tensor) -> Route | None:
        if look is None or not look.geometry.contiguous or look.geometry.size < 2:
            return None
        route, processes = self._routes.get(look.kind), self._host.processes
        if route is None or (processes and processes.hides_shards(param)):
            return None
        return Route(route.program, route.path, route.reason, look.geometry, None)

    def remember(self, look: Look | None, entry: Entry, old: ParamState, new: ParamState) -> None:
        """For a parameter that has been examined in full."""
        route, program = entry.route, entry.route.program
        hidden = {STEP.key} if program.hides_step else set()
        is_plain = route.path != "array" and entry.handling is Handling.AS_GIVEN and route.geometry.contiguous
        # The arrays of these depend on the weight's shape.
        is_plain &= not (program.compact_remainder or program.uses_axes or program.is_collapsed)
        was_ready = not old or all(new.get(key) is old.get(key) for key in old.keys() | new.keys() - hidden)
        if look is not None and is_plain and was_ready and route.geometry.size > 1:
            if len(self._routes) >= _MOST_REMEMBERED:
                self.forget()
            self._routes[look.kind] = replace(route)
