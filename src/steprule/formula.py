"""Writes a rule's recurrence as text, from the graph that the kernels are built from."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from steprule.rules import Recipe, Rule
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
_LONGEST_REPEAT = 16


def lean_recipe(rule: Rule, settings: Mapping[str, Any]) -> Recipe:
    """The recipe for numbers that will not change, in which the term of every zero vanishes."""
    recipe, plain = (
        rule.recipe(settings),
        (name for name in rule.numbers if isinstance(settings.get(name), int | float)),
    )
    zeros = tuple((name, 0.0) for name in plain if name != "lr" and settings[name] == 0)
    return replace(recipe, fixed=recipe.fixed + zeros)


def recurrence(rule: Rule, convention: str = "torch", **settings: Any) -> str:
    """One update as lines of Python-like text. A prime marks a new value, and settings of zero drop out.

    A long term that is used twice gets a line of its own, as k1, k2 and so on.
    """
    recipe = lean_recipe(rule, rule.settings(convention, settings))
    p = leaf("p", ELEMENT)
    step = trace_step(
        recipe,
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
    readers = Counter(arg for symbol in ordered(results) for arg in symbol.args)
    for symbol in ordered(results):
        text = _text(symbol, known)
        if symbol in results or (readers[symbol] > 1 and len(text) > _LONGEST_REPEAT):
            known[symbol] = results.get(symbol) or f"k{len(known.keys() - results.keys()) + 1}"
            lines.append(f"{known[symbol]} = {text}")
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
    if op in ("add", "sub") and right.startswith("-") and args[1].op not in ("add", "sub"):
        sign, right = "+" if op == "sub" else "-", right[1:].removeprefix("1 * ")
    return f"{left}{sign}{right}" if op == "pow" else f"{left} {sign} {right}", binding
