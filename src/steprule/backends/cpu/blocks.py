"""Emits a pass that has values for blocks, several blocks at a time.

One block's scales are a long chain of scalar operations, which its elements would have to wait for. So the pass is cut
into phases at its block maxima. Each phase computes the values of a batch of blocks, one in each lane of a vector,
and then loops over the batch's elements. Buffers on the stack carry values from one of these to the next.
"""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from steprule.backends.cpu.arithmetic import BOOL, Arithmetic
from steprule.backends.cpu.memory import TileMemory
from steprule.backends.cpu.native import I32, I64
from steprule.graph.leaves import Stores
from steprule.graph.passes import Pass
from steprule.graph.shapes import BLOCK, Varies
from steprule.graph.symbols import Symbol
from steprule.storage.blocks import BLOCK_LENGTH

BATCH_BLOCKS = 16
BATCH_LENGTH = BATCH_BLOCKS * BLOCK_LENGTH
# A block's maximum is kept as this many candidates, until the whole batch's are reduced together.
_CANDIDATES = 16


class Work(NamedTuple):
    """What one turn of a loop computes, stores and adds up, and the block maxima that it finds candidates for."""

    body: list[Symbol]
    stores: Stores
    totals: Stores
    maxima: list[Symbol]


class Phase(NamedTuple):
    for_blocks: Work
    for_elements: Work

    def work_for(self, varies: Varies) -> Work:
        return self.for_blocks if varies is BLOCK else self.for_elements


def phases_of(each: Pass) -> list[Phase]:
    """Only the last phase stores or adds up, so every load sees the old value."""
    numbers = _phase_numbers(each)
    phases = [Phase(Work([], {}, {}, []), Work([], {}, {}, [])) for _ in range(max(numbers.values()) + 1)]
    for symbol in each.body:
        phases[numbers[symbol]].work_for(symbol.varies).body.append(symbol)
        if symbol.op == "block_max":
            phases[numbers.get(symbol.args[0], 0)].for_elements.maxima.append(symbol)
    for array, value in each.stores.items():
        phases[-1].work_for(array.varies).stores[array] = value
    phases[-1].for_elements.totals.update(each.totals)
    return phases


def _phase_numbers(each: Pass) -> dict[Symbol, int]:
    """Loads come as late as they can, and the rest as soon as its arguments are there, so that little is carried.

    A comparison comes late too, because its bits are slow to carry.
    """

    def as_early_as_possible(floors: dict[Symbol, int]) -> dict[Symbol, int]:
        numbers: dict[Symbol, int] = {}
        for symbol in each.body:
            ready = max((numbers.get(arg, 0) for arg in symbol.args), default=0) + (symbol.op == "block_max")
            numbers[symbol] = max(ready, floors.get(symbol, 0))
        return numbers

    latest = dict.fromkeys(each.body, max(as_early_as_possible({}).values()))
    for symbol in reversed(each.body):
        for arg in latest.keys() & set(symbol.args):
            latest[arg] = min(latest[arg], latest[symbol] - (symbol.op == "block_max"))
    late = [symbol for symbol in each.body if symbol.op == "leaf" or symbol.kind == "bool"]
    return as_early_as_possible({symbol: latest[symbol] for symbol in late})


def _needed_by(work: Work) -> list[Symbol]:
    """The values of blocks and elements that it does not compute itself."""
    args = (arg for symbol in work.body if symbol.op != "block_max" for arg in symbol.args)
    used, own = dict.fromkeys([*args, *work.stores.values(), *work.totals.values()]), set(work.body)
    return [symbol for symbol in used if symbol.varies and symbol not in own]


