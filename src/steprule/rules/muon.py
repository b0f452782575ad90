"""Muon: momentum, whose singular values a few Newton-Schulz iterations bring near to 1."""

from collections.abc import Mapping
from typing import Any

from steprule.graph.calls import of_matrix
from steprule.graph.functions import maximum, sqrt
from steprule.graph.reductions import norm
from steprule.graph.symbols import Symbol, Value
from steprule.rules.newton_schulz import NewtonSchulz
from steprule.rules.rule import Rule
from steprule.rules.settings import NOT_NEGATIVE
from steprule.rules.slot import Slot
from steprule.rules.terms import average
from steprule.rules.variant import Hyperparameters, TensorShape

_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped", "off")


def update(g: Symbol, h: Hyperparameters, t: Symbol, shape: TensorShape, b: Symbol) -> tuple[Symbol, Symbol]:
    # A group's switches may be edited at any time, and each edit comes through here.
    check(vars(h))
    mu = h.momentum
    b = mu * b + g if h.momentum_form == "sum" else average(b, g, mu)
    if h.momentum_form == "sum":
        u = g + mu * b if h.nesterov else b
    elif h.momentum_form == "average":
        u = average(b, g, mu) if h.nesterov else b
    else:
        u = mu / (1 - mu ** (t + 1)) * b + (1 - mu) / (1 - mu**t) * g if h.nesterov else b / (1 - mu**t)
    size = maximum(norm(u), h.eps) if h.eps_at == "floor" else norm(u) + h.eps
    direction = of_matrix(NewtonSchulz(h.ns_coefficients, h.ns_steps, h.allows_bfloat16), u / size)
    return h.lr * _adjustment(h, shape) * direction, b


def _adjustment(h: Hyperparameters, shape: TensorShape) -> Value:
    if h.adjust_lr_fn == "off":
        return 1
    if h.adjust_lr_fn == "match_rms_adamw":
        return h.rms_rate * sqrt(maximum(shape.rows, shape.columns))
    outputs, inputs = (shape.rows, shape.columns) if h.outputs_first else (shape.columns, shape.rows)
    return sqrt(outputs / inputs if h.adjust_lr_fn == "spectral_unclamped" else maximum(1, outputs / inputs))


def check(settings: Mapping[str, Any]) -> None:
    if settings["adjust_lr_fn"] not in _ADJUSTMENTS:
        raise ValueError(f"Adjust learning rate function {settings['adjust_lr_fn']} is not supported")
    NewtonSchulz(settings["ns_coefficients"], settings["ns_steps"]).check()


MUON = Rule(
    "Muon",
    update,
    state={"b": Slot("momentum_buffer")},
    defaults={
        "decoupled_weight_decay": True,
        "momentum": 0.95,
        "nesterov": True,
        "ns_coefficients": (3.4445, -4.775, 2.0315),
        "eps": 1e-7,
        "ns_steps": 5,
        "adjust_lr_fn": None,
    },
    switches=("ns_coefficients", "ns_steps", "adjust_lr_fn"),
    ranges=dict.fromkeys(("momentum", "eps", "rms_rate"), NOT_NEGATIVE),
    complaints={
        "lr": "Learning rate should be >= 0 but is: {}",
        "momentum": "momentum should be >= 0 but is: {}",
        "weight_decay": "weight decay should be >= 0 but is: {}",
    },
    form={
        "momentum_form": "average",
        "eps_at": "outside",
        "rms_rate": 0.2,
        "outputs_first": False,
        "allows_bfloat16": False,
    },
    conventions={
        "torch": {"lr": 1e-3, "weight_decay": 0.1, "eps_at": "floor", "outputs_first": True, "allows_bfloat16": True},
        "keras": {"lr": 1e-3, "weight_decay": 4e-3, "momentum_form": "sum", "adjust_lr_fn": "match_rms_adamw"},
        "optax": {"eps": 1e-8, "momentum_form": "corrected"},
    },
    check=check,
    counts_steps=False,
    counts_when=("momentum_form", "corrected"),
    matrices_only=True,
)
