"""One element's way through a step: what every rule has around its own update."""

from collections.abc import Callable
from typing import NamedTuple

from steprule.rules.rule import Hyperparameters, Recipe
from steprule.trace import Symbol, Value, lift, maximum, minimum


class Step(NamedTuple):
    """The weight becomes `(1 - shrink) * p - change`. `state` is by slot name."""

    change: Symbol
    shrink: Symbol
    state: dict[str, Symbol]


def trace_step(
    recipe: Recipe, read: Callable[[str], Symbol], g: Symbol, p: Symbol, t: Symbol, resolution: Value
) -> Step:
    h = Hyperparameters(recipe, resolution)
    if h.max_grad_value is not None:
        g = minimum(maximum(g, -h.max_grad_value), h.max_grad_value)
    if h.maximize:
        g = -g
    if not h.decoupled_weight_decay:
        g = g + h.weight_decay * p
    change, state = recipe.rule.trace(recipe, read, g, p, t, resolution)
    return Step(change, lift(h.lr * h.weight_decay if h.decoupled_weight_decay else 0), state)
