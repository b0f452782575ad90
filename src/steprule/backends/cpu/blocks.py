"""Emits a pass that has values for blocks, several blocks at a time.

One block's scales are a long chain of scalar operations, which its elements would have to wait for. So the pass is cut
into phases at its block maxima. Each phase computes the values of a batch of blocks, one in each lane of a vector,
and then loops over the batch's elements. Buffers on the stack carry values from one of these to the next.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from steprule.backends.cpu.arithmetic import BOOL, Arithmetic
from steprule.backends.cpu.memory import TileMemory
from steprule.backends.cpu.native import I32, I64
from steprule.graph.leaves import Array, Stores
from steprule.graph.passes import Pass
from steprule.graph.shapes import BLOCK, Varies
from steprule.graph.symbols import Symbol, ordered
from steprule.storage.bits import ITEM_BYTES
from steprule.storage.blocks import BLOCK_LENGTH

# A batch covers this much of the weight. With more, its buffers and arrays would not fit in the first cache.
_BATCH_BYTES = 4096


def batch_length(weight: Array) -> int:
    """In elements."""
    return _BATCH_BYTES // ITEM_BYTES[weight.dtype]


class Work(NamedTuple):
    """What one turn of a loop computes, stores and adds up, and the block maxima that it finds candidates for."""

    body: list[Symbol]
    stores: Stores
    totals: Stores
    maxima: list[Symbol]

    @property
    def outputs(self) -> list[Symbol]:
        return [*self.stores.values(), *self.totals.values(), *(symbol.args[0] for symbol in self.maxima)]


class Phase(NamedTuple):
    for_blocks: Work
    for_elements: Work

    def work_for(self, varies: Varies) -> Work:
        return self.for_blocks if varies is BLOCK else self.for_elements


def phases_of(each: Pass) -> list[Phase]:
    """A value is computed in the first phase that needs it. Only the last stores, so every load sees the old value."""
    # How many block maxima must be found, one after another, before a value can be computed.
    waits: dict[Symbol, int] = {}
    for symbol in each.body:
        waits[symbol] = max((waits.get(arg, 0) for arg in symbol.args), default=0) + (symbol.op == "block_max")
    phases = [Phase(Work([], {}, {}, []), Work([], {}, {}, [])) for _ in range(max(waits.values()) + 1)]
    for symbol in each.body:
        if symbol.op == "block_max":
            phases[waits[symbol] - 1].for_elements.maxima.append(symbol)
    for array, value in each.stores.items():
        phases[-1].work_for(array.varies).stores[array] = value
    phases[-1].for_elements.totals.update(each.totals)

    done: set[Symbol] = set()
    for phase in phases:
        for symbol in ordered((value for work in phase for value in work.outputs), stop_at=done):
            if symbol.varies and symbol not in done:
                phase.work_for(symbol.varies).body.append(symbol)
        done.update(*(work.body for work in phase))
    return phases


def _needed_by(work: Work) -> list[Symbol]:
    """The values of blocks and elements that it does not compute itself."""
    args = (arg for symbol in work.body if symbol.op != "block_max" for arg in symbol.args)
    used, own = dict.fromkeys([*args, *work.outputs]), set(work.body)
    return [symbol for symbol in used if symbol.varies and symbol not in own]


class Batch:
    """The buffers for a batch of blocks. `start` is the first element of the batch that they hold just now."""

    def __init__(self, outside: Arithmetic, phases: list[Phase], length: int) -> None:
        self.blocks = length // BLOCK_LENGTH
        self._outside, self._builder, self.start = outside, outside.builder, I64(0)
        # A block's maximum is kept as this many candidates, until the whole batch's are reduced together.
        # Half a tile is one register, and more would crowd out the loop's other values.
        self._width = outside.lanes // 2
        works = [work for phase in phases for work in phase]
        # Vectors of bits are packed in memory, so a comparison is kept as an integer.
        types = {**outside.types, "bool": I32}
        self._buffers = {
            symbol: self._buffer(types[symbol.kind], self.blocks if symbol.varies is BLOCK else length)
            for symbol in dict.fromkeys(symbol for work in works for symbol in _needed_by(work))
        }
        maxima = (symbol for work in works for symbol in work.maxima)
        self._candidates = {symbol: self._buffer(I32, self.blocks * self._width) for symbol in maxima}
        # The values of the block whose tiles are being emitted, and its candidates so far.
        self._of_block: dict[Symbol, ir.Value] = {}
        self._largest: dict[Symbol, ir.AllocaInstr] = {}
        # A short batch reads the candidates of blocks that it does not have, in lanes that are never stored.
        for buffer in self._candidates.values():
            self._store(ir.VectorType(I32, self.blocks * self._width)(None), buffer, I64(0))

    def run_for_blocks(self, work: Work, arithmetic: Arithmetic, memory: TileMemory, ahead: ir.Value) -> None:
        """`arithmetic` has a lane for each block. `ahead` counts elements."""
        for symbol in _needed_by(work):
            arithmetic.values[symbol] = self._recalled(symbol, I64(0), self.blocks)
        for symbol in work.body:
            if symbol.op == "leaf":
                memory.prefetch(symbol.detail, self._builder.udiv(ahead, I64(BLOCK_LENGTH)))
                arithmetic.values[symbol] = memory.load(symbol.detail)
            elif symbol.op == "block_max":
                candidates = self._load(self._candidates[symbol], I64(0), self.blocks * self._width)
                arithmetic.values[symbol] = arithmetic.largest_of_neighbours(candidates, self.blocks)
            else:
                arithmetic.emit(symbol)
        self._keep(work, arithmetic, I64(0))
        for array, value in work.stores.items():
            memory.store(array, value)

    @contextmanager
    def block(self, work: Work, first: ir.Value) -> Iterator[None]:
        """Goes around the loop over the tiles of the block that begins at element `first`."""
        builder = self._builder
        block = builder.udiv(builder.sub(first, self.start), I64(BLOCK_LENGTH))
        needed = (symbol for symbol in _needed_by(work) if symbol.varies is BLOCK)
        self._of_block = {symbol: self._recalled(symbol, block, None) for symbol in needed}
        zeros = ir.VectorType(I32, self._width)(None)
        self._largest = {symbol: cgutils.alloca_once_value(builder, zeros) for symbol in work.maxima}
        yield
        for symbol, largest in self._largest.items():
            self._store(builder.load(largest), self._candidates[symbol], builder.mul(block, I64(self._width)))

    def begin_tile(self, work: Work, arithmetic: Arithmetic, first: ir.Value) -> None:
        arithmetic.values |= self._of_block
        element = self._builder.sub(first, self.start)
        for symbol in _needed_by(work):
            if symbol.varies is not BLOCK:
                arithmetic.values[symbol] = self._recalled(symbol, element, arithmetic.lanes)

    def end_tile(self, work: Work, arithmetic: Arithmetic, first: ir.Value) -> None:
        self._keep(work, arithmetic, self._builder.sub(first, self.start))
        for symbol, place in self._largest.items():
            largest = self._builder.load(place)
            values = arithmetic.masked(arithmetic.get(symbol.args[0], as_vector=True))
            for lane in range(0, arithmetic.lanes, self._width):
                part = arithmetic.picked(values, range(lane, lane + self._width))
                largest = arithmetic.call("smax", largest.type, largest, part)
            self._builder.store(largest, place)

    def _keep(self, work: Work, arithmetic: Arithmetic, at: ir.Value) -> None:
        for symbol in work.body:
            if buffer := self._buffers.get(symbol):
                self._store(arithmetic.convert(arithmetic.get(symbol), buffer.allocated_type), buffer, at)

    def _recalled(self, symbol: Symbol, at: ir.Value, lanes: int | None) -> ir.Value:
        value = self._load(self._buffers[symbol], at, lanes)
        return self._outside.convert(value, BOOL) if symbol.kind == "bool" else value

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
