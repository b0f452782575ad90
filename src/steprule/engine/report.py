"""The text of `opt.explain()`."""

import math
from collections import Counter
from collections.abc import Sequence

from steprule.backends.arrays.library import Tensor
from steprule.engine.engine import Engine
from steprule.engine.inputs import Group, State
from steprule.engine.planning.gradients import GradientForm, Handling
from steprule.engine.planning.routing import Route, choose_route

_PATHS = {"cpu": "fused CPU kernel", "gpu": "fused Triton kernel", "array": "array path"}


def explain(engine: Engine, groups: Sequence[Group], state: State) -> str:
    host, table = engine.host, engine.groups
    table.refresh(groups)
    # These routes depend on more than the parameter itself, so only the last step can tell.
    entries = engine.plan.entries if engine.plan else []
    planned = {
        id(each.param): each.route for each in entries if each.shares_memory or each.handling is Handling.LAZY_ROWS
    }

    def describe(param: Tensor, group: int) -> str:
        variant, settings = table.variants[group], table.settings[group]
        try:
            route = planned.get(id(param)) or choose_route(
                host, engine.programs, param, variant, settings, GradientForm()
            )
        except ValueError as error:
            return f"cannot be stepped ({error})"
        return _describe(route)

    lines, position = [], 0
    for at, group in enumerate(groups):
        tensors, elements, state_bytes = Counter[str](), Counter[str](), 0
        for param in group["params"]:
            kept = state.get(host.state.key(position, param)) or {}
            text = "frozen, with no state" if host.arrays.is_frozen(param) and not kept else describe(param, at)
            tensors[text] += 1
            elements[text] += 0 if host.arrays.awaits_shape(param) else math.prod(param.shape)
            state_bytes += sum(
                host.arrays.local(value).nbytes for value in kept.values() if host.arrays.is_array(value)
            )
            position += 1
        name = table.variants[at].rule.name
        lines.append(f"group {at}: {name}, convention {group['convention']!r}, {state_bytes:,} bytes of state")
        for text, count in tensors.items():
            lines.append(f"  {count} tensor{'' if count == 1 else 's'}, {elements[text]:,} elements: {text}")
    return "\n".join(lines)


def _describe(route: Route) -> str:
    program = route.program
    remainder = f" + {program.weight.remainder.dtype} remainder" if program.weight.remainder else ""
    rounding = " rounded stochastically" if program.stochastic_weight else ""
    storage = f"{program.weight_dtype} weights{remainder}{rounding}, {program.state_dtype} state"
    if program.state_dtype == "int8":
        floats = (array for array in program.state.arrays if array.dtype == "bfloat16")
        storage += "".join(f", {array.key} in bfloat16" for array in floats)
    if program.average:
        storage += f", {program.average_dtype} average"
    return f"{_PATHS[route.path]} ({route.reason}); {storage}"
