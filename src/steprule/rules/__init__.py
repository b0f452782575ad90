"""What a rule is, and the built-in ones: a file for each algorithm."""

from steprule.rules.adagrad import ADAGRAD
from steprule.rules.adam import ADAM, ADAMW
from steprule.rules.adamax import ADAMAX
from steprule.rules.lamb import LAMB
from steprule.rules.muon import MUON
from steprule.rules.nadam import NADAM, NADAMAX
from steprule.rules.rmsprop import RMSPROP
from steprule.rules.rule import Rule
from steprule.rules.sgd import SGD
from steprule.rules.slot import Slot
from steprule.rules.variant import Variant

__all__ = ["RULES", "Rule", "Slot", "Variant"]

RULES = {rule.name.lower(): rule for rule in (SGD, ADAGRAD, RMSPROP, ADAM, ADAMW, ADAMAX, NADAM, NADAMAX, LAMB, MUON)}
