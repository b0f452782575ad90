"""Terms that several rules share."""

from steprule.graph.functions import sqrt
from steprule.graph.symbols import Symbol, Value
from steprule.rules.variant import Hyperparameters


def average(old: Symbol, new: Symbol, decay: Value) -> Symbol:
    return decay * old + (1 - decay) * new


def shrinkage(h: Hyperparameters) -> Value:
    """The share of the weight that decoupled decay takes in this step."""
    return h.lr * h.weight_decay if h.decoupled_weight_decay else 0


def root(v: Symbol, eps_at: str, h: Hyperparameters, correction: Value = 1) -> Symbol:
    """The root of `v / correction`, with ε where the convention puts it."""
    if eps_at == "inside":
        return sqrt(v / correction + (h.eps + h.eps_root))
    uncorrected = sqrt(v + h.eps_root * correction)
    if eps_at == "uncorrected":
        return (uncorrected + h.eps) / sqrt(correction)
    return uncorrected / sqrt(correction) + h.eps
