"""The optimizers for NumPy arrays, under steprule.torch's names and arguments: `opt.step(grads)` updates in place."""

from steprule.engine import signatures
from steprule.numpy.optimizer import Optimizer

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "NAdamax", "Optimizer", "RMSprop", "from_rule"]


class SGD(signatures.SGD, Optimizer):
    pass


class Adagrad(signatures.Adagrad, Optimizer):
    pass


class RMSprop(signatures.RMSprop, Optimizer):
    pass


class Adam(signatures.Adam, Optimizer):
    pass


class AdamW(signatures.AdamW, Optimizer):
    pass


class Adamax(signatures.Adamax, Optimizer):
    pass


class NAdam(signatures.NAdam, Optimizer):
    pass


class NAdamax(signatures.NAdamax, Optimizer):
    pass


from_rule = signatures.ClassMaker(__name__, Optimizer, [SGD, Adagrad, RMSprop, Adam, AdamW, Adamax, NAdam, NAdamax])
