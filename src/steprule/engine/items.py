"""Decides, for one parameter, which path and storage it gets, and fits its gradient to that."""

import math
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from steprule.engine.host import Geometry, Host, Path, Sharding
from steprule.engine.sharing import WorkingCopy
from steprule.engine.state import FLOATS, rows_are_whole_blocks
from steprule.kernels.program import Blueprint, precision_for
from steprule.rules import Recipe
from steprule.storage.array import ITEM_BYTES
from steprule.storage.blocks import BLOCK_LENGTH

# Below this size, blocks that cross rows save little, and would stop a checkpoint from loading into a sharded model.
SMALL_TENSOR = 4096
# Each unbroken run of a view takes a chunk of its own, which shorter runs do not repay: those are gathered.
_SHORTEST_RUN = 32


class Feed(Enum):
    """What a gradient needs before a kernel can read it."""

    AS_GIVEN = auto()
    # A shard or a complex number: the probe checks what is inside.
    UNWRAPPED = auto()
    # Checked in Python, and copied into the weight's layout if need be.
    FITTED = auto()
    # Sparse rows, for a lazy step.
    ROWS = auto()


class Habit(NamedTuple):
    """What a parameter's gradient last looked like."""

    dtype: str | None = None
    feed: Feed = Feed.AS_GIVEN


_NO_HABIT = Habit()


@dataclass(slots=True)
class Item:
    """One parameter in a plan. `grad` is set only during a step, and only where it needs handling in Python."""

    position: int
    group: int
    param: Any
    name: str
    geometry: Geometry
    device: Any
    sharding: Sharding | None
    blueprint: Blueprint
    path: Path
    reason: str
    feed: Feed
    alone: bool = False
    state: MutableMapping[str, Any] = field(default_factory=dict)
    grad: Any = None
    working_copies: list[WorkingCopy] = field(default_factory=list)
    # Set while values that the user wrote over 8-bit state wait for their step, which takes them as floats.
    compact_blueprint: Blueprint | None = None

    @property
    def span(self) -> int:
        """The bytes from the weight's first element to the end of its last."""
        return self.geometry.reach * ITEM_BYTES[self.blueprint.weight_dtype]


def parameter_name(group: Mapping[str, Any], group_index: int, index: int) -> str:
    names = group.get("param_names") or ()
    return f"parameter {names[index]!r}" if index < len(names) else f"parameter {index} of group {group_index}"


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says which parameter a ValueError is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


class Router:
    """Hands out one blueprint for each combination, so that each is traced once."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self._blueprints: dict[Blueprint, Blueprint] = {}

    def interned(self, blueprint: Blueprint) -> Blueprint:
        return self._blueprints.setdefault(blueprint, blueprint)

    def item(
        self,
        place: tuple[int, int, str],
        param: Any,
        recipe: Recipe,
        settings: Mapping[str, Any],
        habit: Habit = _NO_HABIT,
    ) -> Item:
        """`place` is the position in the optimizer, the group, and a name for errors."""
        host, weight = self.host, self.host.local(param)
        dtype, geometry, sharding = host.dtype(weight), host.geometry(weight), host.sharding(param)
        if dtype not in FLOATS:
            raise ValueError(f"its dtype must be a float of 16 bits or more, not {dtype}")
        path, reason = host.route(param, settings)
        wanted = settings["state_dtype"]
        view_axes: tuple[tuple[int, int], ...] = ()
        if path != "array" and habit.feed is Feed.ROWS and (path == "gpu" or not geometry.contiguous):
            path, reason = "array", "lazy rows"
        elif path != "array" and not geometry.dense:
            by_runs = geometry.run >= _SHORTEST_RUN and (wanted != "int8" or geometry.run % BLOCK_LENGTH == 0)
            fused = path == "cpu" and geometry.run and (by_runs or geometry.size < 2**31)
            path, reason = ("cpu", "a view") if fused else ("array", "a view with gaps")
            if fused and not by_runs:
                view_axes = _merged_axes(geometry)
        state_dtype = wanted or precision_for(dtype)
        if wanted == "int8" and not _suits_blocks(tuple(param.shape), geometry, sharding, settings["lazy"]):
            state_dtype = "bfloat16"
        if settings.get("differentiable") and (wanted not in (None, "float32") or dtype not in ("float32", "float64")):
            raise ValueError("differentiable=True needs float32 or float64 weights and plain state")
        blueprint = Blueprint(
            recipe, dtype, habit.dtype or dtype, state_dtype, wanted == "int8", settings["accumulate"] > 1, view_axes
        )
        blueprint = self.interned(blueprint)
        position, group, name = place
        return Item(
            position, group, param, name, geometry, weight.device, sharding, blueprint, path, reason, habit.feed
        )


def _merged_axes(view: Geometry) -> tuple[tuple[int, int], ...]:
    """An axis that continues the next is joined to it, which saves the kernel a division."""
    axes: list[tuple[int, int]] = []
    for extent, stride in zip(view.shape, view.strides, strict=True):
        if extent > 1:
            outer = axes.pop()[0] if axes and axes[-1][1] == extent * stride else 1
            axes.append((outer * extent, stride))
    return tuple(axes)


def _suits_blocks(shape: tuple[int, ...], geometry: Geometry, sharding: Sharding | None, lazy: bool) -> bool:
    """A block must not be split between two shards, or between two lazy rows."""
    if sharding or lazy:
        return rows_are_whole_blocks(shape) and geometry.contiguous and (not sharding or sharding.by_rows)
    return rows_are_whole_blocks(shape) or math.prod(shape) >= SMALL_TENSOR


def fit_gradient(host: Host, param: Any, grad: Any, lazy: bool) -> Any:
    """A local array laid out like the weight, or for lazy rows, their numbers and their values."""
    if not host.is_array(grad):
        raise ValueError(f"its gradient must be an array, not {type(grad).__name__}")
    if grad.shape != param.shape:
        raise ValueError(f"its gradient has shape {tuple(grad.shape)}, not {tuple(param.shape)}")
    if lazy:
        return host.sparse_rows(grad)
    local, weight = host.gradient(param, grad), host.local(param)
    dtype = host.dtype(local)
    if dtype not in FLOATS or local.shape != weight.shape:
        raise ValueError(f"its gradient has dtype {grad.dtype}, which does not suit {param.dtype}")
    host.check_memory(local, written=False)
    return host.fit(local, weight, dtype)
