"""Emits the loads and stores of one tile: the elements that a turn of the vector loop takes."""

from collections.abc import Mapping

from llvmlite import ir
from numba.core import cgutils

from steprule.backends.cpu.arithmetic import BOOL, DOUBLE, REALS, Arithmetic
from steprule.backends.cpu.native import I32, I64
from steprule.backends.cpu.permutes import Permutes
from steprule.graph.leaves import Array
from steprule.graph.symbols import Symbol
from steprule.storage.bits import ITEM_BYTES

# The extent and stride of each axis of a weight that must be gathered element by element. Empty for any other.
ViewAxes = tuple[tuple[int, int], ...]
# The same as values in a kernel, which so serves every view with that many axes.
LoadedAxes = list[tuple[ir.Value, ir.Value]]
_CACHE_LINE = 64


def _stored_type(array: Array) -> ir.Type:
    return REALS.get(array.dtype) or ir.IntType(8 * ITEM_BYTES[array.dtype])


def _unshifted(symbol: Symbol, op: str) -> tuple[Symbol, int]:
    """What a shift by a constant shifts, and how far. Any other symbol is itself, shifted by 0."""
    if symbol.op == op and symbol.args[1].op == "constant":
        return symbol.args[0], symbol.args[1].detail
    return symbol, 0


class TileMemory:
    """`bases` has each array's address, and `first` is the tile's first element, or its first block.

    Masked lanes are never touched, and no alignment is assumed.
    """

    def __init__(
        self,
        arithmetic: Arithmetic,
        bases: Mapping[Array, ir.Value],
        views: Mapping[Array, LoadedAxes],
        first: ir.Value,
        permutes: Permutes | None = None,
    ) -> None:
        self._arithmetic, self._builder, self._mask = arithmetic, arithmetic.builder, arithmetic.mask
        self._bases, self._views, self._first = bases, views, first
        self._permutes = permutes
        self._loaded: dict[Symbol, ir.Value] = {}

    def load(self, array: Array) -> ir.Value:
        arithmetic, pointer = self._arithmetic, self._pointer(array)
        vector = ir.VectorType(_stored_type(array), arithmetic.lanes)
        if array in self._views:
            value = self._through_view("gather", vector, array, *self._places(array), vector(None))
        elif self._mask is None:
            value = self._builder.load(pointer, align=1)
        else:
            args = (pointer, I32(1), self._mask, vector(None))
            value = arithmetic.call("masked.load", vector, *args, overload=vector, suffix=".p0")
        self._loaded[array.load()] = value
        return arithmetic.convert(value, arithmetic.types["real"] if array.is_real else I32, array.dtype != "uint8")

    def store(self, array: Array, symbol: Symbol) -> None:
        arithmetic, pointer = self._arithmetic, self._pointer(array)
        value = self._as_stored(symbol, array)
        if array in self._views:
            self._through_view("scatter", ir.VoidType(), array, value, *self._places(array))
        elif self._mask is None:
            self._builder.store(value, pointer, align=1)
        else:
            arithmetic.call("masked.store", ir.VoidType(), value, pointer, I32(1), self._mask, suffix=".p0")

    def compute(self, symbol: Symbol) -> None:
        """Emits an operation. One that makes a 16-bit float of the integer that was loaded is part of that load."""
        source, shift = _unshifted(symbol, "shl")
        stored = self._loaded.get(source)
        if self._permutes and shift == 16 and stored and stored.type.element.width == 16:
            self._arithmetic.values[symbol] = self._permutes.in_top_half(stored)
        else:
            self._arithmetic.emit(symbol)

    def _as_stored(self, symbol: Symbol, array: Array) -> ir.Value:
        arithmetic, kind = self._arithmetic, _stored_type(array)
        source, shift = _unshifted(symbol, "shr")
        is_whole_bytes = not array.is_real and shift % 8 == 0 and shift + kind.width <= 32
        if self._permutes and is_whole_bytes and source in arithmetic.values:
            return self._permutes.narrowed(arithmetic.get(source, as_vector=True), kind, shift)
        return arithmetic.convert(arithmetic.get(symbol, as_vector=True), kind)

    def prefetch(self, array: Array, elements_ahead: ir.Value) -> None:
        """The hardware's prefetcher stops at each page. A prefetch past the end of an array does nothing."""
        if array in self._views:
            return
        builder, item_bytes = self._builder, ITEM_BYTES[array.dtype]
        pointer = builder.bitcast(self._pointer(array), ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, self._arithmetic.lanes * item_bytes, _CACHE_LINE):
            ahead = builder.gep(pointer, [builder.add(builder.mul(elements_ahead, I64(item_bytes)), I64(line))])
            # For reading, into every cache, as data.
            builder.call(prefetch, [ahead, I32(0), I32(3), I32(1)])

    def _pointer(self, array: Array) -> ir.Value:
        builder, kind = self._builder, _stored_type(array)
        base = builder.inttoptr(self._bases[array], kind.as_pointer())
        vector = ir.VectorType(kind, self._arithmetic.lanes)
        return builder.bitcast(builder.gep(base, [self._first]), vector.as_pointer())

    def _places(self, array: Array) -> tuple[ir.Value, ir.Value, ir.Value]:
        """The pointers to a view's elements, their alignment and their mask."""
        arithmetic, builder, spread = self._arithmetic, self._builder, self._arithmetic.spread
        index = builder.add(spread(builder.trunc(self._first, I32)), arithmetic.lane_numbers())
        # A gather takes twice as many 32-bit offsets as addresses.
        offsets = index.type(None)
        for axis, (extent, stride) in reversed(list(enumerate(self._views[array]))):
            place = index
            if axis:
                index = self._quotient(place, extent)
                place = builder.sub(place, builder.mul(index, spread(builder.trunc(extent, I32))))
            offsets = builder.add(offsets, builder.mul(place, spread(builder.trunc(stride, I32))))
        pointer = _stored_type(array).as_pointer()
        pointers = builder.gep(
            builder.inttoptr(self._bases[array], pointer), [offsets], source_etype=_stored_type(array)
        )
        # llvmlite does not know that a vector of offsets gives a vector of pointers.
        pointers.type = ir.VectorType(pointer, arithmetic.lanes)
        return pointers, I32(1), self._mask or spread(BOOL(1))

    def _quotient(self, integers: ir.Value, divisor: ir.Value) -> ir.Value:
        """Processors divide no vector of integers. In float64, and half a unit up, this is exact below 2³¹."""
        builder, spread = self._builder, self._arithmetic.spread
        reciprocal = spread(builder.fdiv(DOUBLE(1), builder.sitofp(divisor, DOUBLE)))
        middles = builder.fadd(builder.sitofp(integers, reciprocal.type), spread(DOUBLE(0.5)))
        return builder.fptosi(builder.fmul(middles, reciprocal), integers.type)

    def _through_view(self, name: str, result: ir.Type, array: Array, *args: ir.Value) -> ir.Value:
        lanes = self._arithmetic.lanes
        vector = ir.VectorType(_stored_type(array), lanes)
        return self._arithmetic.call(f"masked.{name}", result, *args, overload=vector, suffix=f".v{lanes}p0")
