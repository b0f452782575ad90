"""The settings that every optimizer has, and the range of each number."""

import math
from typing import Any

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

_SMALLEST = math.ulp(0.0)
_ANY, _NOT_NEGATIVE = (-math.inf, math.inf), (0.0, math.inf)
_RANGES = {
    "betas": (0.0, math.nextafter(1.0, 0.0)),
    "alpha": (0.0, 1.0),
    "max_grad_value": (_SMALLEST, math.inf),
    "max_grad_norm": (_SMALLEST, math.inf),
    **dict.fromkeys(("eps", "eps_root", "weight_decay", "momentum", "momentum_decay"), _NOT_NEGATIVE),
    **dict.fromkeys(("lr_decay", "initial_accumulator_value"), _NOT_NEGATIVE),
}
_MAY_BE_OFF = ("max_grad_value", "max_grad_norm")


def check_setting(name: str, value: Any, length: int | None = None) -> None:
    """Raises ValueError, in torch.optim's words, unless `value` is in range. A one-element array counts as a number."""
    if length is None:
        if value is not None or name not in _MAY_BE_OFF:
            _check_number(name, value, 0)
    elif not hasattr(value, "__len__") or len(value) != length:
        raise ValueError(f"Invalid {name} value: {value}. It must hold {length} numbers")
    else:
        for index in range(length):
            _check_number(name, value[index], index)


def _check_number(name: str, value: Any, index: int) -> None:
    if math.prod(getattr(value, "shape", ())) != 1:
        raise ValueError(f"Tensor {f'{name}[{index}]' if name == 'betas' else name} must be 1-element")
    low, high = _RANGES.get(name, _ANY)
    is_number = hasattr(value, "__float__")
    if not (is_number and low <= value <= high and (abs(value) < math.inf or name in _MAY_BE_OFF)):
        words = {"lr": "learning rate", "eps": "epsilon value", "betas": f"beta parameter at index {index}"}
        raise ValueError(f"Invalid {words.get(name, f'{name} value')}: {value if is_number else repr(value)}")
