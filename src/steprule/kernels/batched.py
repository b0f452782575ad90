"""Runs a program of plain floats on many tensors at once, in as few passes as torch's foreach optimizers make.

Each value is read as a sum of terms with scalar coefficients, which maps onto add, addcmul and addcdiv in place.
"""

from collections.abc import Callable, Mapping
from typing import Any

from steprule.kernels.array import Operations
from steprule.kernels.program import Program
from steprule.trace import Symbol

Tensors = list[Any]
# A coefficient, then nothing, or tensors, or an operation and two lists of tensors.
Term = tuple[Any, ...]


def can_batch(program: Program) -> bool:
    return program.total is None and all(array.dtype == program.precision for array in program.arrays if array.varies)


class BatchedRun:
    """`each(name, tensors, ...)` applies torch's operation of that name to lists. `ops` covers what it lacks."""

    def __init__(self, each: Callable[..., Any], ops: Operations, scalars: Mapping[Symbol, Any]) -> None:
        self.each, self.ops, self.scalars = each, ops, scalars
        self.values: dict[Symbol, Tensors] = {}
        # Temporaries with one reader, which may be overwritten. Holding them keeps their ids from being reused.
        self.spare: dict[int, Tensors] = {}

    def __call__(self, program: Program, arrays: Mapping[str, Tensors]) -> None:
        self.readers = program.readers
        self.values = {symbol: arrays[symbol.detail.key] for symbol in program.body if symbol.op == "leaf"}
        self.weights = arrays["weight"]
        self.targets = {id(arrays[array.key]) for array in program.stores}
        delayed = []
        for at, (array, value) in enumerate(program.stores.items(), 1):
            target = arrays[array.key]
            unread_later = self.readers[array.load()] == 1 or at == len(program.stores)
            # Subnormals are left alone, as in torch: removing them would cost three more passes.
            result = self._result(value.args[0] if value.op == "flush" else value, target, unread_later)
            if result is not target:
                delayed.append((target, self._detached(result)))
        for target, result in delayed:
            self.each("copy_", target, result)

    def _result(self, value: Symbol, target: Tensors, overwrite: bool) -> Tensors:
        if not value.varies:
            return self._sum(self._terms(value, 1.0), None)
        if value not in self.values:
            self.values[value] = self._compute(value, target if overwrite else None)
            self.spare.pop(id(self.values[value]), None)
        return self.values[value]

    def _detached(self, tensors: Tensors) -> Tensors:
        """A copy, if these are about to be overwritten."""
        return self.each("mul", tensors, 1.0) if id(tensors) in self.targets else tensors

    def _scalar(self, symbol: Symbol) -> Any:
        return symbol.detail if symbol.op == "constant" else self.scalars[symbol]

    def _value(self, symbol: Symbol) -> Tensors:
        if symbol not in self.values:
            result = self._compute(symbol, None)
            if self.readers[symbol] == 1:
                return result
            self.spare.pop(id(result), None)
            self.values[symbol] = self._detached(result)
        return self.values[symbol]

    def _fresh(self, tensors: Tensors) -> Tensors:
        self.spare[id(tensors)] = tensors
        return tensors

    def _compute(self, symbol: Symbol, target: Tensors | None) -> Tensors:
        op, args = symbol.op, symbol.args
        if self._is_sum(symbol):
            return self._sum(self._expand(symbol, 1.0), target)
        if op in ("sqrt", "abs", "exp", "log") or (op in ("maximum", "minimum") and args[0].varies and args[1].varies):
            others = [self._value(arg) for arg in args[1:]]
            first = self._sum(self._terms(args[0], 1.0), target if op in ("maximum", "minimum") else None)
            if first is target or id(first) in self.spare:
                self.each(f"{op}_", first, *others)
                return first
            return self._fresh(self.each(op, first, *others))
        columns = [self._value(arg) if arg.varies else None for arg in args]
        count = max(len(column) for column in columns if column)
        filled = [column or [self._scalar(arg)] * count for column, arg in zip(columns, args, strict=True)]
        return self._fresh(list(map(self.ops[op], *filled)))

    def _terms(self, symbol: Symbol, factor: float) -> list[Term]:
        if not symbol.varies:
            return [(factor * self._scalar(symbol),)]
        if self.readers[symbol] == 1 and symbol not in self.values:
            return self._expand(symbol, factor)
        return [(factor, self._value(symbol))]

    def _expand(self, symbol: Symbol, factor: float) -> list[Term]:
        match symbol.op, symbol.args:
            case "where", (condition, a, b) if not condition.varies:
                return self._terms(a if self._scalar(condition) else b, factor)
            case "neg", (a,):
                return self._terms(a, -factor)
            case "add" | "sub", (a, b):
                return self._terms(a, factor) + self._terms(b, factor if symbol.op == "add" else -factor)
            case "mul", (a, b) if a.varies and b.varies:
                return [(factor, "mul", self._value(a), self._value(b))]
            case "mul", (a, b):
                return (
                    self._terms(a, factor * self._scalar(b)) if a.varies else self._terms(b, factor * self._scalar(a))
                )
            case "div" | "ratio", (a, b) if self._is_sum(symbol):
                numerator, denominator = self._terms(a, factor), self._value(b)
                if any(len(term) != 2 for term in numerator):
                    numerator = [(1.0, self._sum(numerator, None))]
                return [(coefficient, "div", tensors, denominator) for coefficient, tensors in numerator]
        return [(factor, self._value(symbol))]

    def _is_sum(self, symbol: Symbol) -> bool:
        if symbol.op in ("div", "ratio"):
            return all(arg.varies for arg in symbol.args) and (symbol.op == "div" or self._is_positive(symbol.args[1]))
        return symbol.op in ("add", "sub", "mul", "neg") or (symbol.op == "where" and not symbol.args[0].varies)

    def _sum(self, terms: list[Term], target: Tensors | None) -> Tensors:
        if all(len(term) == 1 for term in terms):
            constant = sum(term[0] for term in terms)
            return self._fresh([weight.new_full(weight.shape, constant) for weight in self.weights])
        mentions = [term for term in terms if any(part is target for part in term[1:])]
        in_place = len(mentions) == 1 and len(mentions[0]) == 2
        first = (
            mentions[0] if in_place else min(terms, key=lambda term: (len(term) == 1, id(term[-1]) not in self.spare))
        )
        rest = [term for term in terms if term is not first]
        coefficient, total = first[0], first[1] if len(first) == 2 else self._fresh(self.each(*first[1:]))
        if not (in_place or id(total) in self.spare):
            if coefficient == 1 and not rest:
                return total
            total = self._fresh(self.each("mul", total, coefficient))
        elif len(rest) == 1 and len(rest[0]) == 2 and rest[0][0] == 1 - coefficient != 0:
            self.each("lerp_", total, rest[0][1], rest[0][0])
            return total
        elif coefficient != 1:
            self.each("mul_", total, coefficient)
        for coefficient, *parts in rest:
            if len(parts) == 3:
                self.each(f"addc{parts[0]}_", total, parts[1], parts[2], value=coefficient)
            elif parts:
                self.each("add_", total, parts[0], alpha=coefficient)
            elif coefficient:
                self.each("add_", total, coefficient)
        return total

    def _is_positive(self, symbol: Symbol) -> bool:
        """Whether a denominator has a positive ε added in, so that `ratio` needs no guard."""
        if not symbol.varies:
            return bool(self._scalar(symbol) > 1e-30)
        if symbol.op in ("add", "maximum"):
            return any(map(self._is_positive, symbol.args))
        return symbol.op in ("mul", "sqrt") and all(map(self._is_positive, symbol.args))
