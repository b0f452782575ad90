"""Emits a graph's operations as LLVM instructions."""

from collections.abc import Sequence

from llvmlite import ir
from numba.core import cgutils

from steprule.backends.cpu.native import I32
from steprule.graph.symbols import Symbol

BOOL, FLOAT, DOUBLE = ir.IntType(1), ir.FloatType(), ir.DoubleType()
REALS = {"float32": FLOAT, "float64": DOUBLE}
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


class Arithmetic:
    """Emits a graph's operations: on scalars for a tensor's values, and on vectors of `lanes` for the rest."""

    def __init__(self, builder: ir.IRBuilder, real: ir.Type, lanes: int = 1) -> None:
        self.builder, self.lanes = builder, lanes
        self.mask: ir.Value | None = None
        self.types = {"real": real, "int": I32, "bool": BOOL}
        self.values: dict[Symbol, ir.Value] = {}

    def get(self, symbol: Symbol, as_vector: bool = False) -> ir.Value:
        value = self.types[symbol.kind](symbol.detail) if symbol.op == "constant" else self.values[symbol]
        return self.spread(value) if as_vector and not isinstance(value.type, ir.VectorType) else value

    def spread(self, value: ir.Value) -> ir.Value:
        vector = ir.VectorType(value.type, self.lanes)
        first = self.builder.insert_element(vector(ir.Undefined), value, I32(0))
        return self.builder.shuffle_vector(first, first, ir.VectorType(I32, self.lanes)(None))

    def convert(self, value: ir.Value, element: ir.Type, signed: bool = True) -> ir.Value:
        """Between the widths of one kind of number."""
        source = getattr(value.type, "element", value.type)
        if source == element:
            return value
        if not isinstance(element, ir.IntType):
            how = "fpext" if element == DOUBLE else "fptrunc"
        elif element.width < source.width:
            how = "trunc"
        else:
            how = "sext" if signed else "zext"
        return getattr(self.builder, how)(value, _like(value, element))

    def lane_numbers(self) -> ir.Value:
        return ir.VectorType(I32, self.lanes)([I32(lane) for lane in range(self.lanes)])

    def call(
        self, name: str, result: ir.Type, *args: ir.Value, overload: ir.Type | None = None, suffix: str = ""
    ) -> ir.Value:
        """Calls one of LLVM's intrinsics, whose full name includes the type that it is overloaded on."""
        overload = overload or args[0].type
        lanes = f"v{overload.count}" if isinstance(overload, ir.VectorType) else ""
        full_name = f"llvm.{name}.{lanes}{getattr(overload, 'element', overload).intrinsic_name}{suffix}"
        kind = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, full_name), args)

    def emit(self, symbol: Symbol) -> None:
        if symbol.op != "constant":
            args = [self.get(arg, as_vector=bool(symbol.varies)) for arg in symbol.args]
            operation = self._on_reals if symbol.args[-1].kind == "real" else self._on_integers
            self.values[symbol] = self.builder.select(*args) if symbol.op == "where" else operation(symbol.op, *args)

    def _on_reals(self, op: str, a: ir.Value, b: ir.Value | None = None) -> ir.Value:
        builder, zero = self.builder, a.type(None)
        match op:
            case "add" | "sub" | "mul" | "div":
                return getattr(builder, f"f{op}")(a, b, flags=["contract"])
            case "quick_div":
                return builder.fdiv(a, b)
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
                return builder.bitcast(self.convert(a, FLOAT), _like(a, I32))
        return self.call("fabs" if op == "abs" else op, a.type, a, *([] if b is None else [b]))

    def _on_integers(self, op: str, a: ir.Value, b: ir.Value | None = None) -> ir.Value:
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
                return self.convert(builder.bitcast(a, _like(a, FLOAT)), self.types["real"])
        return getattr(builder, _INTEGER[op])(a, b)

    def sum_of_lanes(self, vector: ir.Value) -> ir.Value:
        """Adds the halves again and again, which is quicker than going lane by lane."""
        while (half := vector.type.count // 2) > 0:
            vector = self.builder.fadd(self.picked(vector, range(half)), self.picked(vector, range(half, 2 * half)))
        return self.builder.extract_element(vector, I32(0))

    def largest_of_neighbours(self, integers: ir.Value, runs: int) -> ir.Value:
        """The vector is that many runs of lanes. Gives the largest of each."""
        while (count := integers.type.count) > runs:
            evens, odds = (self.picked(integers, range(first, count, 2)) for first in (0, 1))
            integers = self.call("smax", evens.type, evens, odds)
        return integers

    def picked(self, vector: ir.Value, lanes: Sequence[int]) -> ir.Value:
        """A lane past the end gives zero."""
        numbers = ir.VectorType(I32, len(lanes))([I32(lane) for lane in lanes])
        return self.builder.shuffle_vector(vector, vector.type(None), numbers)

    def masked(self, value: ir.Value) -> ir.Value:
        return value if self.mask is None else self.builder.select(self.mask, value, value.type(None))


def _like(value: ir.Value, element: ir.Type) -> ir.Value:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element
