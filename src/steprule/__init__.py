"""Fused, exact adaptive gradient optimizers. Importing this package imports no framework."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from steprule.equations import recurrence
from steprule.graph.functions import exp, log, maximum, minimum, ratio, sign, sqrt, where
from steprule.graph.reductions import mean, norm, total
from steprule.graph.symbols import TraceError
from steprule.rules import RULES, Rule, Slot

__version__ = "0.3.0.dev0"

__all__ = [
    "RULES",
    "Rule",
    "Slot",
    "TraceError",
    "exp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "ratio",
    "recurrence",
    "sign",
    "sqrt",
    "total",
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
