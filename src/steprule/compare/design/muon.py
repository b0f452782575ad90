"""Muon enters with AdamW for the parameters that are not matrices, at the same rate and weight decay."""

from collections.abc import Mapping
from typing import Any

import steprule
from steprule.compare.errors import StudyError

MUON = steprule.RULES["muon"]
_OPTAX_NAMES = {"momentum": "beta", "ns_coefficients": "ns_coeffs"}


def adamw_group(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `muon_groups`, in torch and NumPy."""
    return {key: arguments[key] for key in ("lr", "weight_decay", "decoupled_weight_decay") if key in arguments}


def keywords(framework: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the framework's Muon. optax's and Keras's have AdamW built in."""
    if framework in ("torch", "numpy"):
        return dict(arguments)
    given = {**arguments, "adam_weight_decay": arguments.get("weight_decay", 0.0)}
    if framework == "keras":
        return given
    if not given.pop("decoupled_weight_decay", True) and given["adam_weight_decay"]:
        raise StudyError("In optax, Muon's weight decay is always decoupled. Choose another decay_form.")
    if given.pop("adjust_lr_fn", None) == "match_rms_adamw":
        given["consistent_rms"] = given.pop("rms_rate", 0.2)
    given["learning_rate"] = given.pop("lr")
    return {_OPTAX_NAMES.get(key, key): value for key, value in given.items()}
