"""Runs a pass over plain floats on many tensors at once, in about as few sweeps as torch's foreach optimizers make.

Each value is read as a sum of terms with scalar coefficients, which maps onto add, addcmul and addcdiv in place.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from steprule.backends.arrays.library import Operations, Tensor
from steprule.graph.leaves import Array
from steprule.graph.passes import Pass
from steprule.graph.symbols import Symbol

Tensors = list[Tensor]
# Applies torch's operation of that name to lists of tensors: `for_each("add_", targets, others, alpha=2)`.
ForEach = Callable[..., Tensors]
# A product of a few scalars of up to this size is still a float32.
_LARGEST_SCALAR = 1e12
_SMALLEST_DIVISOR = 1e-30


class _Term(NamedTuple):
    """`coefficient` alone, or times one list of tensors, or times the product or quotient of two, as `op` says."""

    coefficient: float
    factors: tuple[Tensors, ...] = ()
    op: str = ""


def can_batch(each: Pass, precision: str, scalars: Mapping[Symbol, float]) -> bool:
    """Multiplying a sum out is safe only for moderate scalars: inf * (2 - 1) is not inf * 2 - inf * 1."""
    if each.totals or each.broadcast or any(array.dtype != precision for array in (*each.loads, *each.stores)):
        return False
    constants = (symbol.detail for symbol in each.readers if symbol.op == "constant")
    return all(abs(number) <= _LARGEST_SCALAR for number in (*constants, *(scalars[symbol] for symbol in each.scalars)))


class BatchedLoop:
    """One run of a pass. `ops` covers what `for_each` lacks. The arrays in `never_negative` hold squares or sizes.

    Only two kinds of list are ever overwritten: a temporary in `_spare`, which has one reader, and a store's target,
    once nothing else needs its old value. So a computed value in `_values` is never spare, nor another store's target.
    """

    def __init__(
        self,
        each: Pass,
        for_each: ForEach,
        ops: Operations,
        scalars: Mapping[Symbol, float],
        never_negative: Collection[Array],
    ) -> None:
        self._each, self._for_each, self._ops, self._scalars = each, for_each, ops, scalars
        self._readers, self._never_negative = each.readers, never_negative
        self._values: dict[Symbol, Tensors] = {}
        # Temporaries with one reader, which may be overwritten. Holding them keeps their ids from being reused.
        self._spare: dict[int, Tensors] = {}

    def run(self, arrays: Mapping[str, Tensors]) -> None:
        stores = self._each.stores
        self._values = {array.load(): arrays[array.key] for array in self._each.loads}
        self._like = arrays[next(iter(stores)).key]
        self._targets = {id(arrays[array.key]) for array in stores}
        delayed = []
        for at, (array, value) in enumerate(stores.items(), 1):
            target = arrays[array.key]
            may_overwrite = self._readers[array.load()] == 1 or at == len(stores)
            # Subnormals are left alone, as in torch: removing them would cost three more sweeps.
            result = self._result(value.args[0] if value.op == "flush" else value, target if may_overwrite else None)
            if result is not target:
                delayed.append((target, self._detached(result)))
        for target, result in delayed:
            self._for_each("copy_", target, result)

    def _result(self, value: Symbol, target: Tensors | None) -> Tensors:
        """The value to be stored. It is formed in `target` if that can be done."""
        if not value.varies:
            return self._sum(self._terms(value, 1.0), None)
        if value not in self._values:
            result = self._compute(value, target)
            self._spare.pop(id(result), None)
            self._values[value] = result if result is target else self._detached(result)
        return self._values[value]

    def _value(self, symbol: Symbol) -> Tensors:
        if symbol not in self._values:
            result = self._compute(symbol, None)
            if self._readers[symbol] == 1:
                return result
            self._spare.pop(id(result), None)
            self._values[symbol] = self._detached(result)
        return self._values[symbol]

    def _scalar(self, symbol: Symbol) -> float:
        return symbol.detail if symbol.op == "constant" else self._scalars[symbol]

    def _detached(self, tensors: Tensors) -> Tensors:
        """A copy, if these are about to be overwritten."""
        return self._for_each("mul", tensors, 1.0) if id(tensors) in self._targets else tensors

    def _fresh(self, tensors: Tensors) -> Tensors:
        self._spare[id(tensors)] = tensors
        return tensors

    def _compute(self, symbol: Symbol, target: Tensors | None) -> Tensors:
        op, args = symbol.op, symbol.args
        if self._is_sum(symbol):
            return self._sum(self._multiplied_out(symbol, 1.0), target)
        is_extreme = op in ("maximum", "minimum") and all(arg.varies for arg in args)
        if is_extreme or op in ("sqrt", "abs", "exp", "log"):
            others = [self._value(arg) for arg in args[1:]]
            first = self._sum(self._terms(args[0], 1.0), target if is_extreme else None)
            if first is target or id(first) in self._spare:
                self._for_each(f"{op}_", first, *others)
                return first
            return self._fresh(self._for_each(op, first, *others))
        columns = [self._value(arg) if arg.varies else [self._scalar(arg)] * len(self._like) for arg in args]
        return self._fresh(list(map(self._ops[op], *columns)))

    def _is_sum(self, symbol: Symbol) -> bool:
        """Whether `_multiplied_out` takes this node apart."""
        if symbol.op in ("div", "ratio"):
            return all(arg.varies for arg in symbol.args) and self._lower_bound(symbol.args[1]) > _SMALLEST_DIVISOR
        if symbol.op == "where":
            return symbol.kind == "real" and not symbol.args[0].varies
        return symbol.op in ("add", "sub", "mul", "neg")

    def _terms(self, symbol: Symbol, factor: float) -> list[_Term]:
        """Those of `factor * symbol`."""
        if not symbol.varies:
            return [_Term(factor * self._scalar(symbol))]
        if self._readers[symbol] == 1 and symbol not in self._values and self._is_sum(symbol):
            return self._multiplied_out(symbol, factor)
        return [_Term(factor, (self._value(symbol),))]

    def _multiplied_out(self, symbol: Symbol, factor: float) -> list[_Term]:
        match symbol.op, symbol.args:
            case "where", (condition, a, b):
                return self._terms(a if self._scalar(condition) else b, factor)
            case "neg", (a,):
                return self._terms(a, -factor)
            case "add" | "sub", (a, b):
                return self._terms(a, factor) + self._terms(b, factor if symbol.op == "add" else -factor)
            case "mul", (a, b) if a.varies and b.varies:
                return [_Term(factor, (self._value(a), self._value(b)), "mul")]
            case "mul", (a, b):
                varying, scalar = (a, b) if a.varies else (b, a)
                return self._terms(varying, factor * self._scalar(scalar))
        numerator, denominator = self._terms(symbol.args[0], factor), self._value(symbol.args[1])
        if any(len(term.factors) != 1 for term in numerator):
            numerator = [_Term(1.0, (self._sum(numerator, None),))]
        return [_Term(term.coefficient, (*term.factors, denominator), "div") for term in numerator]

    def _sum(self, terms: list[_Term], target: Tensors | None) -> Tensors:
        """It is formed in `target` if just one term reads that, and otherwise in a temporary."""
        if not any(term.factors for term in terms):
            constant = sum(term.coefficient for term in terms)
            return self._fresh([like.new_full(like.shape, constant) for like in self._like])
        reading = [term for term in terms if any(factor is target for factor in term.factors)]
        in_place = len(reading) == 1 and not reading[0].op
        first = reading[0] if in_place else min(terms, key=self._cost_as_first)
        rest = [term for term in terms if term is not first]

        total = self._fresh(self._for_each(first.op, *first.factors)) if first.op else first.factors[0]
        if in_place or id(total) in self._spare:
            if first.coefficient != 1:
                self._for_each("mul_", total, first.coefficient)
        elif rest or first.coefficient != 1:
            total = self._fresh(self._for_each("mul", total, first.coefficient))
        for term in rest:
            if term.op:
                self._for_each(f"addc{term.op}_", total, *term.factors, value=term.coefficient)
            elif term.factors:
                self._for_each("add_", total, *term.factors, alpha=term.coefficient)
            elif term.coefficient:
                self._for_each("add_", total, term.coefficient)
        return total

    def _cost_as_first(self, term: _Term) -> int:
        """A sum starts from one of its terms, and best from a temporary, which it can overwrite."""
        if not term.factors:
            return 2
        return 0 if id(term.factors[-1]) in self._spare else 1

    def _lower_bound(self, symbol: Symbol) -> float:
        """A denominator with a positive bound, such as one with ε added to a root, needs no guard against zero."""
        if not symbol.varies:
            return self._scalar(symbol)
        bounds = [self._lower_bound(arg) for arg in symbol.args]
        match symbol.op:
            case "leaf" if symbol.detail in self._never_negative:
                return 0.0
            case "add":
                return sum(bounds)
            case "maximum":
                return max(bounds)
            case "mul" if min(bounds) >= 0:
                return math.prod(bounds)
            case "mul" if symbol.args[0] is symbol.args[1]:
                return 0.0
            case "sqrt":
                return math.sqrt(max(bounds[0], 0.0))
            case "abs" | "exp":
                return 0.0
        return -math.inf
