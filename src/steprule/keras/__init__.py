"""The optimizers for Keras 3, under Keras's names and arguments. Import this before loading a model that uses one."""

import sys
from typing import Any

from steprule import helptext
from steprule.extras import needs_extra
from steprule.rules import RULES, Rule

with needs_extra("keras"):
    try:
        from keras.optimizers import schedules
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] == "keras":
            raise
        # The extra brings no backend, and Keras looks for TensorFlow unless told otherwise.
        raise ImportError(
            f"Keras's backend needs {error.name}. Install it, or set KERAS_BACKEND to torch, jax or tensorflow."
        ) from error

from steprule.keras import classes
from steprule.keras.classes import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Lamb,
    Lion,
    Muon,
    Nadam,
    Nadamax,
    RAdam,
    RMSprop,
    Rprop,
    ScheduleFreeAdamW,
    SparseAdam,
)

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lamb",
    "Lion",
    "Muon",
    "Nadam",
    "Nadamax",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "from_rule",
    "schedules",
]

# So that `from steprule.keras.schedules import CosineDecay` works too.
sys.modules[f"{__name__}.schedules"] = schedules


def from_rule(rule: Rule) -> type[Any]:
    """The class for any rule. Each class takes torch's names too: `from_rule(LION)(lr=1e-4, betas=(0.9, 0.99))`.

    Call it before loading a saved model that uses the class.
    """
    cls = classes.from_rule(rule)
    if rule not in RULES.values():
        helptext.document_class(cls, helptext.KERAS, classes.Options)
    return cls


for _class in map(globals().__getitem__, __all__):
    if isinstance(_class, type):
        helptext.document_class(_class, helptext.KERAS, classes.Options, summary=_class.__doc__)
