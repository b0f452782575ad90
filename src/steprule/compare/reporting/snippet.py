"""The lines that build a tuned optimizer in the task's own framework."""

import ast
import sys
from collections.abc import Mapping
from typing import Any

import steprule
from steprule.compare.design import muon
from steprule.compare.design.entrants import DECAY, DECOUPLED, TASK, Entrant
from steprule.compare.design.plan import Plan
from steprule.compare.design.ranges import Settings
from steprule.compare.design.runs import Record
from steprule.compare.usercode.loading import MODULE_PREFIX

_PARAMETERS = {"torch": ["model.parameters()"], "numpy": ["params"], "optax": [], "keras": []}
_USUAL_CONVENTIONS = {"torch": "torch", "numpy": "torch", "optax": "optax", "keras": "keras"}


def snippet(plan: Plan, entrant: Entrant, settings: Settings, run: Record) -> str:
    """`run` is any finished run of the entrant, which shows how the task built it."""
    built = run["built"]
    framework = built["framework"]
    arguments, parameters = entrant.arguments(settings, plan), _PARAMETERS[framework]
    if entrant.rule is None:
        imports, constructor = _named(entrant.constructor, "constructor")
    else:
        imports, constructor = _our_constructor(entrant.rule, framework, built.get("class"))
        if not arguments.get(DECAY) and not built.get("groups_decay"):
            arguments.pop(DECOUPLED, None)
        if entrant.rule is muon.MUON:
            adamw = ", ".join(f"{key}={value!r}" for key, value in muon.adamw_group(arguments).items())
            parameters = [f"steprule.{framework}.muon_groups({each}, {adamw})" for each in parameters]
            arguments = muon.keywords(framework, arguments)
        if not parameters and "lr" in arguments:
            arguments = {"learning_rate": arguments.pop("lr")} | arguments
        if entrant.convention != _USUAL_CONVENTIONS[framework]:
            arguments["convention"] = entrant.convention
    texts = {key: repr(value) for key, value in arguments.items()} | _shared(built["shared"], run["settings"], settings)
    words = parameters + [f"{key}={text}" for key, text in texts.items() if _can_be_pasted(text)]
    notes = [f"# Also pass {key}, as in the study." for key, text in texts.items() if not _can_be_pasted(text)]
    if built["scheduled"]:
        notes.append("# The task made its schedule from this rate.")
    if plan.tune:
        notes.append(f"task_settings = { ({name: settings[TASK + name] for name in plan.tune})!r}")
    return "\n".join([*imports, f"optimizer = {constructor}({', '.join(words)})", *notes])


def _our_constructor(rule: steprule.Rule, framework: str, class_name: str | None) -> tuple[list[str], str]:
    imports = [f"import steprule.{framework}"]
    if class_name is not None:
        return imports, f"steprule.{framework}.{class_name}"
    keys = [key for key, built_in in steprule.RULES.items() if built_in is rule]
    more, name = ([], f"steprule.RULES[{keys[0]!r}]") if keys else _named(rule, "rule")
    return imports + more, f"steprule.{framework}.from_rule({name})"


def _named(value: Any, kind: str) -> tuple[list[str], str]:
    """The import and the name of a global variable that holds the value."""
    function = value.update if isinstance(value, steprule.Rule) else value
    home = getattr(function, "__module__", None) or ""
    # The outermost package that offers it, such as torch.optim, is its public address.
    packages = [home.rsplit(".", cut)[0] for cut in range(home.count("."), -1, -1)]
    for module in filter(sys.modules.__contains__, [*packages, "__main__"]):
        names = [name for name, held in vars(sys.modules[module]).items() if held is value]
        address = module.removeprefix(MODULE_PREFIX)
        if names and address.replace(".", "").isidentifier():
            return ([] if module == "__main__" else [f"from {address} import {names[0]}"]), names[0]
    return [f"# {kind} is the one that you entered."], kind


def _shared(texts: Mapping[str, str], ran_with: Settings, chosen: Settings) -> dict[str, str]:
    """The task's own keywords. One that passed on a tuned setting of the task follows that setting."""
    moved = {repr(value): repr(chosen[name]) for name, value in ran_with.items() if name.startswith(TASK)}
    return {key: moved.get(text, text) for key, text in texts.items()}


def _can_be_pasted(text: str) -> bool:
    """A literal, or a dotted name such as torch.bfloat16."""
    try:
        ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return "." in text and all(map(str.isidentifier, text.split(".")))
    return True
