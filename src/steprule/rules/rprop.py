"""Rprop: each weight has a step size, which grows while its gradient keeps its sign and shrinks when that flips."""

from collections.abc import Mapping
from typing import Any

from steprule.graph.functions import maximum, minimum, sign, where
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.slot import Slot
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, h: Hyperparameters, t: Symbol, b: Symbol, s: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    """A step size is negative until its first use, when it becomes `lr`. `t` gives the state torch's `step`."""
    (shrink, grow), (smallest, largest) = h.etas, h.step_sizes
    # The product of two small gradients could underflow.
    agreement = sign(g) * b
    flipped = agreement < 0
    s = where(s < 0, h.lr, s) * where(flipped, shrink, where(agreement > 0, grow, 1))
    s = minimum(maximum(s, smallest), largest)
    return where(flipped, 0, sign(g) * s), where(flipped, 0, g), s


def check(settings: Mapping[str, Any]) -> None:
    shrink, grow = settings["etas"]
    if not 0 < shrink < 1 < grow:
        raise ValueError(f"Invalid eta values: {shrink}, {grow}")


RPROP = Rule(
    "Rprop",
    update,
    # Compact state would drop the signs of a block's small gradients, and each rounding of a step size would last.
    state={"b": Slot("prev", "exact"), "s": Slot("step_size", "exact", initial=-1.0)},
    defaults={"etas": (0.5, 1.2), "step_sizes": (1e-6, 50)},
    conventions={"torch": {"lr": 1e-2}, "optax": {}},
    check=check,
)
