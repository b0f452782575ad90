"""Rewrites a pass into fewer operations, for a library that pays a sweep and a launch for each.

A value is read as a sum of terms with scalar coefficients, which maps onto `add_scaled`, `add_product` and
`add_quotient`. What is possible depends on the step's numbers, which the rewriting asks about as it goes.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from steprule.backends.arrays.fused import FusedStep
from steprule.graph.functions import maximum, sqrt
from steprule.graph.leaves import Array
from steprule.graph.operations import COMPARISONS, RESULT_KINDS, Kind
from steprule.graph.passes import Pass
from steprule.graph.shapes import ELEMENT, joined
from steprule.graph.symbols import Symbol, lift, node, with_args
from steprule.storage.bits import HALVES
from steprule.storage.halves import read_float

# Each adds to its first argument: the second, the product or the quotient of the next two, times the last.
SCALED = {"": "add_scaled", "mul": "add_product", "div": "add_quotient"}
# Multiplying a sum out is safe only for moderate scalars: inf * (2 - 1) is not inf * 2 - inf * 1.
_LARGEST_COEFFICIENT = 1e12
_SMALLEST_DIVISOR = 1e-30
_ZERO, _ONE = lift(0.0), lift(1.0)


def operation(op: str, *args: Symbol, kind: Kind | None = None) -> Symbol:
    """A node that is not simplified, so that it varies as its arguments do."""
    if op in ("add", "mul", "and", "or", "xor", "eq", "ne", "maximum", "minimum") and not args[0].varies:
        # Libraries take a number only in the second place.
        args = args[::-1]
    kind = kind or RESULT_KINDS.get(op) or args[op == "where"].kind
    return node(op, args, kind, joined(arg.varies for arg in args))


class Numbers(NamedTuple):
    """What may be asked about scalars: whether a condition `holds` for every tensor, and whether one `differs`."""

    holds: Callable[[Symbol], bool]
    differs: Callable[[Symbol], bool]


class _Term(NamedTuple):
    """`coefficient` alone, or times one array, or times the product or quotient of two, as `op` says."""

    coefficient: Symbol
    factors: tuple[Symbol, ...] = ()
    op: str = ""


class Rewriter:
    """The arrays in `never_negative` hold squares or sizes. With `widens`, the library converts 16-bit floats."""

    def __init__(
        self, each: Pass, numbers: Numbers, never_negative: Collection[Array], widens: bool, fused: FusedStep | None
    ) -> None:
        self._each, self._never_negative = each, never_negative
        self._holds, self._differs = numbers
        self._values: dict[Symbol, Symbol] = {}
        for array in each.loads if widens else ():
            if array.dtype in HALVES:
                self._values[read_float(array)] = widened = node("widened", (), "real", array.varies, array)
                if array.dtype == "bfloat16":
                    self._values[read_float(array).args[0]] = operation("to_bits", widened)
        if fused and self._holds(fused.condition):
            gradient, *before = map(self._value, (fused.gradient, *fused.before))
            call = node("fused", (gradient, *before, *fused.numbers), "real", ELEMENT)
            self._values |= {new: operation("updated", old, call) for old, new in zip(before, fused.after, strict=True)}

    def outputs(self) -> list[Symbol]:
        """In the place of the pass's."""
        each = self._each
        # Subnormal floats are left alone, as in torch: removing them would cost three more sweeps.
        stored = [value.args[0] if value.op == "flush" else value for value in each.stores.values()]
        return list(map(self._value, (*stored, *each.totals.values())))

    def _value(self, symbol: Symbol) -> Symbol:
        if symbol.varies and symbol not in self._values:
            self._values[symbol] = self._rewritten(symbol)
        return self._values.get(symbol, symbol)

    def _rewritten(self, symbol: Symbol) -> Symbol:
        if self._is_sum(symbol):
            return self._sum(self._multiplied_out(symbol, _ONE))
        args = list(map(self._value, symbol.args))
        match symbol.op, args:
            case "ratio", (a, b):
                return operation("where", operation("eq", b, _ZERO), _ZERO, operation("div", a, b))
            case "flush", (x, smallest):
                return operation("where", operation("lt", operation("abs", x), smallest), _ZERO, x)
            case "leaf" | "block_max", _:
                return with_args(symbol, args)
        return operation(symbol.op, *args, kind=symbol.kind if symbol.op not in COMPARISONS else None)

    def _is_sum(self, symbol: Symbol) -> bool:
        """Whether `_multiplied_out` takes this node apart."""
        if symbol.kind != "real":
            return False
        if symbol.op in ("div", "quick_div", "ratio"):
            bound = self._lower_bound(symbol.args[1]) if all(arg.varies for arg in symbol.args) else None
            return bound is not None and self._holds(bound > _SMALLEST_DIVISOR)
        if symbol.op == "where":
            return self._chosen(symbol) is not None
        return symbol.op in ("add", "sub", "mul", "neg")

    def _chosen(self, where: Symbol) -> Symbol | None:
        """The branch that every element takes, unless it is the other one that gives the result its shape."""
        condition, a, b = where.args
        if condition.varies:
            return None
        chosen = a if self._holds(condition) else b if self._holds(~condition) else None
        return chosen if chosen is not None and chosen.varies is where.varies else None

    def _terms(self, symbol: Symbol, factor: Symbol) -> list[_Term]:
        """Those of `factor * symbol`."""
        if not symbol.varies:
            return [_Term(factor * symbol)]
        # A difference must be taken before it is scaled, or that of two equal numbers may not be zero.
        is_scaled_difference = symbol.op == "sub" and factor is not _ONE and factor is not -_ONE
        is_whole = is_scaled_difference or self._each.readers[symbol] > 1 or symbol in self._values
        if is_whole or not self._is_sum(symbol):
            return [_Term(factor, (self._value(symbol),))]
        return self._multiplied_out(symbol, factor)

    def _multiplied_out(self, symbol: Symbol, factor: Symbol) -> list[_Term]:
        match symbol.op, symbol.args:
            case "where", _:
                chosen = self._chosen(symbol)
                assert chosen is not None
                return self._terms(chosen, factor)
            case "neg", (a,):
                return self._terms(a, -factor)
            case "add" | "sub", (a, b):
                return self._terms(a, factor) + self._terms(b, factor if symbol.op == "add" else -factor)
            case "mul", (a, b):
                varying, other = (a, b) if a.varies else (b, a)
                if other.varies or self._differs(other) or not self._holds(abs(factor * other) < _LARGEST_COEFFICIENT):
                    return [_Term(factor, (self._value(varying), self._value(other)), "mul")]
                return self._terms(varying, factor * other)
        numerator, denominator = self._terms(symbol.args[0], factor), self._value(symbol.args[1])
        if any(len(term.factors) != 1 for term in numerator):
            numerator = [_Term(_ONE, (self._sum(numerator),))]
        return [_Term(term.coefficient, (*term.factors, denominator), "div") for term in numerator]

    def _sum(self, terms: list[_Term]) -> Symbol:
        first = min(terms, key=self._cost_as_first)
        total = operation(first.op, *first.factors) if first.op else first.factors[0]
        if not self._holds(first.coefficient == 1):
            total = operation("mul", total, first.coefficient)
        for term in terms:
            if term is not first and term.factors:
                total = operation(SCALED[term.op], total, *term.factors, term.coefficient)
            elif term is not first and not self._holds(term.coefficient == 0):
                total = operation("add", total, term.coefficient)
        return total

    def _cost_as_first(self, term: _Term) -> int:
        """A sum starts from one of its terms. Each of the others then takes one operation."""
        return bool(term.op) + (term.coefficient is not _ONE) if term.factors else 3

    def _lower_bound(self, symbol: Symbol) -> Symbol | None:
        """A denominator with a positive bound, such as one with ε added to a root, needs no guard against zero."""
        if not symbol.varies:
            return symbol
        if symbol.op in ("abs", "exp") or symbol.detail in self._never_negative:
            return _ZERO
        if symbol.op not in ("add", "mul", "maximum", "sqrt"):
            return None
        match symbol.op, [bound for bound in map(self._lower_bound, symbol.args) if bound is not None]:
            case "add", (a, b):
                return a + b
            case "mul", (a, b) if self._holds((a >= 0) & (b >= 0)):
                return a * b
            case "mul", _ if symbol.args[0] is symbol.args[1]:
                return _ZERO
            case "maximum", (a, *others):
                return maximum(a, *others) if others else a
            case "sqrt", bounds:
                return sqrt(maximum(bounds[0], 0)) if bounds else _ZERO
        return None
