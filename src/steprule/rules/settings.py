"""The settings that every optimizer has, and the check of a number against its range."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

COMMON: dict[str, Any] = {
    "lr": None,
    "weight_decay": 0,
    "decoupled_weight_decay": False,
    "maximize": False,
    "max_grad_value": None,
}

CONVENTIONS: dict[str, dict[str, Any]] = {
    "torch": {},
    "keras": {"decoupled_weight_decay": True},
    "optax": {"decoupled_weight_decay": True},
    "keras_legacy": {},
    "tf1": {},
    "textbook": {"decoupled_weight_decay": True},
}

# The lowest and the highest value allowed. Only a limit that clips may be infinite.
Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)
NOT_NEGATIVE: Range = (0.0, math.inf)
POSITIVE: Range = (math.ulp(0.0), math.inf)
DECAY_RATE: Range = (0.0, math.nextafter(1.0, 0.0))
SHARE: Range = (0.0, 1.0)
COMMON_RANGES = {"lr": NOT_NEGATIVE, "weight_decay": NOT_NEGATIVE, "max_grad_value": POSITIVE}
_LIMITS = ("max_grad_value", "max_grad_norm")


def check_setting(
    name: str, value: Any, allowed: Range, length: int | None = None, complaints: Mapping[str, str] | None = None
) -> None:
    """Raises ValueError, in torch.optim's words, unless `value` is in range. A one-element array counts as a number."""
    complaints = complaints or {}
    if length is None:
        if value is not None or name not in _LIMITS:
            _check_number(name, value, allowed, 0, complaints.get(name))
    elif not hasattr(value, "__len__") or len(value) != length:
        raise ValueError(f"Invalid {name} value: {value}. It must hold {length} numbers")
    else:
        for index in range(length):
            _check_number(name, value[index], allowed, index, complaints.get(f"{name}[{index}]"))


def _check_number(name: str, value: Any, allowed: Range, index: int, complaint: str | None) -> None:
    if math.prod(getattr(value, "shape", ())) != 1:
        raise ValueError(f"Tensor {f'{name}[{index}]' if name == 'betas' else name} must be 1-element")
    low, high = allowed
    is_number = hasattr(value, "__float__")
    if not (is_number and low <= value <= high and (abs(value) < math.inf or name in _LIMITS)):
        if complaint:
            raise ValueError(complaint.format(value))
        words = {"lr": "learning rate", "eps": "epsilon value", "betas": f"beta parameter at index {index}"}
        raise ValueError(f"Invalid {words.get(name, f'{name} value')}: {value if is_number else repr(value)}")


def plain_setting(value: Any) -> Any:
    """A NumPy scalar becomes Python's own, which can switch a buffer off. A config's list becomes a tuple."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(plain_setting, value))
    return value.item() if isinstance(value, np.generic) else value


def is_off(value: object) -> bool:
    """Whether a setting is None, False or zero. An array never is: it may be traced, or be changed in place."""
    return value is None or (isinstance(value, int | float) and value == 0)
