"""Compiles a program with Numba, as explicit vector code. Nothing is left to the auto-vectoriser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from steprule.kernels.chunks import COLUMNS
from steprule.kernels.native import I32, I64
from steprule.kernels.program import Program
from steprule.storage.array import ITEM_BYTES, Array
from steprule.storage.blocks import BLOCK_LENGTH
from steprule.storage.noise import INDEX, POSITION
from steprule.trace import BLOCK, ELEMENT, Symbol

LANES = 32
PREFETCH_ELEMENTS = 512
_BOOL, _FLOAT, _DOUBLE = ir.IntType(1), ir.FloatType(), ir.DoubleType()
_REALS = {"float32": _FLOAT, "float64": _DOUBLE}
_SIGNS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTEGER = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
    "shl": "shl",
    "shr": "ashr",
}


class Kernel(NamedTuple):
    """Two C functions of four addresses each.

    prepare(row, settings, controls, scalars) advances one tensor's counters, forms its scalars, and gives `active`.
    sweep(row, scalars, chunk, unused) steps one chunk's elements, and gives their total.
    """

    prepare: Any
    sweep: Any


_kernels: dict[Any, Kernel] = {}


def compile_program(program: Program) -> Kernel:
    if program.key not in _kernels:
        _kernels[program.key] = Kernel(_function(_emit_prepare, program), _function(_emit_sweep, program))
    return _kernels[program.key]


def _function(emit: Callable[..., Any], program: Program) -> Any:
    signature = types.float64(types.int64, types.int64, types.int64, types.int64)

    @intrinsic
    def body(context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
        return signature, lambda context, builder, signature, args: emit(builder, program, *args)

    return numba.cfunc(signature)(lambda a, b, c, d: body(a, b, c, d))


def _word(builder: Any, address: Any, index: int, kind: Any = I64) -> Any:
    """A pointer to one of a table's eight-byte cells."""
    return builder.inttoptr(builder.add(address, I64(8 * index)), kind.as_pointer())


def _stored_type(array: Array) -> Any:
    return _REALS.get(array.dtype) or ir.IntType(8 * ITEM_BYTES[array.dtype])


class _Arithmetic:
    """Emits a graph's operations: on vectors of `lanes` for elements, and on scalars for the rest."""

    def __init__(self, builder: Any, real: Any, lanes: int = 1, mask: Any = None) -> None:
        self.builder, self.lanes, self.mask = builder, lanes, mask
        self.types = {"real": real, "int": I32, "bool": _BOOL}
        self.values: dict[Symbol, Any] = {}

    def get(self, symbol: Symbol, varies: int) -> Any:
        value = self.types[symbol.kind](symbol.detail) if symbol.op == "constant" else self.values[symbol]
        return self.spread(value) if varies == ELEMENT and symbol.varies != ELEMENT else value

    def spread(self, value: Any) -> Any:
        vector = ir.VectorType(value.type, self.lanes)
        first = self.builder.insert_element(vector(ir.Undefined), value, I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(I32, self.lanes)(None))

    def convert(self, value: Any, element: Any, signed: bool = True) -> Any:
        """Between the widths of one kind of number."""
        source = getattr(value.type, "element", value.type)
        if source == element:
            return value
        if isinstance(element, ir.IntType):
            how = "trunc" if element.width < source.width else "sext" if signed else "zext"
        else:
            how = "fpext" if element == _DOUBLE else "fptrunc"
        return getattr(self.builder, how)(value, _like(value, element))

    def call(self, name: str, result: Any, *args: Any, overload: Any = None, suffix: str = "") -> Any:
        overload = overload or args[0].type
        lanes = f"v{overload.count}" if isinstance(overload, ir.VectorType) else ""
        full_name = f"llvm.{name}.{lanes}{getattr(overload, 'element', overload).intrinsic_name}{suffix}"
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, full_name), args)

    def emit(self, symbol: Symbol) -> None:
        if symbol.op != "constant":
            varies = ELEMENT if symbol.op == "block_max" else symbol.varies
            args = [self.get(arg, varies) for arg in symbol.args]
            operation = self._on_reals if symbol.args[-1].kind == "real" else self._on_integers
            self.values[symbol] = self.builder.select(*args) if symbol.op == "where" else operation(symbol.op, *args)

    def _on_reals(self, op: str, a: Any, b: Any = None) -> Any:
        builder, zero = self.builder, a.type(None)
        match op:
            case "add" | "sub" | "mul" | "div":
                return getattr(builder, f"f{op}")(a, b, flags=["contract"])
            case "neg":
                return builder.fneg(a)
            case "lt" | "le" | "eq":
                return builder.fcmp_ordered(_SIGNS[op], a, b)
            case "ne":
                return builder.fcmp_unordered("!=", a, b)
            case "maximum" | "minimum":
                wins = builder.fcmp_ordered(">" if op == "maximum" else "<", a, b)
                return builder.select(builder.or_(wins, self._on_reals("ne", a, a)), a, b)
            case "ratio":
                return builder.select(self._on_reals("eq", b, zero), zero, builder.fdiv(a, b))
            case "flush":
                return builder.select(self._on_reals("lt", self._on_reals("abs", a), b), zero, a)
            case "to_int":
                return builder.fptosi(a, _like(a, I32))
            case "to_bits":
                return builder.bitcast(self.convert(a, _FLOAT), _like(a, I32))
        return self.call("fabs" if op == "abs" else op, a.type, a, *([] if b is None else [b]))

    def _on_integers(self, op: str, a: Any, b: Any = None) -> Any:
        builder = self.builder
        match op:
            case "neg":
                return builder.sub(a.type(None), a)
            case "lt" | "le" | "eq" | "ne":
                return builder.icmp_signed(_SIGNS[op], a, b)
            case "maximum" | "minimum":
                return self.call(f"s{op[:3]}", a.type, a, b)
            case "to_real":
                return builder.sitofp(a, _like(a, self.types["real"]))
            case "from_bits":
                return self.convert(builder.bitcast(a, _like(a, _FLOAT)), self.types["real"])
            case "block_max":
                return self.call("vector.reduce.smax", I32, self.masked(a))
        return getattr(builder, _INTEGER[op])(a, b)

    def masked(self, value: Any) -> Any:
        return value if self.mask is None else self.builder.select(self.mask, value, value.type(None))


