"""`steprule explain`: an optimizer's defaults and recurrence in each convention, from the data behind the kernels."""

import argparse
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from steprule.equations import recurrence
from steprule.rules import RULES, Rule
from steprule.rules.settings import CONVENTIONS

_LEGEND = "p is the weight, g its gradient, and t the update number from 1. A prime marks a new value."
_DECAY = {True: "decoupled", False: "added to g"}
# Names that `compare` and `paths` give to a rule with some settings fixed.
_ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "momentum": ("sgd", {"momentum": 0.9}),
    "nag": ("sgd", {"momentum": 0.9, "nesterov": True}),
    "adamax0": ("adamax", {"betas": (0.0, 0.999)}),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*RULES, *_ALIASES]
    parser.add_argument(
        "name", type=str.lower, choices=[*names, "all"], metavar="NAME", help=f"{', '.join(names)} or all"
    )
    parser.add_argument("--convention", choices=list(CONVENTIONS), help="show only this one")
    parser.add_argument("--markdown", action="store_true", help="print Markdown tables")


def run(arguments: argparse.Namespace) -> int:
    name, fixed = _ALIASES.get(arguments.name, (arguments.name, {}))
    rules = list(RULES.values()) if name == "all" else [RULES[name]]
    if arguments.convention:
        try:
            rules[0].settings(arguments.convention, {})
        except ValueError as error:
            raise SystemExit(f"steprule explain: {error}") from None
    write = markdown if arguments.markdown else text
    shown = [rule for rule in rules if arguments.convention in (None, *rule.conventions)]
    print("\n\n".join([_LEGEND, *(write(rule, arguments.convention, **fixed) for rule in shown)]))
    return 0


def text(rule: Rule, convention: str | None = None, **fixed: Any) -> str:
    conventions = [convention] if convention else list(rule.conventions)
    rows = _defaults(rule, conventions, fixed)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [_title(rule, fixed), "", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    for heading, formulas in _recurrences(rule, conventions, fixed):
        lines += ["", f"  {heading}:", *(f"    {formula}" for formula in formulas)]
    return "\n".join(lines)


def markdown(rule: Rule, convention: str | None = None, **fixed: Any) -> str:
    conventions = [convention] if convention else list(rule.conventions)
    recurrences = [
        [heading, "<br>".join(f"`{formula}`" for formula in formulas)]
        for heading, formulas in _recurrences(rule, conventions, fixed)
    ]
    tables = _table(_defaults(rule, conventions, fixed)), _table([["In", "Recurrence"], *recurrences])
    return "\n\n".join([f"### {_title(rule, fixed)}", *tables])


def _title(rule: Rule, fixed: Mapping[str, Any]) -> str:
    settings = " and ".join(f"{name}={value}" for name, value in fixed.items())
    return f"{rule.name} with {settings}" if fixed else rule.name


def _table(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def _defaults(rule: Rule, conventions: list[str], fixed: Mapping[str, Any]) -> list[list[str]]:
    """A header, and a row for each convention. Settings that are off in all of them are left out."""
    all_settings = [rule.settings(convention, fixed) for convention in conventions]
    names = [name for name in rule.numbers if name == "lr" or any(settings[name] for settings in all_settings)]
    rows = [
        [
            settings["convention"],
            *(_number(settings[name]) for name in names),
            "part of the rule" if rule.applies_decay else _DECAY[settings["decoupled_weight_decay"]],
        ]
        for settings in all_settings
    ]
    return [["convention", *names, "decay is"], *rows]


def _number(value: Any) -> str:
    if isinstance(value, tuple):
        return ", ".join("None" if part is None else _number(part) for part in value)
    return "required" if value is None else f"{value:g}"


def _variants(rule: Rule) -> Iterator[dict[str, Any]]:
    """The options that change the recurrence. A switch such as `nesterov` works on a buffer, so it brings those too."""
    buffers = [slot.when for slot in rule.state.values() if slot.when in rule.own_settings]
    for name in rule.own_settings:
        if name in buffers:
            yield {name: True if name in rule.switches else 0.9}
        elif next(iter(rule.conventions.values()))[name] is False:
            yield {**{str(buffer): 0.9 for buffer in buffers if buffer in rule.numbers}, name: True}


def _recurrences(rule: Rule, conventions: list[str], fixed: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Lines that all conventions share come first. An option shows only the lines that it changes."""
    usual = {convention: recurrence(rule, convention, **fixed).splitlines() for convention in conventions}
    common = _shared_lines(list(usual.values()))
    if common:
        yield "every convention" if len(conventions) > 1 else conventions[0], common
    yield from _grouped({name: _without(lines, common) for name, lines in usual.items()}, "")
    if any(not slot.exists_for(1) for slot in rule.state.values()):
        of_vector = {name: recurrence(rule, name, ndim=1, **fixed).splitlines() for name in conventions}
        yield from _grouped(of_vector, ", for a vector")
    for variant in () if fixed else _variants(rule):
        changed = {}
        for convention in conventions:
            # The rule's own check says where an option does not exist.
            with suppress(ValueError):
                if rule.check:
                    rule.check(rule.settings(convention, variant))
                changed[convention] = _without(recurrence(rule, convention, **variant).splitlines(), usual[convention])
        yield from _grouped(changed, f", with {' and '.join(variant)}")


def _shared_lines(recurrences: list[list[str]]) -> list[str]:
    """Those that all have, unless they use a term such as k1 that is not the same in all."""
    shared: list[str] = []
    for line in recurrences[0]:
        known = {each.partition(" ")[0] for each in (*shared, line)}
        if all(line in lines for lines in recurrences) and known.issuperset(re.findall(r"\bk\d+", line)):
            shared.append(line)
    return shared


def _without(lines: Iterable[str], known: list[str]) -> list[str]:
    return [line for line in lines if line not in known]


def _grouped(lines: Mapping[str, list[str]], suffix: str) -> Iterator[tuple[str, list[str]]]:
    for distinct in dict.fromkeys(map(tuple, lines.values())):
        if distinct:
            yield ", ".join(name for name, own in lines.items() if tuple(own) == distinct) + suffix, list(distinct)
