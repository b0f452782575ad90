"""Shares a sweep's work out. Each program of a launch takes one job: a piece of one loop over one tensor."""

from typing import NamedTuple

import numpy as np

from steprule.backends.chunks import Table
from steprule.backends.triton.schedule import Sweep
from steprule.graph.leaves import Array
from steprule.graph.passes import Axis, Pass
from steprule.table import TableLayout, count_of, length_of, stride_of

CHUNK_LENGTH = 4096
# A job's columns. Only a sum along an axis has more than one part.
JOB_COLUMNS = TENSOR_ROW, LOOP, PIECE, PART = range(4)


class SumShape(NamedTuple):
    """A piece has `totals` totals. Its job adds up one `part` of their terms, and takes `terms` of each at a time."""

    totals: int
    terms: int
    part: int


# Neighbouring threads must read neighbours in memory: terms where those lie side by side, and otherwise totals.
ALONG, ACROSS, SHORT = SumShape(4, 256, 4096), SumShape(32, 32, 256), SumShape(256, 4, 32)


class ChunkLoop(NamedTuple):
    """Goes through memory in order, and gives a pass's stores and its totals over the tensor."""

    each: Pass

    @property
    def totals(self) -> list[Array]:
        return self.each.tensor_totals

    def pieces_and_parts(self, layout: TableLayout, table: Table) -> tuple[Table, Table]:
        pieces = -(-table[:, layout.column(count_of(self.each.domain))] // CHUNK_LENGTH)
        return pieces, np.ones_like(pieces)


class SumLoop(NamedTuple):
    """Gives a pass's totals along one axis, for the tensors that its shape suits."""

    each: Pass
    axis: Axis
    shape: SumShape

    @property
    def totals(self) -> list[Array]:
        return [array for array in self.each.axis_totals if array.varies is self.axis.coarse]

    def pieces_and_parts(self, layout: TableLayout, table: Table) -> tuple[Table, Table]:
        facts = (count_of(self.axis.coarse), length_of(self.axis), stride_of(self.axis))
        count, length, stride = (table[:, layout.column(fact)] for fact in facts)
        is_short = length <= SHORT.part
        suits = {SHORT: is_short, ALONG: ~is_short & (stride == 1), ACROSS: ~is_short & (stride != 1)}[self.shape]
        # The totals of a piece across are neighbours in memory, so it ends where a run of those does.
        run = np.maximum(stride if self.shape is ACROSS else count, 1)
        pieces = count // run * -(-run // self.shape.totals)
        return suits * pieces, suits * np.maximum(-(-length // self.shape.part), 1)


Loop = ChunkLoop | SumLoop


def loops_of(sweep: Sweep) -> list[Loop]:
    loops: list[Loop] = []
    for each in sweep.passes:
        if each.stores or each.tensor_totals:
            loops.append(ChunkLoop(each))
        for axis in dict.fromkeys(map(each.axis_to, each.axis_totals)):
            loops += [SumLoop(each, axis, shape) for shape in (ALONG, ACROSS, SHORT)]
    return loops


def jobs_of(sweep: Sweep, layout: TableLayout, table: Table) -> np.ndarray:
    jobs, progress = list[np.ndarray](), list[np.ndarray]()
    for number, loop in enumerate(loops_of(sweep)):
        pieces, parts = loop.pieces_and_parts(layout, table)
        rows, within = numbered(pieces * parts)
        part, piece = np.divmod(within, pieces[rows])
        jobs.append(np.stack([rows, np.full_like(rows, number), piece, part], axis=1).astype(np.int32))
        progress.append(rows + within / (pieces * parts)[rows])
    # Loops that go through a tensor side by side find each other's reads in the cache.
    return np.concatenate(jobs)[np.concatenate(progress).argsort(kind="stable")]


def numbered(counts: Table) -> tuple[Table, Table]:
    """For `counts[i]` items of each owner i: each item's owner, and its number within that owner."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
