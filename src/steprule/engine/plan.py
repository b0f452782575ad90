"""Which kernel steps which parameter. A plan is made once, and checked against the live objects before every step."""

from collections import ChainMap
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any

import numpy as np

from steprule.engine.batches import ArrayBatch, FusedBatch
from steprule.engine.groups import GroupTable
from steprule.engine.items import Item, Router, fit_gradient, naming, parameter_name
from steprule.engine.probe import DTYPE_BITS, NEVER, STALE, UNMOVED, UNUSABLE
from steprule.engine.state import Settler
from steprule.kernels.program import STEP
from steprule.storage.array import ITEM_BYTES

State = MutableMapping[Any, dict[str, Any]]
# What a parameter's gradient last looked like: its dtype, whether it needed fitting, and whether it was lazy rows.
Habit = tuple[str, bool, bool]


class Plan:
    """Making one creates or converts state, but only once every parameter has passed its checks."""

    def __init__(
        self,
        router: Router,
        table: GroupTable,
        groups: Sequence[dict[str, Any]],
        members: Sequence[Sequence[Any]],
        grads: list[Any],
        state: State,
        habits: dict[int, Habit],
        first_place: tuple[int, int, int],
    ) -> None:
        self.host, self.version, self.sizes = router.host, table.version, list(map(len, members))
        self._table, self._first_position = table, first_place[0]
        params = [param for group in members for param in group]
        self._duplicates: list[int] = []
        self.items, new_states = self._choose(router, groups, members, grads, state, habits, first_place)
        self._separate_overlapping()
        self.created: list[Hashable] = []
        for item, new in zip(self.items, new_states, strict=True):
            self._install(item, new, state)
        self._owners = [*params, *state, *state.values()]
        self._special = [item for item in self.items if item.path == "array" or habits[item.position][1]]
        self._make_batches(groups, len(params))
        self._expect(len(params))

    def _choose(
        self,
        router: Router,
        groups: Sequence[dict[str, Any]],
        members: Sequence[Sequence[Any]],
        grads: list[Any],
        state: State,
        habits: dict[int, Habit],
        first_place: tuple[int, int, int],
    ) -> tuple[list[Item], list[dict[str, Any]]]:
        items, new_states, seen = [], [], set()
        places = ((group, index, param) for group, params in enumerate(members) for index, param in enumerate(params))
        for at, ((group, index, param), grad) in enumerate(zip(places, grads, strict=True)):
            position, settings = at + first_place[0], self._table.settings[group]
            old = state.get(self.host.state_key(position, param)) or {}
            if id(param) in seen:
                self._duplicates.append(at)
            elif grad is not None or old or position in habits:
                name = parameter_name(groups[group], group + first_place[1], index + first_place[2])
                try:
                    with naming(name):
                        if grad is not None:
                            habits[position] = self._habit(param, grad, settings["lazy"])
                        dtype, _, lazy = habits.setdefault(position, ("", False, False))
                        item = router.item(
                            (position, group, name), param, self._table.recipes[group], settings, dtype, lazy
                        )
                        self.host.check_memory(self.host.local(param), written=True)
                        if grad is not None or old or not item.blueprint.kept:
                            new_states.append(
                                Settler(self.host, item.blueprint, param, item.path).settle(old, settings)
                            )
                            items.append(item)
                except ValueError:
                    # As in torch, nothing is asked of a parameter until it has a gradient.
                    if grad is not None:
                        raise
            seen.add(id(param))
        return items, new_states

    def _habit(self, param: Any, grad: Any, lazy: bool) -> Habit:
        lazy = lazy and self.host.is_sparse(grad)
        fitted = fit_gradient(self.host, param, grad, lazy)
        return self.host.dtype(fitted[1] if lazy else fitted), fitted is not grad or self.host.hides_sign(param), lazy

    def _separate_overlapping(self) -> None:
        """Weights that share memory are stepped one after another, as torch's loop does."""
        for item in self.items:
            item.alone = not item.geometry.dense
        fused = [item for item in self.items if item.path != "array"]
        starts = np.array([self.host.address(self.host.local(item.param)) for item in fused], np.int64)
        lengths = np.array([item.geometry.size * ITEM_BYTES[item.blueprint.weight_dtype] for item in fused], np.int64)
        for at in overlapping(starts, lengths):
            fused[at].path, fused[at].reason, fused[at].alone = "array", "it shares memory with another parameter", True

    def _install(self, item: Item, new: dict[str, Any], state: State) -> None:
        key = self.host.state_key(item.position, item.param)
        private = {STEP.key: new.pop(STEP.key)} if item.blueprint.hides_step and item.path != "gpu" else {}
        if new or key in state:
            if not state.get(key):
                self.created.append(key)
            item.state = state.setdefault(key, {})
            item.state.update(new)
            for stale in item.state.keys() - new.keys():
                del item.state[stale]
        if private:
            item.state = ChainMap(private, item.state)

    def _make_batches(self, groups: Sequence[dict[str, Any]], watched: int) -> None:
        together: dict[Any, list[Item]] = {}
        for item in self.items:
            own = item.position if item.lazy else None
            together.setdefault((item.path, id(item.blueprint), item.device, item.sharding, own), []).append(item)
        self.fused: list[FusedBatch] = []
        self.unfused: list[ArrayBatch] = []
        for items in together.values():
            if items[0].path == "array":
                self.unfused.append(ArrayBatch(self.host, items, groups))
            else:
                self.fused.append(FusedBatch(self.host, items, watched, self._first_position))
                watched += self.fused[-1].watched
        self.batches: list[FusedBatch | ArrayBatch] = [*self.fused, *self.unfused]
        self._lazy = [batch for batch in self.fused if batch.items[0].lazy]
        self._wrapped = any(self.host.local(item.param) is not item.param for item in self.items)
        self.on_device = any(item.path == "gpu" for item in self.items)
        self.is_one_call = len(self.batches) == len(self.fused) == 1 and not self.on_device

    def _kept_arrays(self) -> list[Any]:
        arrays: list[Any] = []
        for batch in self.fused:
            arrays += batch.params
            for getter in batch.getters:
                arrays += map(getter, batch.states)
        return list(map(self.host.local, arrays)) if self._wrapped else arrays

    def _expect(self, count: int) -> None:
        """A gradient must have its weight's layout. One that no batch expects makes the plan stale."""
        self._probe = self.host.probe()
        layouts = np.concatenate([np.full(count, NEVER), self._probe.layouts(self._kept_arrays())])
        if (layouts == UNUSABLE).any():
            raise ValueError("a parameter or its state has no memory that a kernel can use")
        for batch in self.fused:
            sample = self.host.empty(self.host.local(batch.params[0]), batch.blueprint.grad_dtype, (0,))
            grads, weights = batch.sources[:, 0], batch.sources[:, 1]
            layouts[grads] = (layouts[weights] & ~DTYPE_BITS) | (self._probe.layouts([sample])[0] & DTYPE_BITS)
        self._found = np.stack([np.zeros_like(layouts), layouts])
        self.held: list[Any] = []

    def bind(self, groups: Sequence[dict[str, Any]], params: list[Any], grads: list[Any], state: State) -> bool:
        """Points the batches at today's memory, or says that this plan no longer describes it."""
        count = len(params)
        try:
            arrays = self.held = grads + self._kept_arrays()
        except KeyError:
            return False
        for at in self._duplicates:
            arrays[at] = None
        if self._special and not self._take_special_gradients(groups, params, arrays):
            return False
        moved = self._probe.scan([*params, *state, *state.values()], self._owners, arrays, count, self._found)
        if moved == STALE:
            return False
        if moved != UNMOVED:
            for batch in self.fused:
                batch.follow(self._found[0])
            if moved >= count and self._weights_overlap():
                return False
        for batch in self._lazy:
            batch.use_rows(self.host)
        return True

    def _take_special_gradients(self, groups: Sequence[dict[str, Any]], params: list[Any], arrays: list[Any]) -> bool:
        for batch in self.unfused:
            batch.groups = groups
            if not batch.is_current():
                return False
        for item in self._special:
            at = item.position - self._first_position
            if params[at] is not item.param:
                return False
            if (grad := arrays[at]) is not None:
                if item.lazy != bool(self._table.settings[item.group]["lazy"] and self.host.is_sparse(grad)):
                    return False
                with naming(item.name):
                    item.grad = fit_gradient(self.host, item.param, grad, item.lazy)
                if self.host.dtype(item.grad[1] if item.lazy else item.grad) != item.blueprint.grad_dtype:
                    return False
                arrays[at] = None if item.lazy or item.path == "array" else item.grad
        return True

    def _weights_overlap(self) -> bool:
        starts = np.concatenate([batch.table[:, 1] for batch in self.fused])
        return bool(len(overlapping(starts, np.concatenate([batch.weight_bytes for batch in self.fused]))))

    def release(self) -> None:
        """Lets go of the arrays that were held for the length of a step."""
        self.held = []
        for item in self._special:
            item.grad = None


def overlapping(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices of the ranges that meet another."""
    order = np.flatnonzero(lengths)
    order = order[np.argsort(starts[order])]
    starts, ends = starts[order], (starts + lengths)[order]
    meets = np.zeros(len(order), bool)
    meets[1:] = starts[1:] < np.maximum.accumulate(ends)[:-1]
    meets[:-1] |= ends[:-1] > starts[1:]
    return order[meets]
