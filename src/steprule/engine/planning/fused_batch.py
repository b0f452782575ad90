"""Parameters that one compiled kernel steps together, through a table of their addresses."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, itemgetter

import numpy as np

from steprule.backends.arrays.library import Tensor
from steprule.backends.chunks import WEIGHT_SHIFT, Table, cut_runs
from steprule.backends.cpu.launcher import CHUNK_LENGTH, CpuLauncher
from steprule.backends.launcher import Controls, Launcher, Scalar
from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.inputs import StepInputs, naming
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.gradients import Handling, fit_gradient
from steprule.engine.planning.probe import DTYPE_BITS, Probe
from steprule.graph.passes import Pass
from steprule.graph.shapes import Shape
from steprule.storage.bits import ITEM_BYTES


class FusedBatch:
    """`former` is a batch of a plan that has ended. If it had the same shapes, its launcher is taken over."""

    def __init__(self, host: Host, entries: list[Entry], former: "FusedBatch | None" = None) -> None:
        self._host, self.entries, self.program = host, entries, entries[0].route.program
        self._params, self._states = [entry.param for entry in entries], [entry.state for entry in entries]
        self._state_getters = [itemgetter(array.key) for array in self.program.kept]
        self._is_wrapped = any(host.arrays.local(param) is not param for param in self._params)
        self._handled = [entry for entry in entries if entry.handling is not Handling.AS_GIVEN]
        self.handles_gradients = bool(self._handled)
        self.spans = np.array([entry.span for entry in entries], np.int64)
        self._geometries = [entry.route.geometry for entry in entries]
        self._check_devices()
        self._table = self._make_table()
        self._launcher: Launcher
        # A GPU's launcher keeps copies of its table.
        if former and former._geometries == self._geometries and entries[0].route.path == "cpu":
            former._table[...] = self._table
            self._table, self._launcher = former._table, former._launcher
        else:
            self._launcher = self._make_launcher()

    def _check_devices(self) -> None:
        """From here on the probe holds each array to its device. A kernel would crash on another device's address."""
        local, watched = self._host.arrays.local, list[Tensor]()
        self.add_watched(watched)
        scratch = (array for entry in self.entries for array in entry.scratch.values())
        devices = set(map(attrgetter("device"), chain(watched, map(local, scratch))))
        if len(devices) > 1:
            raise ValueError(f"a parameter and its state must be on one device, not on {sorted(map(str, devices))}")

    def _make_table(self) -> Table:
        """With all that never changes. The probe finds the other addresses."""
        layout, scratch, address = self.program.table, self.program.scratch, self._host.arrays.address
        rows, facts = [], dict[tuple[Shape, Shape, Shape], list[int]]()
        for entry in self.entries:
            shapes = (entry.route.geometry.shape, entry.route.geometry.order, entry.whole_shape)
            if shapes not in facts:
                facts[shapes] = layout.shape_facts(*shapes)
            addresses = [address(entry.scratch[array.key]) for array in scratch]
            rows.append([*addresses, entry.noise_key, entry.group, *facts[shapes]])
        table = np.zeros((len(rows), layout.width), np.int64)
        table[:, len(layout.arrays) - len(scratch) :] = rows
        return table

    def _make_launcher(self) -> Launcher:
        host, route = self._host, self.entries[0].route
        if route.path == "gpu":
            assert host.gpu
            return host.gpu.launcher(
                self.program, self._table, partial(_written_by, host, self.entries), self._params[0]
            )
        launcher = CpuLauncher(self.program, self._table, host.devices.cpu_threads, route.view_axes)
        if not (route.geometry.dense or route.view_axes):
            launcher.use_chunks(np.concatenate([_runs_of_view(row, entry) for row, entry in enumerate(self.entries)]))
        return launcher

    def add_watched(self, arrays: list[Tensor]) -> None:
        """Appends the weights, and then each kind of state in turn. Raises KeyError if some state has gone."""
        first = len(arrays)
        arrays += self._params
        for getter in self._state_getters:
            arrays += map(getter, self._states)
        if self._is_wrapped:
            arrays[first:] = map(self._host.arrays.local, arrays[first:])

    def join_probe(self, probe: Probe, layouts: Table, first: int) -> int:
        """Learns that its watched arrays start at `first` in the probe's list, and gives where they end.

        Also fills in the layouts of its gradients, each of which must be its weight's packed layout.
        """
        arrays, count, kinds = self._host.arrays, len(self.entries), 1 + len(self._state_getters)
        grads = np.array([entry.index for entry in self.entries])
        watched = np.arange(first, first + kinds * count).reshape(kinds, count)
        self._sources, self._addresses = np.concatenate([grads[None], watched]).T.copy(), self._table[:, : 1 + kinds]
        dtype = self.program.grad_dtype
        is_dense = self.entries[0].route.geometry.dense
        if is_dense and dtype == self.program.weight_dtype:
            layouts[grads] = layouts[watched[0]]
        elif is_dense:
            code = probe.layouts([arrays.empty(arrays.local(self._params[0]), dtype, (0,))])[0] & DTYPE_BITS
            layouts[grads] = (layouts[watched[0]] & ~DTYPE_BITS) | code
        else:
            layouts[grads] = [probe.layouts([arrays.empty(arrays.local(param), dtype)])[0] for param in self._params]
        return first + kinds * count

    def follow(self, addresses: Table) -> None:
        """Takes this batch's addresses from those that the probe found."""
        self._addresses[...] = addresses[self._sources]

    def weight_addresses(self) -> Table:
        return self._table[:, self.program.table.column(self.program.weight.visible)]

    def take_gradients(self, inputs: StepInputs, grads: list[Tensor | None]) -> bool:
        for entry in self._handled:
            grad = grads[entry.index]
            if grad is None:
                continue
            if entry.was_replaced(inputs):
                return False
            if entry.handling is Handling.UNWRAPPED:
                grads[entry.index] = self._host.gradients.dense(entry.param, grad)
            else:
                with naming(entry.name):
                    grads[entry.index] = fit_gradient(self._host, entry.param, grad)
        return True

    def release(self) -> None:
        """The plan holds the gradients."""

    def run(self, each: Pass, groups: GroupTable, controls: Controls) -> None:
        self._launcher.run(each, groups, controls)

    def totals(self, each: Pass) -> Sequence[Scalar]:
        return self._launcher.totals(each)


def _written_by(host: Host, entries: list[Entry]) -> list[Tensor]:
    """As views, which keep the memory alive even if their arrays are pointed elsewhere."""
    arrays = (array for entry in entries for array in (entry.param, *entry.state.values(), *entry.scratch.values()))
    return [host.arrays.local(array)[...] for array in arrays if host.arrays.is_array(array)]


def _runs_of_view(row: int, entry: Entry) -> Table:
    view = entry.route.geometry
    starts = np.arange(0, view.size, view.run)
    places = np.array(view.strides) @ np.unravel_index(starts, view.shape)
    shifts = (places - starts) * ITEM_BYTES[entry.route.program.weight_dtype]
    return cut_runs(row, starts, view.run, CHUNK_LENGTH, WEIGHT_SHIFT, shifts)
