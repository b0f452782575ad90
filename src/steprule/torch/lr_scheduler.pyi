# For type checkers. At run time this module is torch's own.
from torch.optim.lr_scheduler import *  # noqa: F403
