"""Our classes are torch's by inheritance, and can be extended as torch's can."""

import copy
import pickle
from typing import Generic, TypeVar

import numpy as np
import pytest
import torch
from own_rules import LION
from support import NAMES, assert_identical, randn, run, stateful

import steprule.numpy
import steprule.torch as optim

SHARED = [name for name in NAMES if hasattr(torch.optim, name)]


def weights():
    return [torch.nn.Parameter(randn(5, 1))]


class Halved(optim.AdamW):
    def __init__(self, params, rate):
        super().__init__(params, rate / 2, (0.8, 0.9))


class TorchLion(optim.from_rule(LION)):
    def __init__(self, params, rate):
        super().__init__(params, lr=rate / 2)


class NumpyLion(steprule.numpy.from_rule(LION)):
    pass


@pytest.mark.parametrize("name", SHARED)
def test_instances_of_the_same_classes_as_torchs(name):
    ours, theirs = (getattr(module, name)(weights()) for module in (optim, torch.optim))
    for other in SHARED:
        expected = isinstance(theirs, getattr(torch.optim, other))
        assert isinstance(ours, getattr(torch.optim, other)) == isinstance(ours, getattr(optim, other)) == expected


@pytest.mark.parametrize("name", SHARED)
def test_torchs_constructor_and_setstate_never_run(name, monkeypatch):
    for method in ("__init__", "__setstate__"):
        monkeypatch.setattr(getattr(torch.optim, name), method, lambda *_, **__: pytest.fail("torch's ran"))
    optimizer = getattr(optim, name)(weights(), **stateful(name))
    run(optimizer, 2)
    twin = copy.deepcopy(optimizer)
    twin.load_state_dict(optimizer.state_dict())
    assert_identical(run(twin, 2), run(optimizer, 2))


def test_adamw_with_coupled_decay_keeps_it_when_loaded():
    optimizer = optim.AdamW(weights(), decoupled_weight_decay=False)
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"] is False


@pytest.mark.parametrize("method", ["_init_group", "_optimizer_step_code", "_cuda_graph_capture_health_check"])
@pytest.mark.parametrize("base", [optim.SGD, optim.AdamW, optim.NAdamax, optim.from_rule(LION)])
def test_an_override_that_would_be_ignored_is_refused_by_name(base, method):
    override = {method: lambda self, *args: None}
    mixin = type("Mixin", (), override)
    for cls in (type("Sub", (base,), override), type("Mixed", (mixin, base), {})):
        with pytest.raises(TypeError, match=method):
            cls(weights())
    with pytest.raises(TypeError, match=method):
        setattr(base(weights()), method, lambda *args: None)


def test_a_subclass_of_torchs_class_mixes_in_before_ours_and_is_refused_after():
    class Counting(torch.optim.Adam):
        calls = 0

        def step(self):
            self.calls += 1
            super().step()

    optimizer = type("Mixed", (Counting, optim.Adam), {})(weights(), convention="keras")
    assert_identical(run(optimizer, 3), run(optim.Adam(weights(), convention="keras"), 3))
    assert optimizer.calls == 3
    with pytest.raises(TypeError, match="Counting's step"):
        type("Mixed", (optim.Adam, Counting), {})(weights())


def test_cooperative_mixins_on_either_side():
    class Before(torch.optim.Optimizer, Generic[TypeVar("T")]):
        def __init__(self, *args, label, **kwargs):
            super().__init__(*args, **kwargs)
            self.label = label

    class After(torch.optim.Optimizer):
        def __init__(self, params, defaults):
            super().__init__(params, {**defaults, "mine": 1})

        def __setstate__(self, state):
            super().__setstate__(state)
            self.was_loaded = True

    class Mixed(Before, optim.AdamW, After):
        pass

    optimizer = Mixed(weights(), lr=0.1, label="mine")
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.label == "mine" and optimizer.was_loaded and optimizer.param_groups[0]["mine"] == 1
    torch.testing.assert_close(run(optimizer, 3), run(torch.optim.AdamW(weights(), lr=0.1), 3))


def test_a_constructor_that_goes_around_ours_is_told_so():
    class Direct(optim.Adam):
        def __init__(self, params):
            torch.optim.Optimizer.__init__(self, params, {"lr": 0.1})

    class Skipping(optim.Adam):
        def __init__(self, params):
            super(optim.Adam, self).__init__(params, {"lr": 0.1})

    for cls in (Direct, Skipping):
        with pytest.raises(TypeError, match=r"Call super\(\).__init__"):
            cls(weights())


@pytest.mark.parametrize("cls", [Halved, TorchLion])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_subclass_with_its_own_constructor_pickles_as_itself(cls, duplicate):
    optimizer = cls(weights(), 0.2)
    run(optimizer, 2)
    twin = duplicate(optimizer)
    assert type(twin) is cls and twin.defaults["lr"] == 0.1
    assert_identical(run(twin, 2), run(optimizer, 2))


def test_a_numpy_subclass_pickles_as_itself():
    assert type(pickle.loads(pickle.dumps(NumpyLion([np.ones(2)])))) is NumpyLion
