"""Spares a parameter the planner's checks if one that looked the same to the probe has passed them.

That keeps planning cheap for a model whose tensors are replaced, or take turns to have gradients, on every step.
"""

from collections.abc import Hashable
from dataclasses import replace

from steprule.backends.arrays.library import Tensor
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


class Precedents:
    """Only for plain cases, in which nothing but the dtypes decides the route: see `remember`."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._routes: dict[Hashable, Route] = {}

    def forget(self) -> None:
        self._routes.clear()

    def looks(self, cases: list[Case]) -> list[Hashable | None]:
        """How each case looks, whatever its weight's shape, or None if the probe cannot tell."""
        arrays = [array for _, param, grad, state in cases for array in (param, grad, *state.values())]
        layouts, first = self._host.devices.probe().layouts(arrays).tolist(), 0
        looks: list[Hashable | None] = []
        for group, param, _, state in cases:
            own = layouts[first : first + 2 + len(state)]
            first += len(own)
            if UNUSABLE in own:
                looks.append(None)
                continue
            # An array that is laid out like the weight counts by its dtype alone.
            relative = [each if (each ^ own[0]) & ~DTYPE_BITS else each & DTYPE_BITS for each in own]
            looks.append((group, param.device, param.ndim, *state, *relative))
        return looks

    def route_for(self, look: Hashable | None, param: Tensor) -> Route | None:
        route = self._routes.get(look)
        if route is None:
            return None
        geometry = self._host.arrays.geometry(param)
        processes = self._host.processes
        if not geometry.contiguous or geometry.size < 2 or (processes and processes.hides_shards(param)):
            return None
        return Route(route.program, route.path, route.reason, geometry, None)

    def remember(self, look: Hashable | None, entry: Entry, old: ParamState, new: ParamState) -> None:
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
            self._routes[look] = replace(route)
