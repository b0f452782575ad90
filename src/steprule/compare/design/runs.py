"""A run: what is asked for, and what comes back."""

import functools
import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steprule.compare.design.ranges import Settings

# What a run is for. Only a centre run, whose settings were chosen before its seed was seen, counts as evidence.
# An earlier run is one that a folder in format 1 held.
LOCATE, DEFAULTS, CENTRE, PROBE, EARLIER = "locate", "defaults", "centre", "probe", "earlier"
# Format 1 used streams 0 to 2, and its runs must not share a seed with a round.
_SEED_STREAM, _OFFSET_STREAM = 3, 4

# A finished run, as saved: the fields of its `Run`, and its outcome.
Record = dict[str, Any]


class Seeds(NamedTuple):
    """Separate random streams. Every entrant gets the same three, which pairs their runs."""

    weights: int
    batches: int
    dropout: int


@dataclass(frozen=True)
class Run:
    """Round 0 is the search for a starting point. `index` counts an entrant's runs within a round."""

    entrant: str
    phase: str
    round: int
    index: int
    seeds: Seeds
    settings: Settings

    @property
    def id(self) -> str:
        # A name can hold any character, so a hash of it names the file.
        return f"{hashlib.sha256(self.entrant.encode()).hexdigest()[:10]}-{self.round}-{self.index}"

    def record(self) -> Record:
        return {"id": self.id} | vars(self) | {"seeds": self.seeds._asdict()}


@functools.lru_cache(maxsize=64)
def round_seeds(seed: int, number: int) -> Seeds:
    words = np.random.SeedSequence([seed, _SEED_STREAM, number]).generate_state(3)
    return Seeds(*(words >> 1).tolist())  # 31 bits suit every framework


def grid_offset(seed: int) -> float:
    """Where, from 0 to 1, the first trials lie within their cells. All entrants share it, so that none is luckier."""
    return np.random.default_rng([seed, _OFFSET_STREAM]).random()
