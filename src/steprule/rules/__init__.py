"""The built-in optimizers, a file for each algorithm."""

from steprule.rules.adagrad import ADAGRAD
from steprule.rules.adam import ADAM, ADAMW
from steprule.rules.adamax import ADAMAX
from steprule.rules.nadam import NADAM, NADAMAX
from steprule.rules.rmsprop import RMSPROP
from steprule.rules.rule import Recipe, Rule, Slot
from steprule.rules.sgd import SGD

__all__ = ["RULES", "Recipe", "Rule", "Slot"]

RULES = {rule.name.lower(): rule for rule in (SGD, ADAGRAD, RMSPROP, ADAM, ADAMW, ADAMAX, NADAM, NADAMAX)}