def _like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _emit_prepare(builder: Any, program: Program, row: Any, settings: Any, controls: Any, scalars: Any) -> Any:
    arithmetic = _Arithmetic(builder, _DOUBLE)

    def counter(array: Array) -> Any:
        return builder.inttoptr(builder.load(_word(builder, row, program.arrays.index(array))), _DOUBLE.as_pointer())

    def read(symbol: Symbol) -> Any:
        if symbol is POSITION:
            return builder.trunc(builder.load(_word(builder, row, len(program.arrays))), I32)
        if isinstance(symbol.detail, Array):
            return builder.load(counter(symbol.detail), align=1)
        if symbol.detail[0] == "control":
            return builder.load(_word(builder, controls, symbol.detail[1], _DOUBLE))
        return builder.load(_word(builder, settings, program.settings.index(symbol.detail), _DOUBLE))

    for symbol in program.head:
        if symbol.op == "leaf":
            arithmetic.values[symbol] = read(symbol)
        else:
            arithmetic.emit(symbol)
    for array, value in program.counter_stores.items():
        builder.store(arithmetic.get(value, 0), counter(array), align=1)
    for column, symbol in enumerate(program.scalars):
        value = arithmetic.values[symbol]
        value = arithmetic.convert(value, _REALS[program.precision]) if symbol.kind == "real" else value
        builder.store(value, _word(builder, scalars, column, value.type))
    return builder.uitofp(arithmetic.get(program.active, 0), _DOUBLE)


def _emit_sweep(builder: Any, program: Program, row: Any, scalars: Any, chunk: Any, unused: Any) -> Any:
    real, lanes = _REALS[program.precision], BLOCK_LENGTH if program.has_blocks else LANES
    outer = _Arithmetic(builder, real, lanes)
    _, start, stop, *shifts = (builder.load(_word(builder, chunk, column)) for column in COLUMNS)
    bases = {array: builder.load(_word(builder, row, column)) for column, array in enumerate(program.arrays)}
    bases |= {array: builder.add(bases[array], shift) for array, shift in zip(program.arrays, shifts, strict=False)}
    for column, symbol in enumerate(program.scalars):
        outer.values[symbol] = builder.load(_word(builder, scalars, column, outer.types[symbol.kind]))
    lane_numbers = ir.VectorType(I32, lanes)([I32(lane) for lane in range(lanes)])
    # What follows a short chunk, such as a sparse row, is seldom the next thing needed.
    is_long = builder.icmp_signed(">", builder.sub(stop, start), I64(PREFETCH_ELEMENTS))
    ahead = builder.select(is_long, I64(PREFETCH_ELEMENTS), I64(0))
    total = cgutils.alloca_once_value(builder, ir.VectorType(real, lanes)(None))

    def tile(first: Any, mask: Any) -> None:
        arithmetic = _Arithmetic(builder, real, lanes, mask)
        arithmetic.values |= outer.values
        memory = _Memory(arithmetic, bases, program.views, first, ahead)
        for symbol in program.body:
            if symbol is INDEX:
                arithmetic.values[symbol] = builder.add(arithmetic.spread(builder.trunc(first, I32)), lane_numbers)
            elif symbol.op == "leaf":
                arithmetic.values[symbol] = memory.load(symbol.detail)
            else:
                arithmetic.emit(symbol)
        for array, value in program.stores.items():
            memory.store(array, arithmetic.get(value, array.varies))
        if program.total is not None:
            terms = arithmetic.masked(arithmetic.values[program.total])
            builder.store(builder.fadd(builder.load(total), terms, flags=["contract"]), total)

    left_over = builder.and_(builder.sub(stop, start), I64(lanes - 1))
    tail = builder.sub(stop, left_over)
    with cgutils.for_range_slice(builder, start, tail, I64(lanes)) as (first, _):
        tile(first, None)
    with builder.if_then(builder.icmp_signed(">", left_over, I64(0))):
        tile(tail, builder.icmp_signed("<", lane_numbers, outer.spread(builder.trunc(left_over, I32))))
    if program.total is None:
        return _DOUBLE(0)
    sums = outer.convert(builder.load(total), _DOUBLE)
    return outer.call("vector.reduce.fadd", _DOUBLE, _DOUBLE(0), sums, overload=sums.type)


