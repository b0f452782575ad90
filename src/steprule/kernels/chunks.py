"""The chunk plan: many tensors cut into pieces of bounded length, so that one call covers them all."""

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]

# A chunk's columns. The shifts, in bytes, serve a gradient or a weight that is not packed as the state is.
COLUMNS = ROW, START, STOP, GRAD_SHIFT, WEIGHT_SHIFT = range(5)


def cut(sizes: Table, length: int) -> Table:
    counts = -(-sizes // length)
    chunks = np.zeros((counts.sum(), len(COLUMNS)), np.int64)
    rows = chunks[:, ROW] = np.repeat(np.arange(len(sizes)), counts)
    chunks[:, START] = (np.arange(len(rows)) - (counts.cumsum() - counts)[rows]) * length
    chunks[:, STOP] = np.minimum(chunks[:, START] + length, sizes[rows])
    return chunks


def cut_runs(row: int, starts: Table, run: int, length: int, column: int, shifts: Table) -> Table:
    """Runs of equal length in one tensor, each with a shift of its own in `column`."""
    pieces = cut(np.array([run]), length)
    chunks = np.tile(pieces, (len(starts), 1, 1))
    chunks[:, :, ROW], chunks[:, :, column] = row, shifts[:, None]
    for end in (START, STOP):
        chunks[:, :, end] += starts[:, None]
    return chunks.reshape(-1, len(COLUMNS))
