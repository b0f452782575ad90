"""Which kernel steps which parameter. A plan is made once, and checked against the live objects before every step."""

from collections.abc import Hashable, Mapping
from functools import cached_property
from itertools import repeat
from operator import contains

import numpy as np

from steprule.backends.arrays.library import Tensor
from steprule.engine.geometry import overlapping
from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.inputs import Group, ParamState, StepInputs
from steprule.engine.planning import lazy_rows
from steprule.engine.planning.array_batch import ArrayBatch
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.fused_batch import FusedBatch
from steprule.engine.planning.gradients import Handling
from steprule.engine.planning.probe import NEVER, STALE, UNMOVED, UNUSABLE
from steprule.engine.planning.stacks import Stack, in_stacks, make_stacks
from steprule.engine.planning.stages import Batch, PlannedStage
from steprule.engine.state.fitting import compactable_keys
from steprule.graph.passes import Pass


class Plan:
    """It holds the parameters and their state dicts, but no state array, so it never keeps replaced memory alive.

    `duplicates` are the indices at which a parameter is listed for a second time. `former` is the plan that this
    one replaces. It gives up what can be used again, and must not run any more.
    """

    def __init__(
        self,
        host: Host,
        groups: GroupTable,
        inputs: StepInputs,
        entries: list[Entry],
        duplicates: list[int],
        former: "Plan | None",
    ) -> None:
        self._host, self._duplicates, self.entries = host, duplicates, entries
        self._groups_version, self._group_sizes = groups.version, list(map(len, inputs.members))
        self._positions, self._owners = inputs.positions, self._owners_in(inputs)
        self._lazy = [entry for entry in entries if groups.settings[entry.group]["lazy"]]
        # By key, the states that hold 8-bit codes in its place.
        self._left_free: dict[str, list[ParamState]] = {}
        for entry in entries:
            if entry.route.program.state_dtype == "int8":
                for key in compactable_keys(entry.route.program):
                    self._left_free.setdefault(key, []).append(entry.state)
        self.working_copies = [copy for entry in entries for copy in entry.working_copies]
        self.expanded = [entry for entry in entries if entry.compact_program]

        self._by_kind: dict[Hashable, Batch] = {}
        self._make_batches(former._by_kind if former and former._groups_version is groups.version else {})
        self._fused = [batch for batch in self.batches if isinstance(batch, FusedBatch)]
        self._in_python = [batch for batch in self.batches if batch.handles_gradients]
        self._expect_layouts(len(inputs.params))
        self._make_stages(groups.settings[0])
        # Gradients that were made for a step must outlive the kernel that reads them.
        self._held: list[Tensor | None] = []
        self._was_bound = False

    def _make_batches(self, former_batches: Mapping[Hashable, Batch]) -> None:
        host, together = self._host, dict[Hashable, list[Entry]]()
        self.batches: list[Batch] = []
        for entry in self.entries:
            route, device = entry.route, host.arrays.local(entry.param).device
            if entry.handling is Handling.LAZY_ROWS:
                self.batches.append(lazy_rows.batch_for(host, entry))
            else:
                kind: Hashable = (
                    route.path,
                    id(route.program),
                    device,
                    route.sharding,
                    route.geometry.dense,
                    route.view_axes,
                )
                together.setdefault(kind, []).append(entry)
        stacked = []
        for kind, members in together.items():
            if members[0].route.program.matrix_call:
                stacked += in_stacks(host, members)
            else:
                self._by_kind[kind] = _batch_of(host, members, former_batches.get(kind))
                self.batches.append(self._by_kind[kind])
        # By the identity of their batch.
        self._stacks: dict[int, Stack] = {}
        for members, stack in zip(stacked, make_stacks(host, stacked), strict=True):
            self.batches.append(_batch_of(host, members))
            self._stacks[id(self.batches[-1])] = stack

    def _make_stages(self, first_group: Group) -> None:
        host, batches, accumulates = self._host, self.batches, first_group["accumulate"] > 1
        clips = first_group["max_grad_norm"] is not None
        # A program with fewer stages starts later, so that no batch writes anything before the last stage.
        count = max((len(batch.program.update) for batch in batches), default=0)
        runs: list[list[tuple[Batch, Pass]]] = [[] for _ in range(count)]
        for batch in batches:
            for at, stage in enumerate(batch.program.update, count - len(batch.program.update)):
                runs[at] += [(batch, each) for each in stage]
        self.update = [PlannedStage(host, stage, self._stacks) for stage in runs]
        is_all_on_cpu = all(batch.entries[0].route.path == "cpu" for batch in batches)
        needs_python = self.working_copies or self.expanded or not is_all_on_cpu
        # Whether a step has nothing to decide, and does all of its writing in one native call.
        self.is_plain = bool(batches) and len(self.update[-1].runs) == 1 and not (needs_python or accumulates or clips)

    @cached_property
    def accumulation(self) -> PlannedStage:
        return PlannedStage(self._host, [(each, each.program.accumulation) for each in self.batches])

    @cached_property
    def measurement(self) -> PlannedStage:
        return PlannedStage(self._host, [(each, each.program.measurement) for each in self.batches])

    @cached_property
    def idle_averaging(self) -> PlannedStage:
        averaged = (each for each in self.batches if each.program.average)
        return PlannedStage(self._host, [(each, each.program.idle_averaging) for each in averaged])

    def _expect_layouts(self, count: int) -> None:
        """The probe sees the `count` gradients, and then each batch's weights and state."""
        self._probe = self._host.devices.probe()
        # A gradient that no batch expects makes the plan stale.
        layouts = self._probe.layouts(self._with_watched([None] * count))
        layouts[:count] = NEVER
        if UNUSABLE in layouts:
            raise ValueError("a parameter or its state has no memory that a kernel can use")
        first = count
        for batch in self._fused:
            first = batch.join_probe(self._probe, layouts, first)
        self._found = np.zeros((2, len(layouts)), np.int64)
        self._found[1] = layouts

    def _with_watched(self, grads: list[Tensor | None]) -> list[Tensor | None]:
        arrays = grads.copy()
        for batch in self._fused:
            batch.add_watched(arrays)
        return arrays

    def is_for(self, groups: GroupTable, inputs: StepInputs) -> bool:
        """Whether the groups still have the sizes, the switches and the positions that were planned for."""
        same_groups = self._groups_version is groups.version and self._group_sizes == list(map(len, inputs.members))
        return same_groups and self._positions == inputs.positions

    def bind(self, inputs: StepInputs) -> bool:
        """Points the batches at today's memory, or says that this plan no longer describes it.

        It also gets gradients and working copies ready, which lasts until `release`.
        """
        # Floats under a slot's own key mean that the user has edited 8-bit state.
        for key, states in self._left_free.items():
            if any(map(contains, states, repeat(key))):
                return False
        for copy in self.working_copies:
            if not copy.is_current():
                return False
            copy.read()
        try:
            arrays = self._held = self._with_watched(inputs.grads)
        except KeyError:
            return False
        for index in self._duplicates:
            arrays[index] = None
        if self._lazy and lazy_rows.sparsity_changed(self._host, self._lazy, arrays):
            return False
        for batch in self._in_python:
            if not batch.take_gradients(inputs, arrays):
                return False

        count = len(inputs.params)
        moved = self._probe.scan(self._owners_in(inputs), self._owners, arrays, count, self._found)
        if moved == STALE:
            return False
        if moved != UNMOVED:
            for batch in self._fused:
                batch.follow(self._found[0])
        # `moved` is the last array that has, and the gradients come first.
        only_gradients_moved = moved < count
        was_bound, self._was_bound = self._was_bound, True
        # The planner has just looked for overlap.
        return only_gradients_moved or not was_bound or not self._weights_overlap()

    def release(self) -> None:
        """Lets go of the arrays that were held for the length of a step."""
        self._held = []
        for batch in self._in_python:
            batch.release()

    def unchanged_entries(self, inputs: StepInputs) -> dict[int, Entry]:
        """This plan's entries by index, if all that has changed is that more parameters have gradients."""
        entries = {entry.index: entry for entry in self.entries}
        known = [grad if index in entries else None for index, grad in enumerate(inputs.grads)]
        self.release()
        # A scan that gave up has noted addresses that the batches have not seen.
        self._found[0] = 0
        holds = len(entries) < len(inputs.params) and self.bind(inputs._replace(grads=known))
        self.release()
        return entries if holds else {}

    def _weights_overlap(self) -> bool:
        starts = np.concatenate([batch.weight_addresses() for batch in self._fused])
        return len(overlapping(starts, np.concatenate([batch.spans for batch in self._fused]))) > 0

    def _owners_in(self, inputs: StepInputs) -> list[object]:
        """The objects through which the arrays are reached. A plan holds only while these are the very same."""
        if inputs.positions is None:
            return [*inputs.params, *inputs.state, *inputs.state.values()]
        return [*inputs.params, *map(inputs.state.get, map(self._host.state.key, inputs.positions, inputs.params))]


def _batch_of(host: Host, entries: list[Entry], former: Batch | None = None) -> Batch:
    if entries[0].route.path == "array":
        return ArrayBatch(host, entries)
    return FusedBatch(host, entries, former if isinstance(former, FusedBatch) else None)
