"""In place of torch.optim. A name that is not here, such as `lr_scheduler` or `LBFGS`, is torch's own."""

import sys
from typing import Any

from steprule.extras import needs_extra

with needs_extra("torch"):
    import torch.optim as _optim
    from torch.optim import Optimizer, lr_scheduler, swa_utils

from steprule.torch.classes import SGD, Adagrad, Adam, Adamax, AdamW, NAdam, NAdamax, RMSprop, from_rule

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "NAdamax",
    "Optimizer",
    "RMSprop",
    "from_rule",
    "lr_scheduler",
    "swa_utils",
]

# So that `from steprule.torch.lr_scheduler import StepLR` works too.
sys.modules[f"{__name__}.lr_scheduler"] = lr_scheduler
sys.modules[f"{__name__}.swa_utils"] = swa_utils


def __getattr__(name: str) -> Any:
    return getattr(_optim, name)
