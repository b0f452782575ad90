"""Gradient descent with momentum, dampening and Nesterov's look-ahead."""

from collections.abc import Mapping
from typing import Any

from steprule.graph.functions import where
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.settings import NOT_NEGATIVE
from steprule.rules.slot import Slot, has_long_momentum
from steprule.rules.variant import Hyperparameters


def update(g: Symbol, h: Hyperparameters, t: Symbol, b: Symbol | None) -> tuple[Symbol, Symbol | None]:
    if b is None:
        return h.lr * g, None
    gain = where(t > 1, 1 - h.dampening, 1)
    if h.lr_in_velocity:
        b = h.momentum * b - h.lr * gain * g
        return (h.lr * g - h.momentum * b if h.nesterov else -b), b
    b = h.momentum * b + gain * g
    return h.lr * (g + h.momentum * b if h.nesterov else b), b


def check(settings: Mapping[str, Any]) -> None:
    if settings["nesterov"] and (settings["momentum"] <= 0 or settings["dampening"] != 0):
        raise ValueError("Nesterov momentum requires a momentum and zero dampening")


_KERAS = {"lr": 1e-2, "lr_in_velocity": True}

SGD = Rule(
    "SGD",
    update,
    state={"b": Slot("momentum_buffer", when="momentum", delicate_when=has_long_momentum)},
    defaults={"momentum": 0, "dampening": 0, "nesterov": False},
    ranges={"momentum": NOT_NEGATIVE},
    form={"lr_in_velocity": False},
    conventions={
        "torch": {"lr": 1e-3},
        "keras": _KERAS,
        "optax": {},
        "keras_legacy": _KERAS,
        "tf1": {},
        "textbook": _KERAS,
    },
    usually_zero=("dampening",),
    check=check,
    counts_steps=False,
)
