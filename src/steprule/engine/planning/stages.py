"""A stage of a step: a pass or several on every batch, and then the adding up of their totals across processes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Protocol

from steprule.backends.arrays.library import Tensor
from steprule.backends.launcher import Controls, Scalar
from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.inputs import StepInputs
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.stacks import Stack
from steprule.graph.leaves import Array
from steprule.graph.passes import Pass
from steprule.graph.shapes import summed_axes
from steprule.program import Program


class Batch(Protocol):
    """Parameters that share a program and a back end."""

    entries: list[Entry]
    program: Program
    # Whether `take_gradients` and `release` need calling.
    handles_gradients: bool

    def take_gradients(self, inputs: StepInputs, grads: list[Tensor | None]) -> bool:
        """Leaves in `grads` what the probe should see of this batch's. Gives False if they are not as planned."""

    def release(self) -> None: ...

    def run(self, each: Pass, groups: GroupTable, controls: Controls) -> None: ...

    def totals(self, each: Pass) -> Sequence[Scalar]:
        """The `tensor_totals` of the pass's last run, over the batch. A GPU gives each as an array of shares."""


class PlannedStage:
    def __init__(self, host: Host, runs: list[tuple[Batch, Pass]], stacks: Mapping[int, Stack] | None = None) -> None:
        """`stacks` is by the identity of a batch."""
        self._host, self.runs = host, runs
        self._actions: list[Callable[[GroupTable, Controls], None]] = []
        for batch, each in runs:
            self._actions.append(partial(batch.run, each))
            call = batch.program.matrix_call
            if stacks and call and call.array in each.stores:
                self._actions.append(stacks[id(batch)].call_function)
        self._split_totals = _split_totals(runs)
        split = (total for totals in self._split_totals.values() for total in totals)
        self._of_empty_shards = [(entry, array) for entry, array in split if not entry.route.geometry.size]

    def run(self, groups: GroupTable, controls: Controls) -> None:
        for entry, array in self._of_empty_shards:
            # No chunk will replace the last step's total.
            self._host.arrays.assign(entry.scratch[array.key], 0.0)
        for action in self._actions:
            action(groups, controls)
        for peers, totals in self._split_totals.items():
            assert self._host.processes
            self._host.processes.add_arrays([entry.scratch[array.key] for entry, array in totals], peers)


def _split_totals(runs: list[tuple[Batch, Pass]]) -> dict[Hashable, list[tuple[Entry, Array]]]:
    """For each set of peers, the scratch arrays of which they each hold a part.

    Both come in the order of the parameters, which all processes share. Their batches they may not.
    """
    found = []
    for batch, each in runs:
        if not batch.entries[0].route.sharding:
            continue
        for array in batch.program.table.scratch_totals(each):
            for entry in batch.entries:
                axes = summed_axes(each.domain, array.varies, len(entry.route.geometry.shape))
                found += [(entry, array, split.peers) for split in entry.route.sharding or () if split.axis in axes]
    totals = defaultdict(list)
    for entry, array, peers in sorted(found, key=lambda item: (item[0].position, item[1].key)):
        totals[peers].append((entry, array))
    return totals
