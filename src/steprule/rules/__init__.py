"""What a rule is, and the built-in ones: a file for each algorithm."""

from steprule.rules.adadelta import ADADELTA
from steprule.rules.adafactor import ADAFACTOR
from steprule.rules.adagrad import ADAGRAD
from steprule.rules.adam import ADAM, ADAMW
from steprule.rules.adamax import ADAMAX
from steprule.rules.asgd import ASGD
from steprule.rules.ftrl import FTRL
from steprule.rules.lamb import LAMB
from steprule.rules.lion import LION
from steprule.rules.muon import MUON
from steprule.rules.nadam import NADAM, NADAMAX
from steprule.rules.radam import RADAM
from steprule.rules.rmsprop import RMSPROP
from steprule.rules.rprop import RPROP
from steprule.rules.rule import Average, Rule
from steprule.rules.schedule_free import SCHEDULE_FREE_ADAMW
from steprule.rules.sgd import SGD
from steprule.rules.slot import Slot
from steprule.rules.sparse_adam import SPARSE_ADAM
from steprule.rules.variant import Variant

__all__ = ["RULES", "Average", "Rule", "Slot", "Variant"]

_BUILT_IN = (
    SGD, ADAGRAD, RMSPROP, ADAM, ADAMW, ADAMAX, NADAM, NADAMAX, LAMB, RADAM, ADADELTA, ASGD, RPROP, SPARSE_ADAM,
    ADAFACTOR, LION, FTRL, SCHEDULE_FREE_ADAMW, MUON,
)  # fmt: skip
RULES = {rule.name.lower(): rule for rule in _BUILT_IN}
