"""The optimizers for NumPy arrays, under steprule.torch's names and arguments: `opt.step(grads)` updates in place."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat, TypeAlias

import numpy as np

from steprule import constructors, helptext
from steprule.numpy.optimizer import Optimizer

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Lamb",
    "Muon",
    "NAdam",
    "NAdamax",
    "Optimizer",
    "RMSprop",
    "from_rule",
]

Params: TypeAlias = Iterable[np.ndarray] | Mapping[str, np.ndarray] | Iterable[dict[str, Any]]
Rate: TypeAlias = SupportsFloat | Callable[[int], SupportsFloat]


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


class _Custom(constructors.Custom[Params, Rate], Optimizer):
    pass


from_rule = constructors.ClassMaker(
    helptext.NUMPY, _Custom, [SGD, Adagrad, RMSprop, Adam, AdamW, Adamax, NAdam, NAdamax, Lamb, Muon]
)
