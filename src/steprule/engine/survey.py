"""Goes through the parameters one by one, in Python. This is the slow, thorough check that a plan starts from."""

from collections import ChainMap
from collections.abc import Hashable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from steprule.engine.groups import GroupTable
from steprule.engine.items import Feed, Habit, Item, Router, fit_gradient, naming, parameter_name
from steprule.engine.state import Settler
from steprule.kernels.program import STEP

State = MutableMapping[Any, dict[str, Any]]
Groups = Sequence[dict[str, Any]]


class Survey:
    """`first_place` is the first parameter's position, group and index, if these are part of a larger optimizer."""

    def __init__(self, router: Router, table: GroupTable, first_place: tuple[int, int, int]) -> None:
        self.host, self.router, self.table, self.first_place = router.host, router, table, first_place
        # Only hints: they say what to expect of a gradient that is absent just now.
        self._habits: dict[int, Habit] = {}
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
                            settled.append((item, self._settle(item, old or {})))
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
        place = (at + self.first_place[0], group, name)
        item = self.router.item(place, param, self.table.recipes[group], settings, self._habits.get(at, Habit()))
        self.host.check_memory(self.host.local(param), written=True)
        return item

    def _settle(self, item: Item, old: Mapping[str, Any]) -> dict[str, Any]:
        return Settler(self.host, item.blueprint, item.param, item.path).settle(old, self.table.settings[item.group])

    def _habit(self, param: Any, grad: Any, lazy_group: bool) -> Habit:
        host = self.host
        if lazy_group and host.is_sparse(grad):
            return Habit(host.dtype(fit_gradient(host, param, grad, lazy=True)[1]), Feed.ROWS)
        fitted = fit_gradient(host, param, grad, lazy=False)
        if fitted is grad and not host.hides_sign(param):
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
        if new or key in state:
            if not state.get(key):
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
