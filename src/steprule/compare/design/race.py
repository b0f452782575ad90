"""The protocol: locate, then tune and replicate in rounds until the answer is known.

Every decision follows from the records alone. So going on from saved runs is the same as starting again, with those
runs answered from the folder.
"""

from collections.abc import Callable, Iterable, Mapping

from steprule.compare.design.criterion import Criterion
from steprule.compare.design.intervals import FIRST_LOOK
from steprule.compare.design.runs import Record, Run
from steprule.compare.design.standings import Standings, steady_runs
from steprule.compare.design.tuner import Tuner

# Gives the records of some runs, in any order.
CarryOut = Callable[[list[Run]], Iterable[Record]]


def race(tuners: Mapping[str, Tuner], criterion: Criterion, trials: int, rounds: int, carry_out: CarryOut) -> None:
    """Leaves each tuner with its records and its last centre."""

    def advance(batches: Iterable[list[Run]]) -> bool:
        runs = [run for batch in batches for run in batch]
        records = sorted(carry_out(runs), key=lambda record: record["index"]) if runs else []
        for name, tuner in tuners.items():
            tuner.learn([record for record in records if record["entrant"] == name])
        return bool(runs)

    searches = [tuner.locate(trials) for tuner in tuners.values()]
    while advance(next(search, []) for search in searches):
        pass
    live = list(tuners)
    for number in range(1, rounds + 1):
        live = [name for name in live if steady_runs(tuners[name], rounds) is not None]
        advance(tuners[name].round(number) for name in live)
        if FIRST_LOOK <= number < rounds:
            standings = Standings(tuners, criterion, rounds)
            live = [name for name in live if name == standings.leader or not standings.clearly_behind(name)]
            if standings.settled(live):
                return
