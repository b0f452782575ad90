"""The memory in which each job leaves its share of a total, and the kernel that adds shares up.

No atomic operation is used: one program adds a total's shares, in a fixed order.
"""

from collections import defaultdict

import numpy as np
import torch

from steprule.backends.chunks import Table
from steprule.backends.triton.jobs import ChunkLoop, loops_of, numbered
from steprule.backends.triton.printer import module_text
from steprule.backends.triton.schedule import Schedule, Sweep
from steprule.graph.leaves import Array
from steprule.graph.shapes import TENSOR
from steprule.storage.bits import ITEM_BYTES
from steprule.table import TableLayout, count_of

_TOTALS_AT_ONCE, _SHARES_AT_ONCE = 8, 128


class Shares:
    """A tensor's row of `written` has an address and a count of shares, for each of the schedule's totals.

    The head that needs a total over the tensor adds up the shares in `read`, which saves a launch. That cannot be done
    for a tensor that `is_split`, whose processes exchange their totals first.
    """

    def __init__(
        self, schedule: Schedule, layout: TableLayout, table: Table, device: torch.device, is_split: bool
    ) -> None:
        self._layout, self._table, self._totals = layout, table, schedule.totals
        self.written = np.zeros((len(table), len(self._totals) or 1, 2), np.int64)
        self.read = self.written.copy()
        self.buffers: dict[Array, torch.Tensor] = {}
        # For each total, the tensors whose shares the kernel must add up into their scratch.
        self._to_add: dict[Array, np.ndarray] = {}
        for loop in (loop for sweep in schedule.sweeps for loop in loops_of(sweep)):
            pieces, parts = loop.pieces_and_parts(layout, table)
            for array in loop.totals:
                self.written[:, self._totals.index(array), 1] += pieces if isinstance(loop, ChunkLoop) else parts
        for array in self._totals:
            self._place(array, device, is_split)

    def _place(self, array: Array, device: torch.device, is_split: bool) -> None:
        at = self._totals.index(array)
        addresses, counts = self.written[:, at].T
        is_direct = (counts == 1) & (array.varies is not TENSOR)
        sizes = ~is_direct * counts * self._widths(array)
        buffer = torch.zeros(sizes.sum() or 1, dtype=getattr(torch, array.dtype), device=device)
        addresses[:] = buffer.data_ptr() + (sizes.cumsum() - sizes) * ITEM_BYTES[array.dtype]
        self.buffers[array], self.read[:, at] = buffer, self.written[:, at]
        if array in self._layout.arrays and (is_split or array.varies is not TENSOR):
            scratch = self._table[:, self._layout.column(array)]
            addresses[is_direct] = scratch[is_direct]
            self.read[:, at, 0], self.read[:, at, 1] = scratch, 1
            self._to_add[array] = ~is_direct

    def _widths(self, array: Array) -> Table:
        """How many numbers the total has in each tensor."""
        if array.varies is TENSOR:
            return np.ones(len(self._table), np.int64)
        return self._table[:, self._layout.column(count_of(array.varies))]

    def jobs_after(self, sweep: Sweep) -> dict[str, Table]:
        """The rows for `add_shares`, by dtype."""
        jobs = defaultdict(list)
        for array in (array for each in sweep.passes for array in each.totals if array in self._to_add):
            at, widths = self._totals.index(array), self._widths(array)
            rows, pieces = numbered(self._to_add[array] * -(-widths // _TOTALS_AT_ONCE))
            columns = [self.written[rows, at], self.read[rows, at, 0], widths[rows], pieces * _TOTALS_AT_ONCE]
            jobs[array.dtype].append(np.column_stack(columns))
        return {dtype: np.concatenate(parts) for dtype, parts in jobs.items()}


def add_shares_text(dtype: str) -> str:
    body = [
        "job = additions + tl.program_id(0).to(tl.int64) * 5",
        f"shares = tl.load(job).to(tl.pointer_type(tl.{dtype}))",
        "count = tl.load(job + 1)",
        f"scratch = tl.load(job + 2).to(tl.pointer_type(tl.{dtype}))",
        "width = tl.load(job + 3)",
        f"which = tl.load(job + 4) + tl.arange(0, {_TOTALS_AT_ONCE})[None, :]",
        f"total = tl.zeros([{_SHARES_AT_ONCE}, {_TOTALS_AT_ONCE}], tl.{dtype})",
        "done = count * 0",
        "while done < count:",
        f"    share = done + tl.arange(0, {_SHARES_AT_ONCE})[:, None]",
        "    total += tl.load(shares + share * width + which, (share < count) & (which < width), 0.0)",
        f"    done += {_SHARES_AT_ONCE}",
        "tl.store(scratch + which, tl.sum(total, axis=0, keep_dims=True), which < width)",
    ]
    return module_text({"add_shares(additions)": body})
