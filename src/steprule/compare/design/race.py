"""The protocol: locate, then tune and replicate in rounds until the answer is known.

Every decision follows from the records alone. So going on from saved runs is the same as starting again, with those
runs answered from the folder.
"""

from collections.abc import Callable, Iterable, Mapping

from steprule.compare.design.criterion import Criterion
from steprule.compare.design.intervals import FIRST_LOOK
from steprule.compare.design.runs import CENTRE, Record, Run
from steprule.compare.design.standings import Standings, steady_runs
from steprule.compare.design.tuner import Tuner

# Gives the records of some runs, in any order.
CarryOut = Callable[[list[Run]], Iterable[Record]]


def race(tuners: Mapping[str, Tuner], criterion: Criterion, trials: int, rounds: int, carry_out: CarryOut) -> None:
    """Leaves each tuner with its records and its last centre."""

    def advance(batches: Iterable[list[Run]]) -> list[Record]:
        runs = [run for batch in batches for run in batch]
        records = sorted(carry_out(runs), key=lambda record: record["index"]) if runs else []
        for name, tuner in tuners.items():
            tuner.learn([record for record in records if record["entrant"] == name])
        return records

    def lagging(number: int) -> list[Tuner]:
        own = (tuners[name] for name in live)
        return [tuner for tuner in own if len(tuner.centre_runs) < number and steady_runs(tuner, rounds) is not None]

    searches = [tuner.locate(trials) for tuner in tuners.values()]
    while advance(next(search, []) for search in searches):
        pass
    live = list(tuners)
    for number in range(1, rounds + 1):
        while records := advance(tuner.next_round() for tuner in lagging(number)):
            if any(record["phase"] == CENTRE and record["diverged"] is not None for record in records):
                # Those that were dropped on the strength of that entrant come back, and catch up.
                standings = Standings(tuners, criterion, rounds)
                live = [name for name in tuners if name in live or not standings.clearly_behind(name)]
        if FIRST_LOOK <= number < rounds:
            standings = Standings(tuners, criterion, rounds)
            live = [name for name in live if steady_runs(tuners[name], rounds) is not None]
            live = [name for name in live if name == standings.leader or not standings.clearly_behind(name)]
            if standings.settled(live):
                return
