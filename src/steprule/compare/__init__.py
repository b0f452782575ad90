"""Which optimizer is best for a task, and whether the difference is real.

Call the module itself, `steprule.compare(task, "adam,nadam")`, or its function `compare`.
"""

import sys
from types import ModuleType

from steprule.compare.entrants import Entrant, Range
from steprule.compare.errors import StudyError, TaskError
from steprule.compare.study import Study, compare
from steprule.compare.trial import Trial

__all__ = ["Entrant", "Range", "Study", "StudyError", "TaskError", "Trial", "compare"]


class _CallableModule(ModuleType):
    # A function `steprule.compare` would be displaced by this package as soon as anything imported it.
    __call__ = staticmethod(compare)


sys.modules[__name__].__class__ = _CallableModule
