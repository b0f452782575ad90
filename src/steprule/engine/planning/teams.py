"""Divides a batch on the array path into teams, each of which one run of a loop steps."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property

import numpy as np

from steprule.backends.arrays.pieces import Cohort, Layout
from steprule.backends.arrays.scalars import Known
from steprule.engine.planning.entry import Entry
from steprule.graph.leaves import EXTENTS, POSITION
from steprule.graph.reductions import extents_of


def merged(values: list[float], dtype: str = "float64") -> float | np.ndarray:
    """One number if they are all the same, and otherwise a vector."""
    return values[0] if values.count(values[0]) == len(values) else np.array(values).astype(dtype)


class Team:
    """The entries at `places` in their batch. `are_flat` is None for one that must be stepped whole, and alone."""

    def __init__(self, batch: Sequence[Entry], places: list[int], are_flat: bool | None) -> None:
        self._batch, self.places, self._are_flat = batch, places, are_flat
        self.entries = [batch[at] for at in places]

    def own[Item](self, columns: dict[str, list[Item]]) -> dict[str, list[Item]]:
        """Of lists with an item for each of the batch's entries."""
        if len(self.places) == len(self._batch):
            return columns
        return {key: [column[at] for at in self.places] for key, column in columns.items()}

    @cached_property
    def cohort(self) -> Cohort | None:
        layouts = [Layout(entry.route.geometry.shape, entry.route.geometry.order) for entry in self.entries]
        return None if self._are_flat is None else Cohort(layouts, self._are_flat)

    @cached_property
    def facts(self) -> Known:
        extents = [extents_of(entry.whole_shape) for entry in self.entries]
        facts = {extent: merged([float(each[extent]) for each in extents]) for extent in EXTENTS.values()}
        return {POSITION: merged([entry.noise_key for entry in self.entries], "int32"), **facts}

    def subset(self, is_member: np.ndarray) -> "Team":
        return Team(self._batch, np.array(self.places)[is_member].tolist(), self._are_flat)


def in_teams(batch: Sequence[Entry], are_flat: Mapping[int, bool | None], has_gradient: Sequence[bool]) -> list[Team]:
    """`are_flat` has the places of those that take part."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for at, is_flat in are_flat.items():
        is_alone = is_flat is None or batch[at].shares_memory
        alike[at if is_alone else (batch[at].group, is_flat, has_gradient[at])].append(at)
    return [Team(batch, places, are_flat[places[0]]) for places in alike.values()]
