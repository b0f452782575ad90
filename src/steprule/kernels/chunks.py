"""The chunk plan: many tensors cut into pieces of bounded length, so that one call covers them all."""

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.int64]

# A chunk's columns. The shift, in bytes, lets packed sparse rows stand in for a dense gradient.
ROW, START, STOP, GRAD_SHIFT = range(4)


def cut(sizes: Table, length: int) -> Table:
    counts = -(-sizes // length)
    chunks = np.zeros((counts.sum(), 4), np.int64)
    rows = chunks[:, ROW] = np.repeat(np.arange(len(sizes)), counts)
    chunks[:, START] = (np.arange(len(rows)) - (counts.cumsum() - counts)[rows]) * length
    chunks[:, STOP] = np.minimum(chunks[:, START] + length, sizes[rows])
    return chunks


def cut_rows(rows: Table, width: int, item_bytes: int) -> Table:
    """Some rows of one table, whose gradients lie one after another."""
    chunks = np.zeros((len(rows), 4), np.int64)
    chunks[:, START] = rows * width
    chunks[:, STOP] = chunks[:, START] + width
    chunks[:, GRAD_SHIFT] = (np.arange(len(rows)) - rows) * (width * item_bytes)
    return chunks
