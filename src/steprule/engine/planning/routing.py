"""Chooses the back end and the storage formats for one parameter."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from steprule.backends.arrays.library import Tensor
from steprule.backends.cpu.memory import ViewAxes
from steprule.engine.allocation import FLOATS, rows_are_whole_blocks
from steprule.engine.block_order import MOST_ORDERED_AXES
from steprule.engine.ema import average_dtype
from steprule.engine.geometry import Geometry
from steprule.engine.host import Host, Path, Sharding
from steprule.engine.options import ROUNDING
from steprule.engine.planning.gradients import GradientForm, Handling
from steprule.graph.shapes import Shape
from steprule.program import Program
from steprule.rules import Variant
from steprule.storage.bits import HALVES, precision_for
from steprule.storage.blocks import BLOCK_LENGTH

# Below this size, blocks that cross rows save little, and would stop a checkpoint from loading into a sharded model.
_SMALL_TENSOR = 4096
# Each unbroken run of a view takes a chunk of its own, which shorter runs do not repay: those are gathered.
_SHORTEST_RUN = 32
_LARGEST_GATHERED = 2**31 - 1


@dataclass(slots=True)
class Route:
    """How one parameter is stepped. `reason` explains the path. `view_axes` is set for a weight that is gathered."""

    program: Program
    path: Path
    reason: str
    geometry: Geometry
    sharding: Sharding | None
    view_axes: ViewAxes = ()


class Programs:
    """One optimizer's programs. Equal ones are one object, so that each is traced once."""

    def __init__(self) -> None:
        self._known: dict[Program, Program] = {}

    def interned(self, program: Program) -> Program:
        return self._known.setdefault(program, program)


def choose_route(
    host: Host, programs: Programs, param: Tensor, variant: Variant, settings: Mapping[str, Any], form: GradientForm
) -> Route:
    if host.arrays.awaits_shape(param):
        raise ValueError("it has no shape until its module's first forward pass")
    weight = host.arrays.local(param)
    dtype, geometry = host.arrays.dtype(weight), host.arrays.geometry(weight)
    if dtype not in FLOATS:
        raise ValueError(f"its dtype must be a float of 16 bits or more, not {dtype}")
    sharding = host.processes.sharding(param) if host.processes else None
    wanted = settings["state_dtype"]
    if settings.get("differentiable") and (wanted not in (None, "float32") or dtype not in ("float32", "float64")):
        raise ValueError("differentiable=True needs float32 or float64 weights and plain state")
    state_dtype = wanted or precision_for(dtype)
    if wanted == "int8" and not _suits_blocks(tuple(param.shape), geometry, sharding, settings["lazy"]):
        state_dtype = "bfloat16"
    program = programs.interned(
        Program(
            variant.for_ndim(param.ndim),
            weight_dtype=dtype,
            grad_dtype=form.dtype or dtype,
            state_dtype=state_dtype,
            compact_remainder=wanted == "int8",
            accumulates=settings["accumulate"] > 1,
            has_bfloat16=variant.rule.matrices_only and host.arrays.library.has_bfloat16(weight),
            average_dtype=average_dtype(variant.rule, settings, dtype),
            stochastic_weight=dtype in HALVES and settings.get(ROUNDING) == "stochastic",
        )
    )
    clips = settings["max_grad_norm"] is not None
    if host.processes:
        host.processes.check_whole(param, program, clips)
    variant.rule.check_shape(param.shape)
    if weight.ndim != param.ndim and (program.uses_axes or program.matrix_call):
        raise ValueError(f"it is complex, and {variant.rule.name} works on the rows or columns of real numbers")
    if settings.get("differentiable") and program.matrix_call:
        raise ValueError(f"differentiable=True cannot follow {variant.rule.name}'s matrix products")
    if settings["lazy"] and not program.is_elementwise:
        raise ValueError(f"lazy=True steps only some rows, but {variant.rule.name} needs the whole tensor for each")
    if program.uses_axes and not sharding and tuple(param.shape[-2:]) == (1, 1):
        program = programs.interned(replace(program, is_collapsed=True))

    route = Route(program, *host.devices.route(param, settings), geometry, sharding)
    if route.path != "array" and form.handling is Handling.LAZY_ROWS:
        if route.path == "gpu" or not geometry.contiguous:
            route.path, route.reason = "array", "lazy rows"
    elif route.path != "array" and not geometry.dense:
        _route_view(route)
    if route.path == "gpu" and host.gpu and (fault := host.gpu.fault(program, weight, clips)):
        route.path, route.reason = "array", fault
    return route


def _route_view(route: Route) -> None:
    """The CPU kernel takes a view run by run where the runs are long, and otherwise gathers its elements."""
    view, program = route.geometry, route.program
    splits_blocks = program.state_dtype == "int8" and view.run % BLOCK_LENGTH != 0
    by_runs = view.run >= _SHORTEST_RUN and not splits_blocks and not program.uses_axes
    if route.path == "cpu" and view.run and (by_runs or view.reach <= _LARGEST_GATHERED):
        route.reason, route.view_axes = "a view", () if by_runs else _merged_axes(view)
    else:
        route.path, route.reason = "array", "a view with gaps"


def _merged_axes(view: Geometry) -> ViewAxes:
    """An axis that continues the next is joined to it, which saves the kernel a division."""
    axes: list[tuple[int, int]] = []
    for extent, stride in zip(view.shape, view.strides, strict=True):
        if extent > 1 and axes and axes[-1][1] == extent * stride:
            axes[-1] = (axes[-1][0] * extent, stride)
        elif extent > 1:
            axes.append((extent, stride))
    return tuple(axes)


def _suits_blocks(shape: Shape, geometry: Geometry, sharding: Sharding | None, lazy: bool) -> bool:
    """A block must not be split between two shards, or between two lazy rows."""
    if sharding is not None or lazy:
        return rows_are_whole_blocks(shape) and geometry.contiguous and all(split.axis == 0 for split in sharding or ())
    if not geometry.contiguous and len(geometry.shape) > MOST_ORDERED_AXES:
        return False
    return rows_are_whole_blocks(shape) or math.prod(shape) >= _SMALL_TENSOR
