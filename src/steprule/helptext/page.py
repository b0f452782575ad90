"""Puts an optimizer's help together: summary, equations, arguments and an example."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from steprule.equations import recurrence
from steprule.helptext.arguments import DESCRIPTIONS, SPELLINGS, SPELLINGS_IN_RULE, UNDESCRIBED
from steprule.helptext.front_ends import FrontEnd
from steprule.rules import Rule

_WIDTH = 100
# Their descriptions say all that an equation would.
_WITHOUT_EQUATIONS = ("lr", "maximize", "max_grad_value", "decoupled_weight_decay")


class _LazyDocstring:
    """A class's `__doc__`, written when it is first read, so that importing traces no equations."""

    def __init__(self, write: Callable[[], str]) -> None:
        self._write, self._text = write, ""

    def __get__(self, instance: object, owner: type | None = None) -> str:
        self._text = self._text or self._write()
        return self._text


def document_class(cls: Any, front_end: FrontEnd, options: type, summary: str | None = None) -> None:
    """`options` is the TypedDict of the constructor's `**options`, which also takes any setting of `cls.rule`."""
    keywords = [*cls.rule.own_settings, *options.__annotations__, *cls.rule.numbers, *cls.rule.switches]
    cls.__doc__ = _LazyDocstring(functools.partial(describe, cls, front_end, cls.rule, summary, keywords))


def describe(
    constructor: Callable[..., Any], front_end: FrontEnd, rule: Rule, summary: str | None = None,
    keywords: Iterable[str] = (), settings: Mapping[str, Any] | None = None,
) -> str:  # fmt: skip
    """summary: None for a constructor that `from_rule` made.
    keywords: what it takes beyond its signature.
    settings: where it departs from the rule's defaults.
    """
    convention = (settings or {}).get("convention", rule.convention_for(front_end.convention))
    defaults = rule.settings(convention, settings or {})
    parameters = inspect.signature(constructor).parameters.values()
    named = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    # A setting is listed once, in the signature's spelling.
    in_signature = {_setting(name, rule)[0] for name in named}
    arguments = [*named, *(name for name in dict.fromkeys(keywords) if name not in in_signature)]
    shown_defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    switchable = [_setting(name, rule)[0] for name in arguments if name in named or name not in rule.form]

    optimizer = f"{front_end.module}.{constructor.__name__}" if summary else f"{front_end.module}.from_rule(rule)"
    is_implied = summary or convention == front_end.convention
    extra = "" if is_implied else f", convention={convention!r}"
    example = front_end.special_examples.get(rule.name, front_end.example).format(optimizer=optimizer, keywords=extra)
    entries = [_entry(name, front_end, rule, shown_defaults | defaults) for name in arguments]
    return "\n\n".join(
        [
            summary or inspect.getdoc(rule.update) or f"The optimizer for the rule {rule.name}.",
            textwrap.fill(_legend(rule, defaults), _WIDTH),
            _equations(rule, defaults, switchable),
            "Args:\n" + "\n".join(filter(None, entries)),
            "Example:\n" + textwrap.indent(example, "    >>> "),
        ]
    )


def _setting(argument: str, rule: Rule) -> tuple[str, int | None]:
    """The rule's name for an argument, and the index if it is one of several numbers."""
    if argument in rule.numbers or argument in rule.switches:
        return argument, None
    return (SPELLINGS | SPELLINGS_IN_RULE.get(rule.name, {})).get(argument, (argument, None))


def _legend(rule: Rule, defaults: Mapping[str, Any]) -> str:
    state = [f"{name} is the state {slot.key!r}, from {slot.initial}" for name, slot in rule.state.items()]
    terms = "; ".join(["p is the weight", "g is its gradient", "t is the update number, from 1", *state])
    return f"One update, in the {defaults['convention']!r} convention. A prime marks a new value. Here {terms}."


def _equations(rule: Rule, defaults: Mapping[str, Any], names: Iterable[str]) -> str:
    """The default recurrence, then the lines that each of the named settings changes when it is switched on."""

    def lines(switched_on: Iterable[str]) -> list[str]:
        changes = {name: True if name in rule.switches else 0.5 for name in switched_on}
        return recurrence(rule, **{**defaults, **changes}).splitlines()

    off = [name for name in names if defaults.get(name) == 0 and name not in _WITHOUT_EQUATIONS]
    buffers = [slot.when for slot in rule.state.values() if slot.when in off and slot.when in rule.numbers]
    plain = lines([])
    blocks = [textwrap.indent("\n".join(plain), "    ")]
    for name in off:
        # A setting such as nesterov does nothing until momentum is on.
        switched_on = [name]
        new = lines(switched_on)
        if new == plain and lines([*buffers, name]) != lines(buffers):
            switched_on = [*buffers, name]
            new = lines(switched_on)
        changed = [line for line in new if line not in plain]
        if changed:
            blocks.append(f"With {' and '.join(switched_on)}:\n\n" + textwrap.indent("\n".join(changed), "    "))
    if any("resolution" in block for block in blocks):
        blocks.append("resolution is the relative rounding error of the stored state.")
    return "\n\n".join(blocks)


def _entry(argument: str, front_end: FrontEnd, rule: Rule, defaults: Mapping[str, Any]) -> str | None:
    name, index = _setting(argument, rule)
    key = name if index is None else f"{name}[{index}]"
    descriptions = {**DESCRIPTIONS, **front_end.descriptions}
    text = descriptions.get(f"{rule.name}.{key}", descriptions.get(key, UNDESCRIBED))
    if text is None:
        return None
    if name == "convention":
        text += f" One of {', '.join(map(repr, rule.conventions))}."
    if name != argument and index is None and name in rule.numbers:
        text += f" It is {name} in the equations."
    default = defaults.get(name) if index is None else defaults[name][index]
    if default is not None:
        text += f" Default: {default!r}."
    elif name == "lr":
        text += " Required in this convention."
    return textwrap.fill(f"{argument}: {text}", _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
