"""Chunks: many tensors cut into pieces of bounded length, so that one call covers them all."""

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]

# A chunk's columns. TABLE_ROW is its tensor's, and START and STOP count turns of the loop.
# The shifts, in bytes, serve a gradient or a weight that is not packed as the state is.
# SPILL is the address of the chunk's own memory for totals that another chunk has begun.
COLUMNS = TABLE_ROW, START, STOP, GRAD_SHIFT, WEIGHT_SHIFT, SPILL = range(6)


def cut(sizes: Table, length: int | Table) -> Table:
    """In the order of the tensors. `length` may differ for each."""
    counts = -(-sizes // length)
    rows = np.arange(len(sizes)).repeat(counts)
    lengths = length if isinstance(length, int) else length[rows]
    starts = (np.arange(len(rows)) - (counts.cumsum() - counts)[rows]) * lengths
    chunks = np.zeros((len(rows), len(COLUMNS)), np.int64)
    chunks[:, TABLE_ROW], chunks[:, START], chunks[:, STOP] = rows, starts, np.minimum(starts + lengths, sizes[rows])
    return chunks


def cut_runs(row: int, starts: Table, run: int, length: int, column: int, shifts: Table) -> Table:
    """Runs of equal length in one tensor, each with a shift of its own in `column`."""
    pieces = cut(np.array([run]), length)
    chunks = np.tile(pieces, (len(starts), 1, 1))
    chunks[:, :, TABLE_ROW], chunks[:, :, column] = row, shifts[:, None]
    for end in (START, STOP):
        chunks[:, :, end] += starts[:, None]
    return chunks.reshape(-1, len(COLUMNS))
