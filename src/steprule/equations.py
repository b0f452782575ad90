"""A rule's recurrence as text, from the graph that the kernels are built from."""

from steprule.graph.formula import formulas
from steprule.graph.leaves import Array, Setting
from steprule.graph.symbols import leaf
from steprule.program import trace_update
from steprule.rules import Rule
from steprule.storage.state import StateFormat
from steprule.storage.weights import WeightFormat


def recurrence(rule: Rule, convention: str = "torch", *, ndim: int = 2, **settings: object) -> str:
    """One update of a tensor with `ndim` axes, as lines of Python-like text.

    A prime marks a new value, and settings of zero drop out. A long term that is used twice gets a line of its own,
    as k1, k2 and so on.
    """
    variant = rule.variant(rule.settings(convention, settings), zeros_stay=True).for_ndim(ndim)
    weight, state = (
        WeightFormat("float64", compact=False),
        StateFormat(rule.state, dict.fromkeys(variant.slots, "float64")),
    )
    gradient = Array("grad", "float64").load()
    update = trace_update(variant, weight, state, gradient, leaf("t"), leaf("resolution"))
    inputs = {gradient: "g", weight.read(): "p", **{state.read(name): name for name in variant.slots}}
    inputs |= {setting.load(): _name(rule, setting) for setting in rule.number_leaves}
    results = {value: f"{name}'" for name, value in update.state.items()}
    return "\n".join(formulas({**results, update.weight: "p'"}, inputs))


def _name(rule: Rule, setting: Setting) -> str:
    if setting.name == "betas":
        return f"beta{setting.part + 1}"
    return f"{setting.name}[{setting.part}]" if rule.numbers[setting.name] else setting.name
