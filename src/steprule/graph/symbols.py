"""Symbolic values. Running a rule on them records its arithmetic as a graph, which each back end then follows."""

from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any, NoReturn

from steprule.graph.operations import LOGICAL, ON_NUMBERS, RESULT_KINDS, Kind, as_kind, on_numbers
from steprule.graph.shapes import BLOCK, TENSOR, Varies, joined

VOCABULARY = "sqrt, exp, log, sign, maximum, minimum, ratio, where, total, mean and norm"


class TraceError(TypeError):
    """A rule did something that cannot become a kernel."""


def _binary(op: str) -> tuple[Callable[["Symbol", "Value"], "Symbol"], Callable[["Symbol", "Value"], "Symbol"]]:
    """An operator's method, and the reflected one."""
    return (lambda a, b: apply(op, a, b)), (lambda b, a: apply(op, a, b))


class Symbol:
    """A node of the graph. Equal expressions are one object, so shared work is done once.

    `detail` is a constant's value, or what a leaf reads: a name, an `Array`, a `Setting` or a `Control`.
    `==` makes a node like any other operator, so compare symbols with `is`, or look them up in a dict or set.
    """

    __slots__ = ("args", "detail", "kind", "op", "varies")
    op: str
    args: tuple["Symbol", ...]
    kind: Kind
    varies: Varies
    detail: Any

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __pow__, __rpow__ = _binary("pow")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("shl")
    __rshift__, __rrshift__ = _binary("shr")
    __lt__, __gt__ = _binary("lt")
    __le__, __ge__ = _binary("le")
    __eq__ = _binary("eq")[0]  # type: ignore[assignment]
    __ne__ = _binary("ne")[0]  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Symbol":
        return apply("neg", self)

    def __abs__(self) -> "Symbol":
        return apply("abs", self)

    def __invert__(self) -> "Symbol":
        return apply("xor", self, True if self.kind == "bool" else -1)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a rule cannot branch on a value. Write steprule.where(condition, a, b) for `if`, "
            "& and | for `and` and `or`, and steprule.maximum or steprule.minimum for max and min"
        )

    def _unknown_function(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(f"a rule cannot call this function. Use arithmetic, abs, and steprule's {VOCABULARY}")

    def _array_method(self, *args: object, **kwargs: object) -> NoReturn:
        raise TraceError(
            "a rule cannot index a value or reduce it this way. "
            "Write steprule.total(x), steprule.mean(x) or steprule.norm(x), with over='rows' or 'columns' if need be"
        )

    def __array_function__(self, function: Callable[..., object], *args: object) -> NoReturn:
        refuse = self._array_method if hasattr(self, function.__name__) else self._unknown_function
        refuse()

    __float__ = __int__ = __array__ = _unknown_function
    __iter__ = __getitem__ = __matmul__ = sum = mean = norm = max = min = std = var = _array_method
    __array_ufunc__ = None


Value = Symbol | float

_interned: dict[tuple[object, ...], Symbol] = {}


def node(op: str, args: tuple[Symbol, ...], kind: Kind, varies: Varies, detail: object = None) -> Symbol:
    symbol = Symbol()
    symbol.op, symbol.args, symbol.kind, symbol.varies, symbol.detail = op, args, kind, varies, detail
    return _interned.setdefault((op, tuple(map(id, args)), kind, varies, repr(detail)), symbol)


def leaf(source: object, varies: Varies = TENSOR, kind: Kind = "real") -> Symbol:
    return node("leaf", (), kind, varies, source)


def lift(value: Value, kind: Kind = "real") -> Symbol:
    """`value` as a symbol of `kind`. A comparison counts as 0 or 1."""
    if not isinstance(value, Symbol):
        return node("constant", (), kind, TENSOR, as_kind(value, kind))
    if value.kind == "bool" and kind != "bool":
        return apply("where", value, lift(1, kind), lift(0, kind))
    if value.kind != kind:
        raise TraceError(f"expected {'a comparison' if kind == 'bool' else 'a number'} here")
    return value


def apply(op: str, *values: Value) -> Symbol:
    """The node for an element-wise operation, simplified where its arguments allow."""
    condition = (lift(values[0], "bool"),) if op == "where" else ()
    operands = values[len(condition) :]
    operand_kind = _operand_kind(op, operands)
    args = (*condition, *(lift(value, operand_kind) for value in operands))
    kind = RESULT_KINDS.get(op, operand_kind)
    varies = BLOCK if op == "block_max" else joined(arg.varies for arg in args)
    return spread(_simplest(op, tuple(map(unspread, args)), kind), varies)


def spread(symbol: Symbol, varies: Varies) -> Symbol:
    """`0 * g` is the constant 0, spread over the elements. Only a reduction cares how many of those there are."""
    symbol = unspread(symbol)
    return symbol if symbol.varies is varies else node("spread", (symbol,), symbol.kind, varies)


def unspread(symbol: Symbol) -> Symbol:
    return symbol.args[0] if symbol.op == "spread" else symbol


def _simplest(op: str, args: tuple[Symbol, ...], kind: Kind) -> Symbol:
    if op in ON_NUMBERS and all(arg.op == "constant" for arg in args):
        return lift(on_numbers(op, kind, (arg.detail for arg in args)), kind)
    simpler = _simplified(op, args)
    if simpler is not None:
        return simpler
    return node(op, args, kind, BLOCK if op == "block_max" else joined(arg.varies for arg in args))


def _operand_kind(op: str, operands: Sequence[Value]) -> Kind:
    if any(isinstance(value, Symbol) and value.kind == "int" for value in operands):
        return "int"
    return "bool" if op in LOGICAL else "real"


def _simplified(op: str, args: tuple[Symbol, ...]) -> Symbol | None:
    """Makes options that are switched off vanish, and keeps slow operations away from the elements."""
    match op, [arg.detail if arg.op == "constant" else None for arg in args]:
        case ("add" | "sub" | "shl" | "shr", [_, 0]) | ("mul" | "div" | "pow", [_, 1]) | ("mul", [0, _]):
            return args[0]
        case ("add", [0, _]) | ("mul", [1, _] | [_, 0]) | ("where", [True, _, _]):
            return args[1]
        case "where", [condition, _, _] if condition is False or args[1] is args[2]:
            return args[2]
        case "pow", [_, 2 | 3 | 4 as exponent]:
            return args[0] ** (exponent - 1) * args[0]
        case "pow", [_, 0.5]:
            return apply("sqrt", args[0])
        case "div", _ if args[0].varies and args[1].varies is not joined(arg.varies for arg in args):
            return args[0] * (1 / args[1])
    return None


def ordered(outputs: Iterable[Symbol], stop_at: Set[Symbol] = frozenset()) -> list[Symbol]:
    """Every node that the outputs need, each after its arguments. The arguments of `stop_at` are not needed."""
    seen: dict[Symbol, None] = {}

    def visit(symbol: Symbol) -> None:
        if symbol not in seen:
            for arg in () if symbol in stop_at else symbol.args:
                visit(arg)
            seen[symbol] = None

    for output in outputs:
        visit(output)
    return list(seen)


def with_args(symbol: Symbol, args: Iterable[Symbol]) -> Symbol:
    """The same operation on other arguments, which stand for the same values."""
    return node(symbol.op, tuple(args), symbol.kind, symbol.varies, symbol.detail) if symbol.args else symbol
