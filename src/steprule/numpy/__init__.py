"""The optimizers for NumPy arrays, under steprule.torch's names and arguments: `opt.step(grads)` updates in place."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat

import numpy as np

from steprule import constructors, helptext
from steprule.engine.averaging import Modes
from steprule.engine.several_rules import split_by_shape
from steprule.numpy.optimizer import Optimizer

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
    "NAdam",
    "NAdamax",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "ScheduleFreeAdamW",
    "SparseAdam",
    "from_rule",
    "muon_groups",
]

type Params = Iterable[np.ndarray] | Mapping[str, np.ndarray] | Iterable[dict[str, Any]]
type Rate = SupportsFloat | Callable[[int], SupportsFloat]


class SGD(constructors.SGD[Params, Rate], Optimizer):
    pass


class Adagrad(constructors.Adagrad[Params, Rate], Optimizer):
    pass


class RMSprop(constructors.RMSprop[Params, Rate], Optimizer):
    pass


class Adam(constructors.Adam[Params, Rate], Optimizer):
    pass


class AdamW(constructors.AdamW[Params, Rate], Adam):
    pass


class Adamax(constructors.Adamax[Params, Rate], Optimizer):
    pass


class NAdam(constructors.NAdam[Params, Rate], Optimizer):
    pass


class NAdamax(constructors.NAdamax[Params, Rate], Optimizer):
    pass


class Lamb(constructors.Lamb[Params, Rate], Optimizer):
    pass


class Muon(constructors.Muon[Params, Rate], Optimizer):
    pass


class RAdam(constructors.RAdam[Params, Rate], Optimizer):
    pass


class Adadelta(constructors.Adadelta[Params, Rate], Optimizer):
    pass


class ASGD(constructors.ASGD[Params, Rate], Optimizer):
    pass


class Rprop(constructors.Rprop[Params, Rate], Optimizer):
    pass


class SparseAdam(constructors.SparseAdam[Params, Rate], Optimizer):
    pass


class Adafactor(constructors.Adafactor[Params, Rate], Optimizer):
    pass


class Lion(constructors.Lion[Params, Rate], Optimizer):
    pass


class Ftrl(constructors.Ftrl[Params, Rate], Optimizer):
    pass


class ScheduleFreeAdamW(constructors.ScheduleFreeAdamW[Params, Rate], Modes, Optimizer):
    pass


class _Custom(constructors.Custom[Params, Rate], Optimizer):
    pass


def muon_groups(params: Params, **settings: Any) -> list[dict[str, Any]]:
    """Groups for `Muon`, in which what is not a matrix goes to AdamW with the `settings`. The order is kept."""
    return split_by_shape(params, settings, keep_order=True)


_BUILT_IN = [
    SGD, Adagrad, RMSprop, Adam, AdamW, Adamax, NAdam, NAdamax, Lamb, RAdam, Adadelta, ASGD, Rprop, SparseAdam,
    Adafactor, Lion, Ftrl, ScheduleFreeAdamW, Muon,
]  # fmt: skip
from_rule = constructors.ClassMaker(helptext.NUMPY, _Custom, _BUILT_IN)
