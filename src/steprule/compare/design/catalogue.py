"""The built-in entrants, and where the search for their settings starts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import steprule
from steprule.compare.design.ranges import Range


class BuiltIn(NamedTuple):
    """`rule` is a key of `steprule.RULES`. `momentum` names what the `standard` preset tunes beside the rate."""

    rule: str
    rates: Range
    momentum: str | None = None
    settings: Mapping[str, Any] = {}


_LISTED = {
    "sgd": BuiltIn("sgd", Range(1e-3, 10.0)),
    "momentum": BuiltIn("sgd", Range(1e-4, 1.0), "momentum", {"momentum": 0.9}),
    "nag": BuiltIn("sgd", Range(1e-4, 1.0), "momentum", {"momentum": 0.9, "nesterov": True}),
    "adagrad": BuiltIn("adagrad", Range(1e-4, 1.0)),
    "rmsprop": BuiltIn("rmsprop", Range(1e-5, 0.1), "alpha"),
    "adam": BuiltIn("adam", Range(1e-5, 0.1), "beta1"),
    "adamw": BuiltIn("adamw", Range(1e-5, 0.1), "beta1"),
    "nadam": BuiltIn("nadam", Range(1e-5, 0.1), "beta1"),
    "adamax0": BuiltIn("adamax", Range(3e-5, 0.3), None, {"beta1": 0.0}),
    "adamax": BuiltIn("adamax", Range(3e-5, 0.3), "beta1"),
    "nadamax": BuiltIn("nadamax", Range(3e-5, 0.3), "beta1"),
    # Without weight decay, Lamb in the torch convention would be Adam.
    "lamb": BuiltIn("lamb", Range(1e-4, 1.0), "beta1", {"always_adapt": True}),
    "radam": BuiltIn("radam", Range(1e-5, 0.1), "beta1"),
    "adadelta": BuiltIn("adadelta", Range(1e-2, 100.0), "rho"),
    "asgd": BuiltIn("asgd", Range(1e-3, 10.0)),
    "rprop": BuiltIn("rprop", Range(1e-5, 0.1)),
    "sparseadam": BuiltIn("sparseadam", Range(1e-5, 0.1), "beta1"),
    "adafactor": BuiltIn("adafactor", Range(1e-4, 1.0)),
    "lion": BuiltIn("lion", Range(1e-6, 1e-2), "beta1"),
    "ftrl": BuiltIn("ftrl", Range(1e-4, 1.0)),
    "schedulefreeadamw": BuiltIn("schedulefreeadamw", Range(1e-4, 1.0), "beta1"),
    # With steps of the size of AdamW's, one rate serves the matrices and the rest.
    "muon": BuiltIn("muon", Range(1e-5, 0.1), "momentum", {"adjust_lr_fn": "match_rms_adamw"}),
}
SETS = {"paper": ("sgd", "momentum", "nag", "rmsprop", "adam", "nadam", "adamax0", "adamax", "nadamax")}

MOMENTUM_RANGES = {
    "beta1": Range(5e-3, 0.5, one_minus=True),
    "momentum": Range(5e-3, 0.5, one_minus=True),
    "alpha": Range(1e-3, 0.2, one_minus=True),
    "rho": Range(5e-3, 0.5, one_minus=True),
}
EPSILON_RANGE = Range(1e-10, 1e-3)
# By whether decay is decoupled. It is then multiplied by the rate alone, and needs larger values.
DECAY_RANGES = {True: Range(1e-4, 1.0), False: Range(1e-6, 0.1)}


def built_in() -> dict[str, BuiltIn]:
    """The table, and a row for each other rule: two decades to either side of its default rate."""
    rows = {name: row for name, row in _LISTED.items() if row.rule in steprule.RULES}
    for name, rule in steprule.RULES.items():
        if name not in rows:
            defaults = rule.defaults(next(iter(rule.conventions)))
            rate = defaults["lr"] or 1e-3
            rows[name] = BuiltIn(name, Range(rate / 100, rate * 100), "beta1" if "betas" in defaults else None)
    return rows
