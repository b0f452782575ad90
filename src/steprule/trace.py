"""Symbolic values. Running a rule on them records its arithmetic as a graph, which each back end then follows."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn

Kind = Literal["real", "int", "bool"]

# How often a value varies. Whatever varies only by tensor is computed once a step, in float64.
TENSOR, BLOCK, ELEMENT = range(3)

VOCABULARY = "sqrt, exp, log, sign, maximum, minimum, ratio and where"
COMPARISONS = ("lt", "le", "eq", "ne")


class TraceError(TypeError):
    """A rule did something that cannot become an element-wise kernel."""


def _binary(op: str) -> tuple[Callable[..., "Symbol"], Callable[..., "Symbol"]]:
    return (lambda a, b: apply(op, a, b)), (lambda b, a: apply(op, a, b))


class Symbol:
    """A node of the graph. Equal expressions are one object, so shared work is done once."""

    __slots__ = ("args", "detail", "kind", "op", "varies")
    op: str
    args: tuple["Symbol", ...]
    kind: Kind
    varies: int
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

    def _unknown_function(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(f"a rule cannot call this function. Use arithmetic, abs, and steprule's {VOCABULARY}")

    def _reduction(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            "a rule sees one element at a time, so it cannot reduce or index. "
            "Write it element by element; for the gradient's norm, use max_grad_norm"
        )

    def __array_function__(self, function: Any, *args: Any) -> NoReturn:
        refuse = self._reduction if hasattr(self, function.__name__) else self._unknown_function
        refuse()

    __float__ = __int__ = __array__ = _unknown_function
    __iter__ = __getitem__ = __matmul__ = sum = mean = norm = max = min = std = var = _reduction
    __array_ufunc__ = None


Value = Symbol | float

_interned: dict[tuple[Any, ...], Symbol] = {}


def node(op: str, args: tuple[Symbol, ...], kind: Kind, varies: int, detail: Any = None) -> Symbol:
    symbol = Symbol()
    symbol.op, symbol.args, symbol.kind, symbol.varies, symbol.detail = op, args, kind, varies, detail
    return _interned.setdefault((op, tuple(map(id, args)), kind, varies, repr(detail)), symbol)


def leaf(name: Any, varies: int = TENSOR, kind: Kind = "real") -> Symbol:
    return node("leaf", (), kind, varies, name)


def lift(value: Any, kind: Kind = "real") -> Symbol:
    """`value` as a symbol of `kind`. A comparison counts as 0 or 1."""
    if not isinstance(value, Symbol):
        convert: Any = {"real": float, "int": _wrap, "bool": bool}[kind]
        return node("constant", (), kind, TENSOR, convert(value))
    if value.kind == "bool" and kind != "bool":
        return apply("where", value, lift(1, kind), lift(0, kind))
    if value.kind != kind:
        raise TraceError(f"expected {'a comparison' if kind == 'bool' else 'a number'} here")
    return value


def _wrap(value: float) -> int:
    return (int(value) + 2**31) % 2**32 - 2**31


# What each operation means on Python numbers. Integers are 32 bits wide and wrap.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor", *COMPARISONS)},
    "div": lambda a, b: a / b if b else a * math.inf,
    "pow": math.pow,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "sqrt": lambda x: math.sqrt(x) if x >= 0 else math.nan,
    "exp": math.exp,
    "log": lambda x: math.log(x) if x > 0 else -math.inf if x == 0 else math.nan,
    "maximum": max,
    "minimum": min,
    "ratio": lambda a, b: a / b if b else 0.0,
    "where": lambda condition, a, b: a if condition else b,
    "flush": lambda x, smallest: 0.0 if abs(x) < smallest else x,
    "to_int": int,
    "to_real": float,
}
_RESULT_KINDS: dict[str, Kind] = {
    **dict.fromkeys(COMPARISONS, "bool"),
    **dict.fromkeys(("to_int", "to_bits"), "int"),
    **dict.fromkeys(("to_real", "from_bits"), "real"),
}


def on_numbers(op: str, kind: Kind, args: Iterable[Any]) -> Any:
    result = ON_NUMBERS[op](*args)
    return _wrap(result) if kind == "int" else result


def apply(op: str, *values: Any) -> Symbol:
    condition = (lift(values[0], "bool"),) if op == "where" else ()
    operands = values[len(condition) :]
    kinds = [value.kind for value in operands if isinstance(value, Symbol)]
    logical = op in ("and", "or", "xor")
    kind: Kind = "int" if "int" in kinds else "bool" if logical else "real"
    args = (*condition, *(lift(value, kind) for value in operands))
    kind = _RESULT_KINDS.get(op, kind)
    if op in ON_NUMBERS and all(arg.op == "constant" for arg in args):
        return lift(on_numbers(op, kind, (arg.detail for arg in args)), kind)
    shorter = _shortcut(op, args)
    if shorter is not None:
        return shorter
    return node(op, args, kind, BLOCK if op == "block_max" else max(arg.varies for arg in args))


def _shortcut(op: str, args: tuple[Symbol, ...]) -> Symbol | None:
    """Makes options that are switched off vanish, and keeps slow operations away from the elements."""
    match op, [arg.detail if arg.op == "constant" else None for arg in args]:
        case ("add" | "sub" | "shl" | "shr", [_, 0]) | ("mul" | "div" | "pow", [_, 1]) | ("mul", [0, _]):
            return args[0]
        case ("add", [0, _]) | ("mul", [1, _] | [_, 0]) | ("where", [True, _, _]):
            return args[1]
        case "where", [known, _, _] if known is False or args[1] is args[2]:
            return args[2]
        case "pow", [_, 2 | 3 | 4 as exponent]:
            return args[0] ** (exponent - 1) * args[0]
        case "pow", [_, 0.5]:
            return sqrt(args[0])
        case "div", _ if args[1].varies < args[0].varies:
            return args[0] * (1 / args[1])
    return None


def ordered(outputs: Iterable[Symbol]) -> list[Symbol]:
    """Every node that the outputs need, each after its arguments."""
    seen: dict[Symbol, None] = {}

    def visit(symbol: Symbol) -> None:
        if symbol not in seen:
            for arg in symbol.args:
                visit(arg)
            seen[symbol] = None

    for output in outputs:
        visit(output)
    return list(seen)


def sqrt(x: Value) -> Symbol:
    return apply("sqrt", x)


def exp(x: Value) -> Symbol:
    return apply("exp", x)


def log(x: Value) -> Symbol:
    return apply("log", x)


def maximum(a: Value, b: Value) -> Symbol:
    return apply("maximum", a, b)


def minimum(a: Value, b: Value) -> Symbol:
    return apply("minimum", a, b)


def where(condition: Symbol | bool, a: Value, b: Value) -> Symbol:
    """`a` where the condition holds, and `b` elsewhere."""
    return apply("where", condition, a, b)


def ratio(a: Value, b: Value) -> Symbol:
    """`a / b`, and 0 where `b` is 0."""
    return apply("ratio", a, b)


def sign(x: Value) -> Symbol:
    return where(x > 0, 1, where(x < 0, -1, x))
