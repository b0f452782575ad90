"""In place of torch.optim. What steprule does not implement, such as `lr_scheduler` or `LBFGS`, is torch's own."""

import sys

from steprule.extras import needs_extra

with needs_extra("torch"):
    import torch.optim as _optim
    from torch.optim import LBFGS, Optimizer, lr_scheduler, swa_utils
    from torch.optim import _functional as _functional

from steprule.torch.classes import (
    ASGD,
    SGD,
    Adadelta,
    Adafactor,
    Adagrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Lamb,
    Lion,
    Muon,
    NAdam,
    NAdamax,
    RAdam,
    RMSprop,
    Rprop,
    ScheduleFreeAdamW,
    SparseAdam,
    from_rule,
)
from steprule.torch.plain_checkpoints import plain_checkpoint
from steprule.torch.splitting import muon_groups
from steprule.torch.submodules import mirror_submodules

__all__ = [
    "ASGD",
    "LBFGS",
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
    "lr_scheduler",
    "muon_groups",
    "plain_checkpoint",
    "swa_utils",
]

# Names that only some versions of torch have.
_newer = {name: getattr(_optim, name) for name in _optim.__all__ if name not in __all__}
globals().update(_newer)
__all__ += list(_newer)

mirror_submodules(sys.modules[__name__])
