"""Whatever a program finds in torch.optim, it finds in steprule.torch."""

import pkgutil
from importlib import import_module
from importlib.metadata import version

import pytest
import torch
from recurrences import EXISTS as NAMES

import steprule
import steprule.torch as optim

SUBMODULES = [module.name for module in pkgutil.iter_modules(torch.optim.__path__) if not module.ispkg]


def test_every_name_is_listed_and_star_imported():
    starred = {}
    exec("from steprule.torch import *", starred)
    for name in {*torch.optim.__all__, *NAMES}:
        assert name in dir(optim) and starred[name] is vars(optim)[name]
        assert (starred[name] is getattr(torch.optim, name, None)) == (name not in NAMES)
    assert not hasattr(optim, "Adamw")


@pytest.mark.parametrize("name", SUBMODULES)
def test_a_submodule_has_torchs_names_and_our_class(name):
    ours, theirs = (import_module(f"{package}.{name}") for package in ("steprule.torch", "torch.optim"))
    for key in dir(theirs):
        if key in NAMES:
            assert getattr(ours, key) is getattr(optim, key) is not getattr(theirs, key)
        elif not key.startswith("_"):
            assert hasattr(ours, key)


def test_the_usual_import_statements():
    from steprule.keras.schedules import CosineDecay

    from steprule.torch import adamw
    from steprule.torch.optimizer import Optimizer, register_optimizer_step_pre_hook, required

    theirs = import_module("torch.optim.optimizer")
    assert adamw.AdamW is optim.AdamW and Optimizer is torch.optim.Optimizer and required is theirs.required
    assert register_optimizer_step_pre_hook is theirs.register_optimizer_step_pre_hook
    assert CosineDecay is steprule.keras.schedules.CosineDecay


def test_the_version_is_the_installed_one():
    assert steprule.__version__ == version("steprule")
