"""Which optimizer to use for a task, with which settings, and how sure that is.

Call the module itself, `steprule.compare(task, "adam,nadam")`, or its function `compare`.
"""

import sys
from types import ModuleType

from steprule.compare.design.entrants import Entrant
from steprule.compare.design.ranges import Range
from steprule.compare.errors import StudyError, TaskError
from steprule.compare.running.trial import Trial
from steprule.compare.study import Study, compare

__all__ = ["Entrant", "Range", "Study", "StudyError", "TaskError", "Trial", "compare"]


class _CallableModule(ModuleType):
    # A function `steprule.compare` would be displaced by this package as soon as anything imported it.
    __call__ = staticmethod(compare)


sys.modules[__name__].__class__ = _CallableModule
