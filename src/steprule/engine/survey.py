"""Goes through the parameters one by one, in Python. This is the slow, thorough check that a plan starts from."""

from collections import ChainMap
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from steprule.engine.groups import GroupTable
from steprule.engine.items import Feed, Habit, Item, Router, fit_gradient, naming, parameter_name
from steprule.engine.sharing import WorkingCopy
from steprule.engine.state import Settler, plain_keys
from steprule.kernels.program import STEP
from steprule.storage.weights import REMAINDER

State = MutableMapping[Any, dict[str, Any]]
Groups = Sequence[dict[str, Any]]


class Survey:
    """`first_place` is the first parameter's position, group and index, if these are part of a larger optimizer."""

    def __init__(self, router: Router, table: GroupTable, first_place: tuple[int, int, int]) -> None:
        self.host, self.router, self.table, self.first_place = router.host, router, table, first_place
        # Only hints: they say what to expect of a gradient that is absent just now.
        self._habits: dict[int, Habit] = {}
        # By their identity and their weight's dtype, which gives their bits a meaning.
        self._remainders: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()
        self.duplicates: list[int] = []
        self.created: list[Hashable] = []

    def items(
        self,
        groups: Groups,
        members: Sequence[Sequence[Any]],
        grads: list[Any],
        state: State,
        trusted: Mapping[int, Item],
    ) -> list[Item]:
        """Those that can be stepped. State is created or converted, but only once all have passed their checks."""
        items, settled, seen, self.duplicates = [], [], set(), []
        places = ((group, index, param) for group, params in enumerate(members) for index, param in enumerate(params))
        for at, ((group, index, param), grad) in enumerate(zip(places, grads, strict=True)):
            position = at + self.first_place[0]
            if id(param) in seen:
                self.duplicates.append(at)
            elif at in trusted:
                items.append(trusted[at])
            elif (old := state.get(self.host.state_key(position, param))) or grad is not None or at in self._habits:
                name = parameter_name(groups[group], group + self.first_place[1], index + self.first_place[2])
                try:
                    with naming(name):
                        item = self._item(at, group, name, param, grad)
                        if grad is not None or old or not item.blueprint.kept:
                            self._expand_if_edited(item, old or {})
                            new = self._settle(item, old or {})
                            # With no count in the state, a new buffer would pass for one that has had its first step.
                            if grad is not None or not item.blueprint.hides_step or new[STEP.key]:
                                settled.append((item, new))
                                items.append(item)
                except ValueError:
                    # As in torch, nothing is asked of a parameter until it has a gradient.
                    if grad is not None:
                        raise
            seen.add(id(param))
        self._separate_overlapping(items)
        for item, new in settled:
            self._install(item, new, state)
        return items

    def create_state(self, groups: Groups, state: State) -> None:
        """Without waiting for gradients. What cannot be stepped is reported when it first has one."""
        places = ((group, param) for group, settings in enumerate(groups) for param in settings["params"])
        for at, (group, param) in enumerate(places):
            with suppress(ValueError):
                state[self.host.state_key(at, param)] = self._settle(self._item(at, group, "", param, None), {})

    def _item(self, at: int, group: int, name: str, param: Any, grad: Any) -> Item:
        settings = self.table.settings[group]
        if grad is not None:
            self._habits[at] = self._habit(param, grad, settings["lazy"])
        habit = self._habits.get(at, Habit())
        if habit.feed is Feed.AS_GIVEN and self.host.hides_sign(param):
            habit = Habit(habit.dtype, Feed.FITTED if settings["lazy"] else Feed.UNWRAPPED)
        place = (at + self.first_place[0], group, name)
        item = self.router.item(place, param, self.table.recipes[group], settings, habit)
        self.host.check_memory(self.host.local(param), written=True)
        return item

    def _expand_if_edited(self, item: Item, old: Mapping[str, Any]) -> None:
        """8 bits cannot hold every edit, such as a first moment over a second moment of zero."""
        blueprint = item.blueprint
        edited = [key for key in plain_keys(blueprint.recipe.rule) if key in old]
        if blueprint.state_dtype == "int8" and edited:
            if any(self.host.is_shared(old[key]) for key in edited):
                raise ValueError("its state is in shared memory, and would leave it to become 8-bit state")
            item.compact_blueprint = blueprint
            item.blueprint = self.router.interned(replace(blueprint, state_dtype=blueprint.precision))

    def compact(self, item: Item, state: State) -> None:
        """Turns edited state back into 8 bits. The item's plan is then out of date."""
        item.blueprint = item.compact_blueprint or item.blueprint
        self._install(item, self._settle(item, state[self.host.state_key(item.position, item.param)]), state)

    def _settle(self, item: Item, old: Mapping[str, Any]) -> dict[str, Any]:
        other_dtype = "float16" if item.blueprint.weight_dtype == "bfloat16" else "bfloat16"
        if (id(old.get(REMAINDER)), other_dtype) in self._remainders:
            old = {**old, REMAINDER: None}
        return Settler(self.host, item.blueprint, item.param, item.path).settle(old, self.table.settings[item.group])

    def _habit(self, param: Any, grad: Any, lazy_group: bool) -> Habit:
        host = self.host
        if lazy_group and host.is_sparse(grad):
            return Habit(host.dtype(fit_gradient(host, param, grad, lazy=True)[1]), Feed.ROWS)
        fitted = fit_gradient(host, param, grad, lazy=False)
        if fitted is grad:
            return Habit(host.dtype(fitted), Feed.AS_GIVEN)
        local = host.gradient(param, grad)
        in_place = not lazy_group and host.is_plain(local) and host.address(local) == host.address(fitted)
        return Habit(host.dtype(fitted), Feed.UNWRAPPED if in_place else Feed.FITTED)

    def _separate_overlapping(self, items: list[Item]) -> None:
        """Weights that share memory are stepped one after another, as torch's loop does."""
        pairs = ((item, self.host.local(item.param)) for item in items)
        plain = [(item, weight) for item, weight in pairs if item.path != "array" or self.host.is_plain(weight)]
        starts = np.array([self.host.address(weight) for _, weight in plain], np.int64)
        for at in overlapping(starts, np.array([item.span for item, _ in plain], np.int64)):
            item = plain[at][0]
            item.path, item.reason, item.alone = "array", "its memory meets another parameter's", True

    def _install(self, item: Item, new: dict[str, Any], state: State) -> None:
        key = self.host.state_key(item.position, item.param)
        private = {STEP.key: new.pop(STEP.key)} if item.blueprint.hides_step and item.path != "gpu" else {}
        if REMAINDER in new:
            self._remainders[id(new[REMAINDER]), item.blueprint.weight_dtype] = new[REMAINDER]
        old = state.get(key) or {}
        for name in (STEP.key, *(slot.key for slot in item.blueprint.recipe.rule.state.values())):
            if name in new and new[name] is not old.get(name) and self.host.is_shared(old.get(name)):
                private[name], new[name] = new[name], old[name]
                item.working_copies.append(WorkingCopy(self.host, old, name, private[name]))
        if new or key in state:
            if all(value is None for value in old.values()):
                self.created.append(key)
            item.state = state.setdefault(key, {})
            item.state.update(new)
            for stale in item.state.keys() - new.keys():
                del item.state[stale]
        if private:
            item.state = ChainMap(private, item.state)


def overlapping(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices of the ranges that meet another."""
    order = np.flatnonzero(lengths)
    order = order[np.argsort(starts[order])]
    starts, ends = starts[order], (starts + lengths)[order]
    meets = np.zeros(len(order), bool)
    meets[1:] = starts[1:] < np.maximum.accumulate(ends)[:-1]
    meets[:-1] |= ends[:-1] > starts[1:]
    return order[meets]
