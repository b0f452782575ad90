"""Models whose tensors come and go are planned for cheaply, and the short cuts let nothing wrong through."""

import numpy as np
import pytest
import torch
from support import randn

import steprule.torch as optim
from steprule.backends.cpu import kernel, launcher
from steprule.engine.planning import planner
from steprule.engine.planning.fused_batch import FusedBatch


@pytest.fixture
def routed(monkeypatch):
    """The parameters that the planner has examined in full."""
    params, choose_route = [], planner.choose_route

    def noting(host, programs, param, *rest):
        params.append(param)
        return choose_route(host, programs, param, *rest)

    monkeypatch.setattr(planner, "choose_route", noting)
    return params


def experts(library, name, **settings):
    params = [randn(3, 2 + at % 5, dtype=torch.float64, seed=at) for at in range(200)]
    groups = [{"params": params[:70]}, {"params": params[70:], "lr": 0.03}]
    return params, getattr(library, name)(groups, lr=0.01, **settings)


def step_a_few(params, optimizer, step, clip=None):
    rng = np.random.default_rng(step)
    optimizer.zero_grad()
    for at in rng.choice(len(params), 150 if step % 17 == 16 else 4, replace=False):
        params[at].grad = torch.tensor(rng.normal(size=params[at].shape))
    if clip:
        torch.nn.utils.clip_grad_norm_(params, clip)
    optimizer.step()


@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize(("name", "settings"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.3})])
def test_a_few_tensors_at_random_get_torchs_steps(name, settings, clip):
    ours, theirs = experts(optim, name, **settings, max_grad_norm=clip), experts(torch.optim, name, **settings)
    for step in range(60):
        step_a_few(*ours, step)
        step_a_few(*theirs, step, clip)
    torch.testing.assert_close(ours[0], theirs[0], rtol=1e-6, atol=1e-9)
    assert [set(ours[1].state.get(param, ())) for param in ours[0]] == [
        set(theirs[1].state.get(param, ())) for param in theirs[0]
    ]


def test_tensors_that_look_alike_are_examined_once(routed):
    params, optimizer = experts(optim, "AdamW")
    for step in range(15):
        step_a_few(params, optimizer, step)
    # Two groups, each with and without state.
    assert 2 <= len(routed) <= 4


@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_tensors_of_one_shape_that_take_turns_share_a_launcher(monkeypatch, name):
    made, make_launcher = [], FusedBatch._make_launcher
    monkeypatch.setattr(FusedBatch, "_make_launcher", lambda batch: made.append(batch) or make_launcher(batch))
    ends = []
    for library in (optim, torch.optim):
        params = [randn(3, 4, dtype=torch.float64, seed=at) for at in range(200)]
        optimizer = getattr(library, name)([{"params": params[:70]}, {"params": params[70:], "lr": 0.03}])
        for step in range(15):
            step_a_few(params, optimizer, step)
        ends.append(params)
    torch.testing.assert_close(*ends)
    assert len(made) == 1


def test_an_error_names_the_place_among_all_parameters():
    params, optimizer = experts(optim, "AdamW")
    params[75].grad = torch.ones_like(params[75])
    optimizer.step()
    optimizer.state[params[75]]["exp_avg"] = torch.zeros(1, 2, dtype=torch.float64)
    with pytest.raises(ValueError, match="parameter 5 of group 1"):
        optimizer.step()


@pytest.mark.parametrize("state_dtype", [None, torch.int8], ids=str)
def test_a_look_alike_does_not_vouch_for_state_of_another_size(state_dtype):
    params = [randn(64, 128 if at else 64, seed=at) for at in range(40)]
    optimizer = optim.Adam(params, state_dtype=state_dtype)
    for at in (0, 1, 0):
        optimizer.zero_grad()
        params[at].grad = torch.ones_like(params[at])
        optimizer.step()
    key = next(key for key in reversed(optimizer.state[params[0]]) if key not in ("step", "block_order"))
    optimizer.state[params[1]][key] = optimizer.state[params[0]][key].clone()
    optimizer.zero_grad()
    params[1].grad, before = torch.ones_like(params[1]), params[1].clone()
    with pytest.raises(ValueError, match=key):
        optimizer.step()
    assert torch.equal(params[1], before)


def test_slices_of_any_shape_share_a_kernel():
    def step_slice(rows, width, columns):
        whole = randn(rows, width)
        expected, weight = whole.clone(), whole[:, :columns]
        weight.grad = randn(rows, columns, seed=1)
        expected[:, :columns] -= 0.5 * weight.grad
        optim.SGD([weight], lr=0.5).step()
        assert torch.equal(whole, expected)

    step_slice(5, 9, 2)
    compiled = len(kernel._kernels)
    for shape in [(7, 11, 3), (40000, 8, 7), (3, 30, 5)]:
        step_slice(*shape)
    assert len(kernel._kernels) == compiled


def test_a_step_that_is_interrupted_while_compiling_leaves_no_trace(monkeypatch):
    def compile_all_but_float64(each, layout, precision, view_ndim):
        if precision == "float64":
            raise KeyboardInterrupt
        return kernel.compile_pass(each, layout, precision, view_ndim)

    weights = [torch.ones(3), torch.ones(3, dtype=torch.float64)]
    optimizer = optim.SGD(weights, lr=0.5, momentum=0.9, dampening=0.5)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(launcher, "compile_pass", compile_all_but_float64)
        optimizer.step()
    assert not optimizer.state
    optimizer.step()
    assert [weight.tolist() for weight in weights] == [[0.5] * 3] * 2
