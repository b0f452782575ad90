"""Times contenders in turns, so that whatever else the machine does touches them all alike."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any

OURS, LIMIT, COMPILED = "steprule", "memory limit", "torch.compile"
Call = Callable[[], Any]


@dataclass
class Cell:
    """One row of results: the median seconds of each contender. `OURS` is among them, and perhaps `LIMIT`."""

    work: str
    shapes: str
    seconds: dict[str, float]
    bytes_moved: int | None = None
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def best_peer(self) -> str:
        return min((name for name in self.seconds if name not in (OURS, LIMIT, COMPILED)), key=self.seconds.__getitem__)

    @property
    def speedup(self) -> float:
        return self.seconds[self.best_peer] / self.seconds[OURS]


def wall_time(call: Call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def race(
    contenders: Mapping[str, Call],
    seconds: float,
    before: Mapping[str, Call] | None = None,
    clock: Callable[[Call], float] = wall_time,
) -> dict[str, float]:
    """The median time of each call. `before` gives a contender untimed work to do ahead of each call.

    There are five rounds. In each, a contender runs for its share of `seconds`, and at least once.
    """
    rounds, samples = 5, {name: list[float]() for name in contenders}
    # The first round warms up and compiles.
    for round_number in range(rounds + 1):
        for name, call in contenders.items():
            times: list[float] = []
            ends = time.perf_counter() + seconds / rounds / len(contenders)
            while len(times) < (1 if round_number else 2) or time.perf_counter() < ends:
                if before and name in before:
                    before[name]()
                times.append(clock(call))
            samples[name] += times if round_number else []
    return {name: median(times) for name, times in samples.items()}
