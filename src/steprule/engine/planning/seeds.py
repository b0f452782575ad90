"""Draws the rounding seeds of 16-bit weights from the values and gradients of their first step.

Noise that followed from the count alone would move the same elements under each new optimizer, as in the rounds of
federated averaging. Replicas have equal weights and gradients, so they draw equal seeds.
"""

import zlib
from collections.abc import Hashable, Sequence

import numpy as np

from steprule.backends.arrays.library import Tensor
from steprule.engine.host import Arrays, Host
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.gradients import Handling
from steprule.storage.bits import ITEM_BYTES
from steprule.storage.noise import SEED, SEEDS, UNDRAWN
from steprule.storage.weights import REMAINDER

# They give each place in a vector a 16-bit factor of its own.
_SPREAD, _PRIME = 40503, 65521
# Of a longer vector only some places get a factor, which bounds the temporaries.
_MOST_PLACES = 2**16


def is_undrawn(entry: Entry) -> bool:
    return entry.route.program.has_seed and float(entry.state[SEED]) == UNDRAWN


def draw_seeds(host: Host, entries: Sequence[Entry], grads: Sequence[Tensor | None]) -> None:
    """The processes that share a tensor must hold one number, since a distributed checkpoint saves only one."""
    by_peers: dict[tuple[Hashable, ...], list[Entry]] = {}
    for entry in filter(is_undrawn, entries):
        by_peers.setdefault(tuple(split.peers for split in entry.route.sharding or ()), []).append(entry)
    for all_peers, members in by_peers.items():
        numbers: Sequence[float] = [float(_checksum(host, entry, grads[entry.index])) for entry in members]
        for peers in all_peers:
            assert host.processes
            numbers = host.processes.add_numbers(numbers, peers)
        for entry, number in zip(members, numbers, strict=True):
            host.arrays.assign(entry.state[SEED], float(number) % SEEDS)


def _checksum(host: Host, entry: Entry, grad: Tensor | None) -> int:
    sources = [host.arrays.local(each) for each in (entry.param, entry.state.get(REMAINDER)) if each is not None]
    if grad is not None:
        is_rows = entry.handling is Handling.LAZY_ROWS
        sources.append(host.gradients.sparse_rows(grad)[1] if is_rows else host.gradients.dense(entry.param, grad))
    digests = [each for local in sources if host.arrays.has_values(local) for each in _digests(host.arrays, local)]
    return zlib.crc32(np.array(digests, "<i8").tobytes())


def _digests(arrays: Arrays, local: Tensor) -> list[int]:
    """Of the rows' and the columns' bits. Integer sums wrap, so they are the same in any order and on any device."""
    xp, integers = arrays.library.xp, f"int{8 * ITEM_BYTES[arrays.dtype(local)]}"
    bits = arrays.library.bitcast(local, integers)
    axes = (0, tuple(range(1, bits.ndim))) if bits.ndim > 1 else ()
    digests = []
    for sums in [xp.sum(bits, axis=each, dtype=getattr(xp, integers)) for each in axes] or [bits]:
        whole = sums.reshape(-1)
        vector = whole[:: len(whole) // _MOST_PLACES + 1]
        places = xp.arange(1, len(vector) + 1, dtype=xp.int64, device=vector.device)
        digest = xp.sum(vector * (places * _SPREAD % _PRIME + 1)) + xp.sum(whole, dtype=whole.dtype)
        digests.append(digest.item())
    return digests
