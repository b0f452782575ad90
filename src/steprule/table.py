"""The layout of the table through which kernels find their tensors. It has a row of 64-bit integers for each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from steprule.graph.leaves import EXTENTS, GRAD_ADDRESS, POSITION, Array, Setting
from steprule.graph.passes import Axis, Pass
from steprule.graph.reductions import extents_of
from steprule.graph.shapes import Shape, Varies, shape_of, summed_axes

GROUP = "group"


def count_of(domain: Varies) -> str:
    """The column with the number of turns in a loop over `domain`."""
    return f"count of {domain.name}"


def length_of(axis: Axis) -> str:
    """The column with the axis's extent in this process."""
    return f"length from {axis.fine.name} to {axis.coarse.name}"


def stride_of(axis: Axis) -> str:
    """The column with the distance between neighbours on the axis, in the finer array.

    In memory order, that array is [outer, length, stride], and the coarser one is [outer, stride].
    """
    return f"stride from {axis.fine.name} to {axis.coarse.name}"


@dataclass(frozen=True)
class TableLayout:
    """A row has the address of each of the `arrays`, the gradient's first, and then the tensor's `facts`.

    A gradient address of 0 means that there is none. `settings` are the columns of the groups' own table.
    """

    arrays: tuple[Array, ...]
    settings: tuple[Setting, ...]
    domains: tuple[Varies, ...]
    axes: tuple[Axis, ...]
    extents: tuple[str, ...]

    @classmethod
    def for_passes(cls, arrays: Iterable[Array], settings: Iterable[Setting], passes: Sequence[Pass]) -> "TableLayout":
        axes = {each.axis_to(array) for each in passes for array in (*each.broadcast, *each.axis_totals)}
        domains = {each.domain for each in passes} | {axis.coarse for axis in axes}
        read = {symbol for each in passes for symbol in each.head}
        extents = tuple(extent.detail for extent in EXTENTS.values() if extent in read)
        return cls(tuple(arrays), tuple(settings), tuple(sorted(domains)), tuple(sorted(axes)), extents)

    @cached_property
    def facts(self) -> tuple[str, ...]:
        along_axes = (name for axis in self.axes for name in (length_of(axis), stride_of(axis)))
        return (POSITION.detail, GROUP, *map(count_of, self.domains), *self.extents, *along_axes)

    @property
    def width(self) -> int:
        return len(self.arrays) + len(self.facts)

    def column(self, content: Array | str) -> int:
        return self._columns[content]

    @cached_property
    def _columns(self) -> dict[Array | str, int]:
        contents: list[Array | str] = [*self.arrays, *self.facts]
        return {content: at for at, content in enumerate(contents)} | {GRAD_ADDRESS.detail: 0}

    def scratch_totals(self, each: Pass) -> list[Array]:
        """The pass's totals that each tensor has an array for. The others are over all tensors."""
        return [array for array in each.totals if array in self._columns]

    def shape_facts(self, local: Shape, order: Sequence[int], whole: Shape) -> list[int]:
        """The facts that follow the position and the group.

        `local` is the shape of this process's shard, and `order` lists its axes from the widest stride down.
        """
        facts = [math.prod(shape_of(domain, local)) for domain in self.domains]
        if not (self.extents or self.axes):
            return facts
        facts += [value for extent, value in extents_of(whole).items() if extent.detail in self.extents]
        for axis in self.axes:
            shape, summed = shape_of(axis.fine, local), summed_axes(*axis, len(local))
            # A vector has no axis down its columns, which is as if that axis had the length 1.
            inner = order[order.index(summed[0]) + 1 :] if summed else order
            facts += [math.prod(shape[at] for at in summed), math.prod(shape[at] for at in inner)]
        return facts