class Batch:
    """The buffers for the batch of blocks that begins at element `start`."""

    def __init__(self, outside: Arithmetic, phases: list[Phase], start: ir.Value) -> None:
        self._builder, self._start = outside.builder, start
        works = [work for phase in phases for work in phase]
        # Vectors of bits are packed in memory, so a comparison is kept as an integer.
        types = {**outside.types, "bool": I32}
        self._buffers = {
            symbol: self._buffer(types[symbol.kind], BATCH_BLOCKS if symbol.varies is BLOCK else BATCH_LENGTH)
            for symbol in dict.fromkeys(symbol for work in works for symbol in _needed_by(work))
        }
        maxima = (symbol for work in works for symbol in work.maxima)
        self._candidates = {symbol: self._buffer(I32, BATCH_BLOCKS * _CANDIDATES) for symbol in maxima}
        for buffer in self._candidates.values():
            self._store(ir.VectorType(I32, BATCH_BLOCKS * _CANDIDATES)(None), buffer, I64(0))

    def run_for_blocks(self, work: Work, arithmetic: Arithmetic, memory: TileMemory, ahead: ir.Value) -> None:
        """`arithmetic` has a lane for each block. `ahead` counts elements."""
        for symbol in _needed_by(work):
            self._recall(symbol, arithmetic, I64(0), BATCH_BLOCKS)
        for symbol in work.body:
            if symbol.op == "leaf":
                memory.prefetch(symbol.detail, self._builder.udiv(ahead, I64(BLOCK_LENGTH)))
                arithmetic.values[symbol] = memory.load(symbol.detail)
            elif symbol.op == "block_max":
                candidates = self._load(self._candidates[symbol], I64(0), BATCH_BLOCKS * _CANDIDATES)
                arithmetic.values[symbol] = arithmetic.largest_of_neighbours(candidates, BATCH_BLOCKS)
            else:
                arithmetic.emit(symbol)
        self._keep(work, arithmetic, I64(0))
        for array, value in work.stores.items():
            memory.store(array, value)

    def begin_tile(self, work: Work, arithmetic: Arithmetic, first: ir.Value) -> None:
        element, block = self._place_of(first)
        for symbol in _needed_by(work):
            if symbol.varies is BLOCK:
                self._recall(symbol, arithmetic, block, None)
            else:
                self._recall(symbol, arithmetic, element, arithmetic.lanes)

    def end_tile(self, work: Work, arithmetic: Arithmetic, first: ir.Value) -> None:
        element, block = self._place_of(first)
        self._keep(work, arithmetic, element)
        at = self._builder.mul(block, I64(_CANDIDATES))
        for symbol in work.maxima:
            largest = self._load(self._candidates[symbol], at, _CANDIDATES)
            values = arithmetic.masked(arithmetic.get(symbol.args[0], as_vector=True))
            for lane in range(0, arithmetic.lanes, _CANDIDATES):
                part = arithmetic.picked(values, range(lane, lane + _CANDIDATES))
                largest = arithmetic.call("smax", largest.type, largest, part)
            self._store(largest, self._candidates[symbol], at)

    def _place_of(self, first: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A tile's first element and its block, counted from the start of the batch."""
        element = self._builder.sub(first, self._start)
        return element, self._builder.udiv(element, I64(BLOCK_LENGTH))

    def _keep(self, work: Work, arithmetic: Arithmetic, at: ir.Value) -> None:
        for symbol in work.body:
            if buffer := self._buffers.get(symbol):
                self._store(arithmetic.convert(arithmetic.get(symbol), buffer.allocated_type), buffer, at)

    def _recall(self, symbol: Symbol, arithmetic: Arithmetic, at: ir.Value, lanes: int | None) -> None:
        value = self._load(self._buffers[symbol], at, lanes)
        arithmetic.values[symbol] = arithmetic.convert(value, BOOL) if symbol.kind == "bool" else value

    def _buffer(self, kind: ir.Type, length: int) -> ir.AllocaInstr:
        buffer = cgutils.alloca_once(self._builder, kind, length)
        buffer.align = 64
        return buffer

    def _load(self, buffer: ir.AllocaInstr, at: ir.Value, lanes: int | None) -> ir.Value:
        kind = ir.VectorType(buffer.allocated_type, lanes) if lanes else buffer.allocated_type
        return self._builder.load(self._pointer(buffer, at, kind), align=4)

    def _store(self, value: ir.Value, buffer: ir.AllocaInstr, at: ir.Value) -> None:
        self._builder.store(value, self._pointer(buffer, at, value.type), align=4)

    def _pointer(self, buffer: ir.AllocaInstr, at: ir.Value, kind: ir.Type) -> ir.Value:
        return self._builder.bitcast(self._builder.gep(buffer, [at]), kind.as_pointer())
