"""Stacks matrices, for a program that calls a function of a whole matrix between its last two passes.

Each stack is a batch of its own. The stacks take turns with one buffer, so the memory needed is that of one stack.
"""

import math
from collections.abc import Hashable, Iterable
from itertools import batched, groupby

from steprule.backends.arrays.library import Tensor
from steprule.engine.host import Host
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.workspace import Workspace
from steprule.graph.calls import MatrixLibrary
from steprule.graph.shapes import Shape
from steprule.program import MatrixCall

# Enough for batched products to be efficient, and little enough for a stack and its temporaries to stay in the cache.
_ELEMENTS_ON_A_CPU, _ELEMENTS_ELSEWHERE = 2**21, 2**24


def _call(entry: Entry) -> MatrixCall:
    assert entry.route.program.matrix_call
    return entry.route.program.matrix_call


def _layout(entry: Entry) -> tuple[Shape, tuple[int, ...]]:
    """It goes by the whole tensor, so that all of its shards' processes agree."""
    return entry.whole_shape, () if entry.route.sharding else entry.route.geometry.order


def in_stacks(host: Host, entries: list[Entry]) -> list[list[Entry]]:
    """Divides a batch into stacks of bounded size, in each of which the function can take all matrices at once."""
    families: dict[Hashable, list[Entry]] = {}
    for entry in sorted(entries, key=_layout):
        family = entry.whole_shape if entry.route.sharding else _call(entry).function.family(entry.whole_shape)
        families.setdefault(family, []).append(entry)
    stacks = []
    for members in families.values():
        first = members[0]
        on_cpu = first.route.path == "cpu" and not first.route.sharding
        limit = _ELEMENTS_ON_A_CPU if on_cpu else _ELEMENTS_ELSEWHERE
        sharers = host.processes.count_sharers(first.param) if host.processes else 1
        # An even number for each process, which two threads can share.
        stacks += _filled(batched(members, 2 * sharers), limit * sharers)
    return stacks


def _filled(units: Iterable[tuple[Entry, ...]], limit: int) -> list[list[Entry]]:
    """Each stack takes whole units while their elements are within the limit, and at least one."""
    stacks: list[list[Entry]] = []
    room = 0
    for unit in units:
        size = sum(math.prod(entry.whole_shape) for entry in unit)
        if not stacks or size > room:
            stacks.append([])
            room = limit
        stacks[-1] += unit
        room -= size
    return stacks


class Stack:
    """Points each entry's scratch at its place in `buffer`, where those of one layout lie together."""

    def __init__(self, host: Host, entries: list[Entry], buffer: Tensor, library: MatrixLibrary) -> None:
        self._host, self._first, self._library = host, entries[0], library
        self._function = _call(entries[0]).function
        self._in_memory_order: list[Tensor] = []
        for _, alike in groupby(entries, key=_layout):
            members = list(alike)
            local = members[0].route.geometry
            used, buffer = buffer[: len(members) * local.size], buffer[len(members) * local.size :]
            matrices = used.reshape(len(members), *(local.shape[axis] for axis in local.order))
            self._in_memory_order.append(matrices)
            self._as_weights = matrices if local.order == (0, 1) else host.arrays.library.transposed(matrices)
            for entry, matrix in zip(members, self._as_weights, strict=True):
                entry.scratch[_call(entry).array.key] = matrix

    def call_function(self, *unused: object) -> None:
        arrays, processes = self._host.arrays, self._host.processes
        if processes and self._first.route.sharding:
            # A sharded stack has just one layout.
            result = processes.map_whole_matrices(self._on_one, self._as_weights, self._first.param)
            arrays.assign(self._as_weights, result)
        elif self._first.route.geometry.size:
            results = self._function(self._library, self._in_memory_order)
            for matrices, result in zip(self._in_memory_order, results, strict=True):
                arrays.assign(matrices, result)

    def _on_one(self, matrices: Tensor) -> Tensor:
        return self._function(self._library, [matrices])[0] if math.prod(matrices.shape) else matrices


def make_stacks(host: Host, batches: list[list[Entry]]) -> list[Stack]:
    """Those of one device and dtype share a buffer and a workspace."""
    arrays, shared = host.arrays, {}

    def kind(entries: list[Entry]) -> tuple[object, str]:
        return arrays.local(entries[0].param).device, _call(entries[0]).array.dtype

    def size(entries: list[Entry]) -> int:
        return sum(entry.route.geometry.size for entry in entries)

    for entries in sorted(batches, key=size, reverse=True):
        if kind(entries) not in shared:
            buffer = arrays.empty(arrays.local(entries[0].param), _call(entries[0]).array.dtype, (size(entries),))
            arrays.assign(buffer, 0.0)
            # Other devices' allocators reuse memory by themselves, and know what a CUDA graph has recorded.
            library: MatrixLibrary = Workspace(arrays) if str(buffer.device) == "cpu" else arrays.library
            shared[kind(entries)] = buffer, library
    return [Stack(host, entries, *shared[kind(entries)]) for entries in batches]
