"""Moves a run between frameworks: `from_*` reads an optimizer into a `Run`, and `to_*` builds one that continues it.

The convention, the settings, the state and the count travel. The weights and any schedule do not.
Each function imports only the framework that it names.
"""

from steprule.transfer.grouped import from_numpy, from_torch, to_numpy, to_torch
from steprule.transfer.keras_side import from_keras, to_keras
from steprule.transfer.optax_side import from_optax, to_optax
from steprule.transfer.run import Parameter, Run

__all__ = [
    "Parameter",
    "Run",
    "from_keras",
    "from_numpy",
    "from_optax",
    "from_torch",
    "to_keras",
    "to_numpy",
    "to_optax",
    "to_torch",
]
