"""Writes a graph as lines of Python-like text."""

from collections import Counter
from collections.abc import Mapping

from steprule.graph.symbols import Symbol, ordered

# How tightly each kind of term binds.
_COMPARISON, _SUM, _PRODUCT, _POWER, _ATOM = range(5)
_INFIX = {
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "and": ("&", _COMPARISON),
    "or": ("|", _COMPARISON),
    "xor": ("xor", _COMPARISON),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "ratio": ("/", _PRODUCT),
    "pow": ("**", _POWER),
}
_LONGEST_REPEAT = 16


def formulas(results: Mapping[Symbol, str], inputs: Mapping[Symbol, str]) -> list[str]:
    """A line for each result, given their names and the inputs'. A long term that is used twice gets one too."""
    names, lines, terms = dict(inputs), [], 0
    readers = Counter(arg for symbol in ordered(results) for arg in symbol.args)
    for symbol in ordered(results):
        text = _text(symbol, names)
        if symbol in results:
            name = results[symbol]
        elif readers[symbol] > 1 and len(text) > _LONGEST_REPEAT and symbol.op != "leaf":
            terms += 1
            name = f"k{terms}"
        else:
            continue
        lines.append(f"{name} = {text}")
        names[symbol] = name
    return lines


def _text(symbol: Symbol, names: Mapping[Symbol, str], context: int = _COMPARISON) -> str:
    text, binding = _unbracketed(symbol, names)
    return f"({text})" if binding < context else text


def _unbracketed(symbol: Symbol, names: Mapping[Symbol, str]) -> tuple[str, int]:
    op, args = symbol.op, symbol.args
    if symbol in names:
        return names[symbol], _ATOM
    if op == "constant":
        return f"{symbol.detail:.15g}", _ATOM if symbol.detail >= 0 else _PRODUCT
    if op == "leaf":
        return symbol.detail, _ATOM
    if op == "neg":
        return f"-{_text(args[0], names, _POWER)}", _PRODUCT
    if op == "mul" and args[1].op == "div" and args[1].args[0].detail == 1:
        op, args = "div", (args[0], args[1].args[1])
    if op == "call":
        return f"{symbol.detail}({_text(args[0], names)})", _ATOM
    if op not in _INFIX:
        over = [f"over={symbol.detail!r}"] if symbol.detail else []
        return f"{op}({', '.join([*(_text(arg, names) for arg in args), *over])})", _ATOM
    sign, binding = _INFIX[op]
    # An operand that binds only as tightly as its operator needs brackets, unless the order makes no difference.
    left = _text(args[0], names, binding + 1 if binding in (_POWER, _COMPARISON) else binding)
    right = _text(args[1], names, binding if op in ("add", "mul") else binding + 1)
    # "a + -b" reads better as "a - b".
    if op in ("add", "sub") and right.startswith("-") and args[1].op not in ("add", "sub"):
        sign, right = "+" if op == "sub" else "-", right[1:].removeprefix("1 * ")
    return f"{left}{sign}{right}" if op == "pow" else f"{left} {sign} {right}", binding
