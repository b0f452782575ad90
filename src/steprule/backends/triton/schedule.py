"""Packs a series of stages into few launches. On a small model, launches are most of a step's time."""

from typing import NamedTuple

from steprule.graph.leaves import Array
from steprule.graph.passes import Pass, Stage


class Sweep(NamedTuple):
    """The `passes` whose loops one launch runs, in no order. If there are `heads`, another launch runs those first."""

    passes: list[Pass]
    heads: list[Pass]


class Schedule:
    """`call_input` is the array on which the engine calls a function, after the pass that stores it."""

    def __init__(self, stages: list[Stage], call_input: Array | None = None) -> None:
        self.sweeps: list[Sweep] = []
        # The heads of the latest launch that runs any, and the totals that were still unknown at that launch.
        latest_heads: list[Pass] = []
        unknown: set[Array] = set()
        for stage in stages:
            for at, passes in enumerate(_independent(stage, call_input)):
                self.sweeps.append(Sweep(passes, []))
                # The last stage may run alone, and no counter may advance before its own pass.
                must_wait = (stage is stages[-1] and at == 0) or any(each.counters for each in passes)
                if not latest_heads or must_wait or not unknown.isdisjoint(numbers_read_by(passes)):
                    latest_heads, unknown = self.sweeps[-1].heads, set()
                latest_heads += passes
                unknown.update(array for each in passes for array in each.tensor_totals)

        passes = [each for stage in stages for each in stage]
        self.totals = [array for each in passes for array in each.totals]
        # In a tensor's row of scalars, each pass has a cell that says whether it is active, and then its own.
        self.first_cell: dict[Pass, int] = {}
        self.cells = 0
        for each in passes:
            self.first_cell[each] = self.cells
            self.cells += 1 + len(each.scalars)


def numbers_read_by(passes: list[Pass]) -> list[Array]:
    """The arrays that their heads load."""
    symbols = dict.fromkeys(symbol for each in passes for symbol in each.head)
    return [symbol.detail for symbol in symbols if isinstance(symbol.detail, Array)]


def _independent(stage: Stage, call_input: Array | None) -> list[list[Pass]]:
    """Runs of passes in which none writes what another reads."""
    runs: list[list[Pass]] = []
    for each in stage:
        if not runs or any(_clash(earlier, each) or call_input in earlier.stores for earlier in runs[-1]):
            runs.append([])
        runs[-1].append(each)
    return runs


def _clash(one: Pass, other: Pass) -> bool:
    return not (one.stores.keys().isdisjoint(other.loads) and other.stores.keys().isdisjoint(one.loads))
