"""Each way to carry a model and its optimizer over to new ones, and a wrapper that stands between them and the user."""

import copy
import io
import pickle
import tempfile
import warnings

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from steprule.torch.resharding import AsSavedPlanner


class Forwarding:
    """As Lightning's: a subclass of the optimizer's class that has no attributes of its own, and forwards reads."""

    def __init__(self, optimizer):
        self._optimizer = optimizer
        self.__class__ = type("Wrapped", (Forwarding, type(optimizer)), {})

    def __getattr__(self, name):
        return getattr(self._optimizer, name)


def by_state_dict(source, target, carry=lambda saved: saved):
    for old, new in zip(source, target, strict=True):
        new.load_state_dict(carry(old.state_dict()))
    return target


def _through_a_file(saved):
    torch.save(saved, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def by_dcp(source, target, planner=None, **options):
    options = StateDictOptions(**options)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.save(dict(enumerate(get_state_dict(*source, options=options))), checkpoint_id=folder, no_dist=True)
        weights, state = get_state_dict(*target, options=options)
        dcp.load({"0": weights, "1": state}, checkpoint_id=folder, no_dist=True, planner=planner)
    set_state_dict(*target, model_state_dict=weights, optim_state_dict=state, options=options)
    return target


# Each takes two pairs of a model and its optimizer, and gives the pair to go on with.
LOADS = {
    "state_dict": by_state_dict,
    "torch.save": lambda source, target: by_state_dict(source, target, _through_a_file),
    "dcp": by_dcp,
    "dcp as saved": lambda source, target: by_dcp(source, target, AsSavedPlanner()),
    "dcp flattened": lambda source, target: by_dcp(source, target, flatten_optimizer_state_dict=True),
}
COPIES = {
    "deepcopy": lambda source, target: copy.deepcopy(source),
    "pickle": lambda source, target: pickle.loads(pickle.dumps(source)),
}
