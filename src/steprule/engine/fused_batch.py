"""Parameters that one fused kernel steps together."""

from operator import itemgetter

import numpy as np

from steprule.engine.host import Host
from steprule.engine.items import Item
from steprule.engine.probe import EMPTY_ADDRESS
from steprule.kernels.chunks import GRAD_SHIFT, WEIGHT_SHIFT, Table, cut_runs
from steprule.kernels.cpu import CHUNK_LENGTH
from steprule.storage.array import ITEM_BYTES


class FusedBatch:
    """The plan watches this batch's weights, then each kind of state in turn, starting at index `first`."""

    def __init__(self, host: Host, items: list[Item], first: int, first_position: int) -> None:
        self.items, self.blueprint, self.sharding = items, items[0].blueprint, items[0].sharding
        self.params, self.states = [item.param for item in items], [item.state for item in items]
        self.getters = [itemgetter(array.key) for array in self.blueprint.kept]
        count, width = len(items), len(self.blueprint.arrays)
        self.table = np.zeros((count, width + 2), np.int64)
        self.table[:, width:] = [(item.position, item.group) for item in items]
        self.watched = count * (width - 1)
        kept = first + np.arange(self.watched).reshape(width - 1, count).T
        self.sources, self._addresses = (
            np.column_stack([self.table[:, width] - first_position, kept]),
            self.table[:, :width],
        )
        sizes = np.array([item.geometry.size for item in items], np.int64)
        self.spans = np.array([item.span for item in items], np.int64)
        self.launcher = host.launcher(items[0].path, host.local(items[0].param), self.table, sizes)
        self.run = self.launcher.run
        if not (items[0].geometry.dense or self.blueprint.view_axes):
            self.launcher.use_chunks(np.concatenate([_runs_of_view(row, item) for row, item in enumerate(items)]))

    def follow(self, addresses: Table) -> None:
        self._addresses[...] = addresses[self.sources]

    def use_rows(self, host: Host) -> None:
        """Points the kernel at the rows of a sparse gradient. Such a batch has one parameter."""
        (item,) = self.items
        if item.grad is None:
            self.table[0, 0] = 0
            return
        rows, values = item.grad
        width = item.geometry.size // max(item.geometry.shape[0], 1)
        self.table[0, 0] = host.address(values) or EMPTY_ADDRESS
        starts = np.asarray(rows) * width
        shifts = (np.arange(len(starts)) * width - starts) * ITEM_BYTES[self.blueprint.grad_dtype]
        self.launcher.use_chunks(cut_runs(0, starts, width, CHUNK_LENGTH, GRAD_SHIFT, shifts))


def _runs_of_view(row: int, item: Item) -> Table:
    view = item.geometry
    starts = np.arange(0, view.size, view.run)
    places = np.array(view.strides) @ np.unravel_index(starts, view.shape)
    shifts = (places - starts) * ITEM_BYTES[item.blueprint.weight_dtype]
    return cut_runs(row, starts, view.run, CHUNK_LENGTH, WEIGHT_SHIFT, shifts)
