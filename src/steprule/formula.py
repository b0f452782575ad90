"""Writes a rule's recurrence as text, from the graph that the kernels are built from."""

from dataclasses import replace
from typing import Any

from steprule.rules import Rule
from steprule.rules.step import trace_step
from steprule.trace import ELEMENT, Symbol, leaf, ordered

_INFIX = {
    **{op: (sign, 0) for op, sign in {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|"}.items()},
    "xor": ("xor", 0),
    "add": ("+", 1),
    "sub": ("-", 1),
    "mul": ("*", 2),
    "div": ("/", 2),
    "ratio": ("/", 2),
    "pow": ("**", 3),
}
_ATOM = 4


def recurrence(rule: Rule, convention: str = "torch", **settings: Any) -> str:
    """One update as lines of Python-like text. A prime marks a new value, and settings of zero drop out."""
    complete = rule.settings(convention, settings)
    recipe = rule.recipe(complete)
    zeros = tuple((name, 0.0) for name in rule.numbers if name != "lr" and complete[name] == 0)
    p = leaf("p", ELEMENT)
    step = trace_step(
        replace(recipe, fixed=recipe.fixed + zeros),
        rule.placeholder,
        leaf("g", ELEMENT),
        p,
        leaf("t"),
        leaf("resolution"),
    )
    results = {value: f"{name}'" for name, value in step.state.items()}
    results[(1 - step.shrink) * p - step.change] = "p'"
    known: dict[Symbol, str] = {}
    lines = []
    for symbol in ordered(results):
        if symbol in results:
            lines.append(f"{results[symbol]} = {_text(symbol, known)}")
            known[symbol] = results[symbol]
    return "\n".join(lines)


def _text(symbol: Symbol, known: dict[Symbol, str], context: int = 0) -> str:
    text, binding = _unbracketed(symbol, known)
    return f"({text})" if binding < context else text


def _unbracketed(symbol: Symbol, known: dict[Symbol, str]) -> tuple[str, int]:
    op, args = symbol.op, symbol.args
    if symbol in known:
        return known[symbol], _ATOM
    if op == "constant":
        return f"{symbol.detail:g}", _ATOM if symbol.detail >= 0 else 2
    if op == "leaf":
        if isinstance(symbol.detail, str):
            return symbol.detail, _ATOM
        _, name, index = symbol.detail
        return f"beta{index + 1}" if name == "betas" else f"{name}[{index}]" if index else name, _ATOM
    if op == "neg":
        return f"-{_text(args[0], known, 3)}", 2
    if op == "mul" and args[1].op == "div" and args[1].args[0].detail == 1:
        op, args = "div", (args[0], args[1].args[1])
    if op not in _INFIX:
        return f"{op}({', '.join(_text(arg, known) for arg in args)})", _ATOM
    sign, binding = _INFIX[op]
    left = _text(args[0], known, binding + (op == "pow"))
    right = _text(args[1], known, binding + (op not in ("add", "mul")))
    return f"{left}{sign}{right}" if op == "pow" else f"{left} {sign} {right}", binding
