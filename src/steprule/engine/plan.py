"""Which kernel steps which parameter. A plan is made once, and checked against the live objects before every step."""

from itertools import repeat
from operator import contains
from typing import Any

import numpy as np

from steprule.engine.array_batch import ArrayBatch
from steprule.engine.fused_batch import FusedBatch
from steprule.engine.items import Feed, Item, fit_gradient, naming
from steprule.engine.probe import DTYPE_BITS, NEVER, STALE, UNMOVED, UNUSABLE
from steprule.engine.state import plain_keys
from steprule.engine.survey import Groups, State, Survey, overlapping


class Plan:
    """It holds the parameters and their state dicts, but no state array, so it never keeps replaced memory alive."""

    def __init__(self, survey: Survey, items: list[Item], sizes: list[int], params: list[Any], state: State) -> None:
        self.host, self._table, self._first_position = survey.host, survey.table, survey.first_place[0]
        self.items, self.version, self.sizes = items, survey.table.version, sizes
        self._owners, self._duplicates = [*params, *state, *state.values()], survey.duplicates
        self._in_python = [item for item in items if item.path == "array" or item.feed in (Feed.FITTED, Feed.ROWS)]
        self._fitted = [item for item in self._in_python if item.path != "array"]
        self._unwrapped = [item for item in items if item.path != "array" and item.feed is Feed.UNWRAPPED]
        self._coded_states = [item.state for item in items if item.blueprint.state_dtype == "int8"]
        self._free_keys = plain_keys(items[0].blueprint.recipe.rule) if self._coded_states else []
        self.working_copies = [copy for item in items for copy in item.working_copies]
        self.expanded = [item for item in items if item.compact_blueprint]
        # Temporary gradients must outlive the kernel that reads them.
        self._held: list[Any] = []
        self._make_batches(len(params))
        self._expect(len(params))

    def _make_batches(self, watched: int) -> None:
        together: dict[Any, list[Item]] = {}
        for item in self.items:
            own = item.position if item.feed is Feed.ROWS else item.geometry.dense
            together.setdefault(
                (item.path, id(item.blueprint), item.device, item.sharding, item.feed is Feed.ROWS, own), []
            ).append(item)
        self._fused: list[FusedBatch] = []
        self._unfused: list[ArrayBatch] = []
        for items in together.values():
            if items[0].path == "array":
                self._unfused.append(ArrayBatch(self.host, items))
            else:
                self._fused.append(FusedBatch(self.host, items, watched, self._first_position))
                watched += self._fused[-1].watched
        self.batches: list[FusedBatch | ArrayBatch] = [*self._fused, *self._unfused]
        self._lazy = [batch for batch in self._fused if batch.items[0].feed is Feed.ROWS]
        self._wrapped = any(self.host.local(item.param) is not item.param for item in self.items)
        self.on_device = any(item.path == "gpu" for item in self.items)
        needs_python = self.on_device or self.working_copies or self.expanded
        self.is_one_call = len(self.batches) == len(self._fused) == 1 and not needs_python

    def _kept_arrays(self) -> list[Any]:
        arrays: list[Any] = []
        for batch in self._fused:
            arrays += batch.params
            for getter in batch.getters:
                arrays += map(getter, batch.states)
        return list(map(self.host.local, arrays)) if self._wrapped else arrays

    def _expect(self, count: int) -> None:
        """A gradient must have its weight's packed layout. One that no batch expects makes the plan stale."""
        host, self._probe = self.host, self.host.probe()
        layouts = np.concatenate([np.full(count, NEVER), self._probe.layouts(self._kept_arrays())])
        if (layouts == UNUSABLE).any():
            raise ValueError("a parameter or its state has no memory that a kernel can use")
        for batch in self._fused:
            grads, dtype = batch.sources[:, 0], batch.blueprint.grad_dtype
            if batch.items[0].geometry.dense:
                code = self._probe.layouts([host.empty(host.local(batch.params[0]), dtype, (0,))])[0] & DTYPE_BITS
                layouts[grads] = (layouts[batch.sources[:, 1]] & ~DTYPE_BITS) | code
            else:
                layouts[grads] = [
                    self._probe.layouts([host.empty(host.local(param), dtype)])[0] for param in batch.params
                ]
        self._found = np.stack([np.zeros_like(layouts), layouts])

    def bind(self, groups: Groups, params: list[Any], grads: list[Any], state: State) -> bool:
        """Points the batches at today's memory, or says that this plan no longer describes it."""
        count = len(params)
        for key in self._free_keys:
            if any(map(contains, self._coded_states, repeat(key))):
                return False
        for copy in self.working_copies:
            if not copy.is_current():
                return False
            copy.read()
        try:
            arrays = self._held = grads + self._kept_arrays()
        except KeyError:
            return False
        for at in self._duplicates:
            arrays[at] = None
        for item in self._unwrapped:
            at = item.position - self._first_position
            if arrays[at] is not None and params[at] is item.param:
                arrays[at] = self.host.gradient(item.param, arrays[at])
        if self._in_python and not self._fit_gradients(groups, params, arrays):
            return False
        moved = self._probe.scan([*params, *state, *state.values()], self._owners, arrays, count, self._found)
        if moved == STALE:
            return False
        if moved != UNMOVED:
            for batch in self._fused:
                batch.follow(self._found[0])
            if moved >= count and self._weights_overlap():
                return False
        for batch in self._lazy:
            batch.use_rows(self.host)
        return True

    def still_true(self, groups: Groups, params: list[Any], grads: list[Any], state: State) -> dict[int, Item]:
        """This plan's items by index, if all that has changed is that more parameters have gradients."""
        items = {item.position - self._first_position: item for item in self.items}
        known = [grad if at in items else None for at, grad in enumerate(grads)]
        self.release()
        # A scan that gave up has noted addresses that the batches have not seen.
        self._found[0] = 0
        is_true = len(items) < len(params) and self.bind(groups, params, known, state)
        self.release()
        return items if is_true else {}

    def _fit_gradients(self, groups: Groups, params: list[Any], arrays: list[Any]) -> bool:
        for batch in self._unfused:
            batch.groups = groups
            if not batch.is_current():
                return False
            for index, item in enumerate(batch.items):
                at = item.position - self._first_position
                grad, arrays[at] = arrays[at], None
                if grad is not None and not (
                    self._is_as_planned(item, params[at], grad) and batch.take_gradient(index, grad)
                ):
                    return False
        for item in self._fitted:
            at, lazy = item.position - self._first_position, item.feed is Feed.ROWS
            if (grad := arrays[at]) is not None:
                if not self._is_as_planned(item, params[at], grad):
                    return False
                with naming(item.name):
                    item.grad = fit_gradient(self.host, item.param, grad, lazy)
                if lazy and self.host.dtype(item.grad[1]) != item.blueprint.grad_dtype:
                    return False
                arrays[at] = None if lazy else item.grad
        return True

    def _is_as_planned(self, item: Item, param: Any, grad: Any) -> bool:
        lazy = self._table.settings[item.group]["lazy"] and self.host.is_sparse(grad)
        return param is item.param and bool(lazy) == (item.feed is Feed.ROWS)

    def _weights_overlap(self) -> bool:
        starts = np.concatenate([batch.table[:, 1] for batch in self._fused])
        return bool(len(overlapping(starts, np.concatenate([batch.spans for batch in self._fused]))))

    def release(self) -> None:
        """Lets go of the arrays that were held for the length of a step."""
        self._held = []
        for item in self._in_python:
            item.grad = None
