"""Compiles a pass with Numba, as explicit vector code. Nothing is left to the auto-vectoriser."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from steprule.backends.chunks import GRAD_SHIFT, SPILL, START, STOP, WEIGHT_SHIFT
from steprule.backends.cpu.arithmetic import DOUBLE, REALS, Arithmetic
from steprule.backends.cpu.axes import axis_helpers
from steprule.backends.cpu.blocks import Batch, Work, batch_length, phases_of
from steprule.backends.cpu.memory import TileMemory
from steprule.backends.cpu.native import I32, I64, collector_paused, has_feature
from steprule.backends.cpu.permutes import Permutes
from steprule.graph.leaves import INDEX, Array, Control, Setting
from steprule.graph.passes import Pass
from steprule.graph.symbols import Symbol
from steprule.storage.bits import ITEM_BYTES
from steprule.storage.blocks import BLOCK_LENGTH
from steprule.table import TableLayout, length_of, stride_of

PREFETCH_ELEMENTS = 512
# A pass with axes works through a chunk in pieces, whose buffers stay in the first cache.
PIECE_LENGTH = 1024


class Kernel(NamedTuple):
    """C functions of four addresses each. `row` is one tensor's row of the table.

    prepare(row, settings, controls, scalars) runs the pass's head for that tensor, and gives `active`.
    sweep(row, scalars, chunk, totals) runs the loop over one chunk, and writes the chunk's share of the totals. For
        a gathered view, each axis's extent and stride follow the scalars.
    finish(row, unused, chunk, totals) adds that share to the tensor's scratch arrays. It is None if there are none.
    """

    prepare: CFunc
    sweep: CFunc
    finish: CFunc | None


_kernels: dict[Hashable, Kernel] = {}


def compile_pass(each: Pass, layout: TableLayout, precision: str, view_ndim: int) -> Kernel:
    key = (each.key, layout, precision, view_ndim)
    if key not in _kernels:
        if each.broadcast or each.axis_totals:
            # Numba cannot compile these in the middle of emitting a kernel.
            axis_helpers(precision)

        def compiled(method: Callable[..., ir.Value]) -> CFunc:
            return _compile(
                lambda builder, row, *args: method(_Emitter(builder, row, each, layout, precision, view_ndim), *args)
            )

        finish = compiled(_Emitter.finish) if layout.scratch_totals(each) else None
        _kernels[key] = Kernel(compiled(_Emitter.prepare), compiled(_Emitter.sweep), finish)
    return _kernels[key]


@collector_paused()
def _compile(emit: Callable[..., ir.Value]) -> CFunc:
    signature = types.int64(types.int64, types.int64, types.int64, types.int64)

    @intrinsic
    def body(context: object, a: object, b: object, c: object, d: object) -> tuple[object, Callable[..., ir.Value]]:
        return signature, lambda context, builder, signature, args: emit(builder, *args)

    return numba.cfunc(signature)(lambda a, b, c, d: body(a, b, c, d))


def _lanes(each: Pass) -> int:
    """The elements in a tile. More than two registers for each value would spill.

    The lanes decide the order of a total's terms, in which replicas on unlike processors must agree.
    """
    return 32 if has_feature("avx512f") or each.tensor_totals else 16


class _Emitter:
    """Emits the body of one of a kernel's functions."""

    def __init__(
        self, builder: ir.IRBuilder, row: ir.Value, each: Pass, layout: TableLayout, precision: str, view_ndim: int
    ) -> None:
        self.builder, self.row, self.each, self.layout, self.precision = builder, row, each, layout, precision
        self.grad, self.weight = layout.arrays[:2]
        self.view_ndim = view_ndim
        self.scratch_totals = [array for array in layout.scratch_totals(each) if array in each.tensor_totals]

    def prepare(self, settings: ir.Value, controls: ir.Value, scalars: ir.Value) -> ir.Value:
        builder, each, arithmetic = self.builder, self.each, Arithmetic(self.builder, DOUBLE)

        def read(symbol: Symbol) -> ir.Value:
            match symbol.detail:
                case Array() as array:
                    return builder.load(self._number(array), align=1)
                case Setting() as setting:
                    return builder.load(self._cell(settings, self.layout.settings.index(setting), DOUBLE))
                case Control(number):
                    return builder.load(self._cell(controls, number, DOUBLE))
            fact = self._from_table(symbol.detail)
            return builder.trunc(fact, I32) if symbol.kind == "int" else builder.sitofp(fact, DOUBLE)

        for symbol in each.head:
            if symbol.op == "leaf":
                arithmetic.values[symbol] = read(symbol)
            else:
                arithmetic.emit(symbol)
        for array, value in each.counters.items():
            builder.store(arithmetic.get(value), self._number(array), align=1)
        for array in self.scratch_totals:
            builder.store(DOUBLE(0), self._number(array))
        for column, symbol in enumerate(each.scalars):
            value = arithmetic.get(symbol)
            if symbol.kind == "real":
                value = arithmetic.convert(value, REALS[self.precision])
            builder.store(value, self._cell(scalars, column, value.type))
        return builder.zext(arithmetic.get(each.active), I64)

    def sweep(self, scalars: ir.Value, chunk: ir.Value, totals: ir.Value) -> ir.Value:
        builder, each, real = self.builder, self.each, REALS[self.precision]
        self.outside = Arithmetic(builder, real, _lanes(each))
        for column, symbol in enumerate(each.scalars):
            self.outside.values[symbol] = builder.load(self._cell(scalars, column, self.outside.types[symbol.kind]))
        cells = [builder.load(self._cell(scalars, len(each.scalars) + at)) for at in range(2 * self.view_ndim)]
        self.views = {self.weight: list(zip(cells[::2], cells[1::2], strict=True))} if cells else {}
        self.bases = {array: self._from_table(array) for array in self.layout.arrays}
        for array, shift in ((self.grad, GRAD_SHIFT), (self.weight, WEIGHT_SHIFT)):
            self.bases[array] = builder.add(self.bases[array], builder.load(self._cell(chunk, shift)))
        start, stop = (builder.load(self._cell(chunk, column)) for column in (START, STOP))
        # What follows a short chunk, such as a sparse row, is seldom the next thing needed.
        ahead = I64(batch_length(self.weight) if each.has_blocks else PREFETCH_ELEMENTS)
        self.ahead = builder.select(builder.icmp_signed(">", builder.sub(stop, start), ahead), ahead, I64(0))
        self.permutes = Permutes(builder, builder.lshr(start, I64(63))) if has_feature("avx512vbmi") else None
        zeros = ir.VectorType(real, self.outside.lanes)(None)
        self.lane_sums = {array: cgutils.alloca_once_value(builder, zeros) for array in each.tensor_totals}

        if each.broadcast or each.axis_totals:
            self._loop_in_pieces(chunk, start, stop)
        else:
            self._loop(start, stop)
        for column, lane_sums in enumerate(self.lane_sums.values()):
            sums = self.outside.convert(builder.load(lane_sums), DOUBLE)
            builder.store(self.outside.sum_of_lanes(sums), self._cell(totals, column, DOUBLE))
        return I64(0)

    def finish(self, unused: ir.Value, chunk: ir.Value, totals: ir.Value) -> ir.Value:
        builder = self.builder
        for array in self.scratch_totals:
            share = builder.load(self._cell(totals, self.each.tensor_totals.index(array), DOUBLE))
            builder.store(builder.fadd(builder.load(self._number(array)), share), self._number(array))
        start = builder.load(self._cell(chunk, START))
        for array, spill in self._spills(chunk).items():
            self._call_helper("add_spill", array, self._from_table(array), spill, start)
        return I64(0)

    def _loop_in_pieces(self, chunk: ir.Value, start: ir.Value, stop: ir.Value) -> None:
        """The loop sees a buffer in place of each coarse array."""
        builder, each, item_bytes = self.builder, self.each, I64(ITEM_BYTES[self.precision])
        buffers, spills = {}, self._spills(chunk)
        for array in (*each.broadcast, *each.axis_totals):
            room = cgutils.alloca_once(builder, ir.ArrayType(REALS[self.precision], PIECE_LENGTH + self.outside.lanes))
            room.align = 64
            buffers[array] = builder.ptrtoint(room, I64)
        with cgutils.for_range_slice(builder, start, stop, I64(PIECE_LENGTH)) as (first, _):
            end = self.outside.call("smin", I64, builder.add(first, I64(PIECE_LENGTH)), stop)
            for array, buffer in buffers.items():
                self.bases[array] = builder.sub(buffer, builder.mul(first, item_bytes))
            for array in each.broadcast:
                self._call_helper("broadcast", array, buffers[array], self._from_table(array), first, end)
            self._loop(first, end)
            for array, spill in spills.items():
                self._call_helper("add_up", array, buffers[array], self._from_table(array), spill, start, first, end)

    def _loop(self, start: ir.Value, stop: ir.Value) -> None:
        builder, each = self.builder, self.each
        if not each.has_blocks:
            self._loop_over_tiles(Work(each.body, each.stores, each.totals, []), start, stop)
            return
        phases, length = phases_of(each), batch_length(self.weight)
        batch = Batch(self.outside, phases, length)
        with cgutils.for_range_slice(builder, start, stop, I64(length)) as (first, _):
            end = self.outside.call("smin", I64, builder.add(first, I64(length)), stop)
            blocks = builder.udiv(builder.add(builder.sub(end, first), I64(BLOCK_LENGTH - 1)), I64(BLOCK_LENGTH))
            batch.start = first
            for phase in phases:
                arithmetic = self._arithmetic(batch.blocks, blocks)
                memory = TileMemory(arithmetic, self.bases, {}, builder.udiv(first, I64(BLOCK_LENGTH)))
                batch.run_for_blocks(phase.for_blocks, arithmetic, memory, self.ahead)
                self._loop_over_blocks(phase.for_elements, first, end, batch)

    def _loop_over_tiles(self, work: Work, start: ir.Value, stop: ir.Value) -> None:
        builder, lanes = self.builder, self.outside.lanes
        left_over = builder.and_(builder.sub(stop, start), I64(lanes - 1))
        tail = builder.sub(stop, left_over)
        with cgutils.for_range_slice(builder, start, tail, I64(lanes)) as (first, _):
            self._tile(work, self._arithmetic(lanes), first)
        with builder.if_then(builder.icmp_signed(">", left_over, I64(0))):
            self._tile(work, self._arithmetic(lanes, left_over), tail)

    def _loop_over_blocks(self, work: Work, start: ir.Value, stop: ir.Value, batch: Batch) -> None:
        """A block's own values and maxima stay in registers while its tiles are stepped."""
        builder, lanes = self.builder, self.outside.lanes
        tail = builder.sub(stop, builder.and_(builder.sub(stop, start), I64(BLOCK_LENGTH - 1)))
        with (
            cgutils.for_range_slice(builder, start, tail, I64(BLOCK_LENGTH)) as (first, _),
            batch.block(work, first),
            cgutils.for_range_slice(builder, I64(0), I64(BLOCK_LENGTH), I64(lanes)) as (offset, _),
        ):
            self._tile(work, self._arithmetic(lanes), builder.add(first, offset), batch)
        with (
            builder.if_then(builder.icmp_signed("<", tail, stop)),
            batch.block(work, tail),
            cgutils.for_range_slice(builder, tail, stop, I64(lanes)) as (first, _),
        ):
            self._tile(work, self._arithmetic(lanes, builder.sub(stop, first)), first, batch)

    def _arithmetic(self, lanes: int, in_use: ir.Value | None = None) -> Arithmetic:
        """It knows the tensor's scalars. Lanes from `in_use` on are masked."""
        arithmetic = Arithmetic(self.builder, REALS[self.precision], lanes)
        arithmetic.values |= self.outside.values
        if in_use is not None:
            count = arithmetic.spread(self.builder.trunc(in_use, I32))
            arithmetic.mask = self.builder.icmp_signed("<", arithmetic.lane_numbers(), count)
        return arithmetic

    def _tile(self, work: Work, arithmetic: Arithmetic, first: ir.Value, batch: Batch | None = None) -> None:
        builder, memory = self.builder, TileMemory(arithmetic, self.bases, self.views, first, self.permutes)
        if batch:
            batch.begin_tile(work, arithmetic, first)
        for symbol in work.body:
            if symbol is INDEX:
                first_index = arithmetic.spread(builder.trunc(first, I32))
                arithmetic.values[symbol] = builder.add(first_index, arithmetic.lane_numbers())
            elif symbol.op == "leaf":
                if symbol.detail not in self.each.broadcast:
                    memory.prefetch(symbol.detail, self.ahead)
                arithmetic.values[symbol] = memory.load(symbol.detail)
            else:
                memory.compute(symbol)
        if batch:
            batch.end_tile(work, arithmetic, first)
        for array, value in work.stores.items():
            memory.store(array, value)
        for array, value in work.totals.items():
            if lane_sums := self.lane_sums.get(array):
                terms = arithmetic.masked(arithmetic.get(value, as_vector=True))
                builder.store(builder.fadd(builder.load(lane_sums), terms, flags=["contract"]), lane_sums)
            else:
                memory.store(array, value)

    def _spills(self, chunk: ir.Value) -> dict[Array, ir.Value]:
        """The chunk's spill holds a stretch for each axis total in turn."""
        builder, address, spills = self.builder, self.builder.load(self._cell(chunk, SPILL)), {}
        for array in self.each.axis_totals:
            spills[array] = address
            stride = self._from_table(stride_of(self.each.axis_to(array)))
            address = builder.add(address, builder.mul(stride, I64(ITEM_BYTES[self.precision])))
        return spills

    def _call_helper(self, name: str, array: Array, *args: ir.Value) -> None:
        """Each of the axis helpers takes the axis's length and stride last."""
        axis = self.each.axis_to(array)
        args += (self._from_table(length_of(axis)), self._from_table(stride_of(axis)))
        address = I64(getattr(axis_helpers(self.precision), name).address)
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(args))
        self.builder.call(self.builder.inttoptr(address, kind.as_pointer()), args)

    def _cell(self, address: ir.Value, index: int, kind: ir.Type = I64) -> ir.Value:
        """A pointer to one of the eight-byte cells that start at `address`."""
        return self.builder.inttoptr(self.builder.add(address, I64(8 * index)), kind.as_pointer())

    def _from_table(self, content: Array | str) -> ir.Value:
        return self.builder.load(self._cell(self.row, self.layout.column(content)))

    def _number(self, array: Array) -> ir.Value:
        """A pointer to an array that holds one number for the tensor."""
        return self.builder.inttoptr(self._from_table(array), DOUBLE.as_pointer())