class _Memory:
    """The loads and stores of one tile. Masked lanes are never touched, and no alignment is assumed."""

    def __init__(
        self, arithmetic: _Arithmetic, bases: dict[Array, Any], views: dict[Array, Any], first: Any, ahead: Any
    ) -> None:
        self.arithmetic, self.builder, self.bases, self.first = arithmetic, arithmetic.builder, bases, first
        self.views, self.ahead = views, ahead

    def _pointer(self, array: Array) -> Any:
        builder, kind = self.builder, _stored_type(array)
        index = builder.udiv(self.first, I64(BLOCK_LENGTH)) if array.varies == BLOCK else self.first
        pointer = builder.gep(builder.inttoptr(self.bases[array], kind.as_pointer()), [index])
        if array.varies == BLOCK:
            return pointer
        return builder.bitcast(pointer, ir.VectorType(kind, self.arithmetic.lanes).as_pointer())

    def _through_view(self, name: str, array: Array, value: Any = None) -> Any:
        """Gathers or scatters the elements of a view."""
        arithmetic, builder, kind = self.arithmetic, self.builder, _stored_type(array)
        lanes, spread = arithmetic.lanes, arithmetic.spread
        index = builder.add(
            spread(builder.trunc(self.first, I32)), ir.VectorType(I32, lanes)([I32(at) for at in range(lanes)])
        )
        addresses = spread(self.bases[array])
        for axis, (extent, stride) in reversed(list(enumerate(self.views[array]))):
            place = builder.zext(builder.urem(index, spread(I32(extent))) if axis else index, addresses.type)
            addresses = builder.add(addresses, builder.mul(place, spread(I64(stride * ITEM_BYTES[array.dtype]))))
            index = builder.udiv(index, spread(I32(extent)))
        vector, mask = ir.VectorType(kind, lanes), arithmetic.mask or arithmetic.spread(_BOOL(1))
        places = (builder.inttoptr(addresses, ir.VectorType(kind.as_pointer(), lanes)), I32(1), mask)
        result, args = (vector, (*places, vector(None))) if value is None else (ir.VoidType(), (value, *places))
        return arithmetic.call(f"masked.{name}", result, *args, overload=vector, suffix=f".v{lanes}p0")

    def _prefetch(self, array: Array, pointer: Any) -> None:
        """The hardware's prefetcher stops at each page. A prefetch past the end of an array does nothing."""
        builder, item_bytes = self.builder, ITEM_BYTES[array.dtype]
        bytes_pointer = builder.bitcast(pointer, ir.IntType(8).as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [bytes_pointer.type, I32, I32, I32])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, self.arithmetic.lanes * item_bytes, 64):
            ahead = builder.gep(bytes_pointer, [builder.add(builder.mul(self.ahead, I64(item_bytes)), I64(line))])
            builder.call(prefetch, [ahead, I32(0), I32(3), I32(1)])

    def load(self, array: Array) -> Any:
        arithmetic, pointer = self.arithmetic, self._pointer(array)
        if arithmetic.mask is None and array.varies == ELEMENT and array not in self.views:
            self._prefetch(array, pointer)
        if array in self.views:
            value = self._through_view("gather", array)
        elif arithmetic.mask is None or array.varies == BLOCK:
            value = self.builder.load(pointer, align=1)
        else:
            vector = ir.VectorType(_stored_type(array), arithmetic.lanes)
            args = (pointer, I32(1), arithmetic.mask, vector(None))
            value = arithmetic.call("masked.load", vector, *args, overload=vector, suffix=".p0")
        return arithmetic.convert(value, arithmetic.types["real"] if array.is_real else I32, array.dtype != "uint8")

    def store(self, array: Array, value: Any) -> None:
        arithmetic, pointer = self.arithmetic, self._pointer(array)
        value = arithmetic.convert(value, _stored_type(array))
        if array in self.views:
            self._through_view("scatter", array, value)
        elif arithmetic.mask is None or array.varies == BLOCK:
            self.builder.store(value, pointer, align=1)
        else:
            arithmetic.call("masked.store", ir.VoidType(), value, pointer, I32(1), arithmetic.mask, suffix=".p0")
