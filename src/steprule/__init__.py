"""Fused, exact adaptive gradient optimizers. Importing this package imports no framework."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from steprule.formula import recurrence
from steprule.rules import RULES, Rule, Slot
from steprule.trace import TraceError, exp, log, maximum, minimum, ratio, sign, sqrt, where

__version__ = "0.1.0"

__all__ = [
    "RULES",
    "Rule",
    "Slot",
    "TraceError",
    "exp",
    "log",
    "maximum",
    "minimum",
    "ratio",
    "recurrence",
    "sign",
    "sqrt",
    "where",
]

if TYPE_CHECKING:
    from steprule import compare as compare
    from steprule import keras as keras
    from steprule import numpy as numpy
    from steprule import optax as optax
    from steprule import torch as torch
    from steprule import transfer as transfer
else:
    # A type checker that saw this would accept any misspelt name.
    def __getattr__(name: str) -> ModuleType:
        if name in ("compare", "keras", "numpy", "optax", "torch", "transfer"):
            return import_module(f"steprule.{name}")
        raise AttributeError(f"module 'steprule' has no attribute {name!r}")
