"""Compact state made plain: in a live optimizer, and in a saved checkpoint."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import NAMES, assert_identical, parameters, randn, run, snapshot, stateful

import steprule.numpy
import steprule.torch as optim

compact = pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
MOMENTS = ("exp_avg", "exp_avg_sq")


def stepped(name="Adam", dtype=torch.float32, **settings):
    """Its weights have: whole blocks to a row; blocks across columns; too few elements for blocks."""
    weights = [randn(4, 128, dtype=dtype), randn(50, 100, dtype=dtype).t(), randn(1, 3, dtype=dtype)]
    optimizer = getattr(optim, name)(weights, **stateful(name), **settings)
    run(optimizer, 2)
    return optimizer


@pytest.mark.parametrize("name", NAMES)
def test_every_way_to_plain_state_agrees(name):
    optimizer = stepped(name, torch.bfloat16, state_dtype="int8")
    saved, expected = optimizer.state_dict(), optimizer.plain_state_dict()
    before = copy.deepcopy(saved["state"])
    plain = optim.plain_checkpoint(saved, type(optimizer))
    assert_identical((plain["state"], saved["state"]), (expected["state"], before))
    assert plain["param_groups"] == expected["param_groups"]

    optimizer.expand_state()
    for index, state in optimizer.state_dict()["state"].items():
        of_weight = {key: before[index][key] for key in before[index].keys() & {"weight_remainder", "rounding_seed"}}
        assert_identical(state, expected["state"][index] | of_weight)
    run(optimizer, 1)
    for index, state in optimizer.state_dict()["state"].items():
        assert {key: state[key].dtype for key in state} == {key: value.dtype for key, value in before[index].items()}


@compact
def test_pruning_growing_and_zeroing_moments_follows_torch(state_dtype):
    ours = stepped(state_dtype=state_dtype)
    theirs = torch.optim.Adam([weight.clone() for weight in parameters(ours)])
    theirs.load_state_dict(ours.plain_state_dict())
    ours.expand_state()
    for optimizer in (ours, theirs):
        weights = optimizer.param_groups[0]["params"]
        state = optimizer.state.pop(weights[0])
        weights[0] = torch.cat([weights[0][1:], torch.ones(2, 128)])
        optimizer.state[weights[0]] = state
        for key in MOMENTS:
            state[key] = torch.cat([state[key][1:], torch.zeros(2, 128)])
            optimizer.state[weights[1]][key][::2] = 0
        run(optimizer, 1, start=2)
    torch.testing.assert_close(parameters(ours), parameters(theirs))
    assert ("exp_avg_codes" in ours.state[parameters(ours)[0]]) == (state_dtype == "int8")


@compact
def test_numpy_expands_its_state(state_dtype):
    weight, grad = np.ones((2, 128), np.float32), randn(2, 128).numpy()
    optimizer = steprule.numpy.SGD([weight], lr=1.0, momentum=0.9, state_dtype=state_dtype)
    optimizer.step([grad])
    keys, before = set(optimizer.state[0]), weight.copy()
    optimizer.expand_state()
    np.testing.assert_allclose(optimizer.state[0]["momentum_buffer"], grad, rtol=0.1)
    optimizer.state[0]["momentum_buffer"][:] = 2
    optimizer.step([np.zeros_like(grad)])
    np.testing.assert_allclose(before - weight, 1.8, rtol=1e-6)
    assert set(optimizer.state[0]) == keys


def test_plain_state_is_left_alone_and_none_is_made():
    optimizer = stepped()
    optimizer.add_param_group({"params": [randn(4, 128)], "state_dtype": "int8"})
    moment = optimizer.state[parameters(optimizer)[0]]["exp_avg"]
    optimizer.expand_state()
    assert optimizer.state[parameters(optimizer)[0]]["exp_avg"] is moment and len(optimizer.state) == 3


def test_an_open_window_outlasts_expanding_but_not_a_plain_checkpoint():
    optimizer, expected = (stepped(state_dtype="bfloat16", accumulate=3) for _ in range(2))
    with pytest.raises(ValueError, match="flush"):
        optim.plain_checkpoint(optimizer.state_dict(), optim.Adam)
    optimizer.expand_state()
    for each in (optimizer, expected):
        run(each, 2, start=2)
    assert_identical(snapshot(optimizer), snapshot(expected))


def test_a_weight_that_was_resized_first_is_refused_and_nothing_is_expanded():
    optimizer = stepped(state_dtype="int8")
    parameters(optimizer)[2].data = randn(2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"parameter 2 of group 0.*shape"):
        optimizer.expand_state()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("case", ["amsgrad int8", "amsgrad bfloat16", "adamax", "sgd", "rmsprop"])
def test_a_stored_compact_checkpoint_continues_in_torch(case):
    stored = torch.load(Path(__file__).with_name("compact_state_v1.pt"), weights_only=True)[case]
    plain = optim.plain_checkpoint(stored["checkpoint"], getattr(optim, stored["name"]))
    assert_identical(plain["state"][0], stored["decoded"])
    ours, theirs = (getattr(package, stored["name"])([torch.zeros(2, 128)]) for package in (optim, torch.optim))
    for optimizer in (ours, theirs):
        optimizer.load_state_dict(plain)
    torch.testing.assert_close(run(theirs, 2), run(ours, 2))


def test_a_checkpoint_of_several_rules_becomes_plain():
    groups = [{"params": [randn(4, 128)]}, {"params": [randn(2, 128)], "rule": "adamw"}]
    optimizer = optim.Muon(groups, state_dtype="int8")
    run(optimizer, 2)
    optimizer.add_param_group({"params": [randn(2, 2)]})
    plain = optim.plain_checkpoint(optimizer.state_dict(), optim.Muon)
    assert_identical(plain["state"], optimizer.plain_state_dict()["state"])


def test_a_checkpoint_of_something_else_is_refused():
    saved = stepped(state_dtype="int8").state_dict()
    for wrong in (optim.SGD, optim.Adamax, optim.Lion):
        with pytest.raises(ValueError):
            optim.plain_checkpoint(saved, wrong)
    with pytest.raises(TypeError, match=r"steprule\.torch's optimizers"):
        optim.plain_checkpoint(saved, torch.optim.Adam)
    with pytest.raises(ValueError, match="'state' and 'param_groups'"):
        optim.plain_checkpoint({"optimizer": saved}, optim.Adam)


@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_expanding_on_every_step_does_not_bias_the_state(name):
    """SGD keeps its count only for the sake of the noise."""
    ends = []
    for state_dtype in ("int8", None):
        weight = torch.zeros(2, 128)
        optimizer = getattr(optim, name)([weight], state_dtype=state_dtype, **stateful(name))
        for step in range(150):
            weight.grad = (randn(2, 128, seed=step) + 1) * torch.logspace(-3, 0, 128)
            optimizer.step()
            optimizer.expand_state()
        assert not state_dtype or optimizer.state[weight]["step"] == 150
        ends.append(weight)
    assert (ends[0] / ends[1] - 1).square().mean().sqrt() < 0.08


def test_a_checkpoint_whose_only_array_is_the_average_becomes_plain():
    optimizer = optim.SGD([randn(2, 3), randn(4, dtype=torch.bfloat16)], ema_decay=0.9)
    run(optimizer, 2)
    plain = optim.plain_checkpoint(optimizer.state_dict(), optim.SGD)
    assert_identical(plain["state"], optimizer.plain_state_dict()["state"])
