"""Nadam: Adam with Nesterov's look-ahead. NAdamax puts the same numerator over AdaMax's denominator."""

from collections.abc import Mapping
from typing import Any

from steprule.graph.functions import ratio
from steprule.graph.symbols import Symbol
from steprule.rules.adam import MOMENT_RANGES, MOMENTS
from steprule.rules.adamax import ADAMAX, max_norm
from steprule.rules.rule import Rule
from steprule.rules.settings import NOT_NEGATIVE
from steprule.rules.slot import Slot
from steprule.rules.terms import average, root
from steprule.rules.variant import Hyperparameters


def look_ahead(
    g: Symbol, h: Hyperparameters, t: Symbol, m: Symbol, P: Symbol | None
) -> tuple[Symbol, Symbol, Symbol | None]:
    """The numerator, the new mean, and the new product of the momentum schedule."""
    beta1 = h.betas[0]
    m = average(m, g, beta1)
    if P is None:
        ahead = t + 1 if h.correct_ahead else t
        return beta1 / (1 - beta1**ahead) * m + (1 - beta1) / (1 - beta1**t) * g, m, None
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (h.momentum_decay * step)) for step in (t, t + 1))
    P = P * mu
    return next_mu / (1 - P * next_mu) * m + (1 - mu) / (1 - P) * g, m, P


def nadam(
    g: Symbol, h: Hyperparameters, t: Symbol, m: Symbol, v: Symbol, P: Symbol | None
) -> tuple[Symbol | None, ...]:
    numerator, m, P = look_ahead(g, h, t, m, P)
    v = average(v, g * g, h.betas[1])
    return h.lr * ratio(numerator, root(v, h.eps_at, h, 1 - h.betas[1] ** t)), m, v, P


def nadamax(
    g: Symbol, h: Hyperparameters, t: Symbol, m: Symbol, v: Symbol, P: Symbol | None
) -> tuple[Symbol | None, ...]:
    numerator, m, P = look_ahead(g, h, t, m, P)
    v, denominator = max_norm(g, h, v)
    return h.lr * ratio(numerator, denominator), m, v, P


def check(settings: Mapping[str, Any]) -> None:
    if settings["momentum_decay"] and not settings["momentum_schedule"]:
        raise ValueError(
            f"the convention {settings['convention']!r} has no momentum schedule: leave momentum_decay out"
        )


_PRODUCT = {"P": Slot("mu_product", "scalar", initial=1.0, when="momentum_schedule")}
_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "momentum_decay": 4e-3}
_FORM = {"eps_at": "outside", "momentum_schedule": True, "correct_ahead": True}
_UNSCHEDULED = {"momentum_schedule": False, "momentum_decay": 0.0}
_CONVENTIONS: dict[str, dict[str, Any]] = {
    "torch": {"lr": 2e-3},
    "keras": {"lr": 1e-3, "eps": 1e-7, "momentum_decay": 1.0},
    "optax": _UNSCHEDULED,
    "keras_legacy": {"lr": 1e-3, "eps": 1e-7},
    "tf1": {**_UNSCHEDULED, "lr": 1e-3, "eps_at": "uncorrected", "correct_ahead": False},
}

NADAM = Rule(
    "NAdam",
    nadam,
    state={**MOMENTS, **_PRODUCT},
    defaults=_DEFAULTS,
    ranges={**MOMENT_RANGES, "momentum_decay": NOT_NEGATIVE},
    form={**_FORM, "eps_root": 0.0},
    conventions=_CONVENTIONS,
    usually_zero=("eps_root",),
    check=check,
)
NADAMAX = Rule(
    "NAdamax",
    nadamax,
    state={**ADAMAX.state, **_PRODUCT},
    defaults=_DEFAULTS,
    ranges={**ADAMAX.ranges, "momentum_decay": NOT_NEGATIVE},
    form=_FORM,
    conventions={
        name: {**departures, "eps_at": ADAMAX.conventions[name]["eps_at"]}
        for name, departures in _CONVENTIONS.items()
        if name in ADAMAX.conventions
    },
    check=check,
)
