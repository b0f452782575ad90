"""Whatever a program puts in `opt.state` is used at the next step, in every format."""

import copy

import pytest
import torch
from support import assert_identical, parameters, randn, run

import steprule.torch as optim

EDITED_KEYS = [
    ("Adam", {}, ["exp_avg"]),
    ("Adam", {}, ["exp_avg_sq"]),
    ("Adam", {}, ["exp_avg", "exp_avg_sq"]),
    ("Adam", {"amsgrad": True}, ["max_exp_avg_sq"]),
    ("Adamax", {}, ["exp_inf"]),
    ("RMSprop", {"momentum": 0.9}, ["square_avg"]),
    ("SGD", {"momentum": 0.9}, ["momentum_buffer"]),
]


def plain_twin(optimizer):
    """torch's optimizer in float32, from the same point."""
    twin = getattr(torch.optim, type(optimizer).__name__)([param.float().clone() for param in parameters(optimizer)])
    twin.load_state_dict(optimizer.plain_state_dict())
    return twin


@pytest.mark.parametrize("fill", [torch.zeros_like, lambda like: randn(*like.shape, seed=7).exp()], ids=["0", "any"])
@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize(("name", "settings", "keys"), EDITED_KEYS, ids=str)
def test_a_value_under_torchs_key_is_used_at_the_next_step(name, settings, keys, state_dtype, fill):
    optimizer = getattr(optim, name)([randn(2, 128), randn(2, 128)], lr=0.1, state_dtype=state_dtype, **settings)
    edited, _ = run(optimizer, 4)
    twin, dtypes = plain_twin(optimizer), {key: value.dtype for key, value in optimizer.state[edited].items()}
    for each in (optimizer, twin):
        each.state[parameters(each)[0]].update({key: fill(edited).bfloat16().float() for key in keys})
    torch.testing.assert_close(run(optimizer, 1, start=4), run(twin, 1, start=4), rtol=1e-4, atol=1e-4)
    assert {key: value.dtype for key, value in optimizer.state[edited].items()} == dtypes


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
def test_muons_edited_momentum_is_used_at_the_next_step(state_dtype):
    optimizer, fresh = (optim.Muon([randn(2, 128)], 0.1, state_dtype=dtype) for dtype in (state_dtype, None))
    parameters(fresh)[0].copy_(run(optimizer, 4)[0])
    for each in (optimizer, fresh):
        each.state[parameters(each)[0]]["momentum_buffer"] = randn(2, 128, seed=7).bfloat16().float()
    torch.testing.assert_close(run(optimizer, 1, start=4), run(fresh, 1, start=4))


@pytest.mark.parametrize("wait", ["for a gradient", "for the window", "in a checkpoint"])
def test_an_edit_of_8_bit_state_waits_for_its_step(backend, wait):
    accumulate = 2 if wait == "for the window" else 1
    optimizer = optim.SGD([randn(1, 128).to(backend)], lr=1.0, momentum=0.5, state_dtype="int8", accumulate=accumulate)
    (weight,) = run(optimizer, 2)
    optimizer.state[weight]["momentum_buffer"], before = torch.full_like(weight, 4.0), weight.clone()
    if wait == "in a checkpoint":
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    else:
        optimizer.zero_grad()
        optimizer.step()
    weight.grad = torch.zeros_like(weight)
    optimizer.step()
    torch.testing.assert_close(weight, before - 2)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("detour", [None, "an idle step", "a checkpoint"])
def test_a_buffer_of_none_restarts_momentum_without_dampening(state_dtype, detour):
    optimizer = optim.SGD([randn(1, 128), randn(2)], lr=1.0, momentum=0.9, dampening=0.5, state_dtype=state_dtype)
    weight, _ = run(optimizer, 2)
    optimizer.state[weight].update(momentum_buffer=None, note="mine")
    if detour:
        optimizer.zero_grad()
        optimizer.step()
    if detour == "a checkpoint":
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.param_groups[0]["params"].pop()
    before = weight.clone()
    run(optimizer, 1)
    torch.testing.assert_close(weight, before - weight.grad)


def test_a_quotient_without_the_codes_it_was_stored_against_is_refused():
    optimizer = optim.Adam([randn(1, 128)], state_dtype="int8")
    (weight,) = run(optimizer, 1)
    optimizer.state[weight]["exp_avg_sq"] = optimizer.state[weight].pop("exp_avg_sq_codes").float()
    with pytest.raises(ValueError, match="8-bit state is incomplete"):
        optimizer.step()


def keep_two_rows(optimizer, moments):
    """As pruning code does, which knows only torch's keys."""
    (weight,) = parameters(optimizer)
    weight.grad, weight.data = None, weight.data[:2].clone()
    optimizer.state[weight].update({key: moments[key][:2].clone() for key in ("exp_avg", "exp_avg_sq")})


@pytest.mark.parametrize("reload", [False, True])
@pytest.mark.parametrize(("state_dtype", "accumulate"), [(None, 1), ("bfloat16", 1), ("int8", 1), (None, 2)])
def test_pruning_16_bit_weights_by_torchs_keys(state_dtype, accumulate, reload):
    optimizer = optim.Adam([randn(4, 128, dtype=torch.bfloat16)], 0.1, state_dtype=state_dtype, accumulate=accumulate)
    (weight,) = run(optimizer, 4)
    twin, moments = plain_twin(optimizer), optimizer.plain_state_dict()["state"][0]
    keep_two_rows(optimizer, moments), keep_two_rows(twin, moments)
    if reload:
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each, calls in ((optimizer, accumulate), (twin, 1)):
        for _ in range(calls):
            parameters(each)[0].grad = torch.ones_like(parameters(each)[0])
            each.step()
    torch.testing.assert_close(weight.float(), parameters(twin)[0], rtol=2**-7, atol=3e-3)


def test_pruning_inside_a_window_is_refused():
    optimizer = optim.Adam([randn(4, 3)], accumulate=2)
    (weight,) = run(optimizer, 3)
    keep_two_rows(optimizer, optimizer.state[weight])
    with pytest.raises(ValueError, match=r"call flush\(\)"):
        run(optimizer, 1)


def cast_the_weight(optimizer, weight):
    weight.grad, weight.data = None, weight.data.half()


def cast_the_state(optimizer, weight):
    optimizer.state[weight].update({key: value.float() for key, value in optimizer.state[weight].items()})


def pass_through_torch(optimizer, weight):
    theirs = torch.optim.SGD([weight])
    theirs.load_state_dict(optimizer.state_dict())
    optimizer.load_state_dict(theirs.state_dict())


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("edit", [cast_the_weight, cast_the_state, pass_through_torch])
def test_a_remainder_that_no_longer_fits_restarts_at_zero(edit, state_dtype):
    optimizer = optim.SGD([randn(9, dtype=torch.bfloat16)], lr=0.01, state_dtype=state_dtype)
    (weight,) = run(optimizer, 2)
    assert optimizer.state[weight]["weight_remainder"].any()
    edit(optimizer, weight)
    weight.grad, before = torch.zeros_like(weight), weight.clone()
    optimizer.step()
    assert torch.equal(weight, before) and not optimizer.state[weight]["weight_remainder"].any()


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_optimizers_that_share_state_count_together(backend, dtype, shape):
    alone, weight = optim.NAdam([randn(4)], lr=0.1), randn(4).to(backend)
    shared = {
        "step": torch.zeros(shape, dtype=dtype).share_memory_(),
        "mu_product": torch.ones(shape).share_memory_(),
        "exp_avg": torch.zeros(4, dtype=torch.float64).share_memory_(),
        "exp_avg_sq": torch.zeros_like(weight).share_memory_(),
    }
    workers = [optim.NAdam([weight], lr=0.1) for _ in range(2)]
    for worker in workers:
        worker.state[weight].update(shared)
    for step in range(5):
        run(workers[step % 2], 1, step)
    torch.testing.assert_close(weight.cpu(), run(alone, 5)[0])
    assert shared["step"] == 5 and all(workers[0].state[weight][key] is shared[key] for key in shared)
    workers[0].state[weight]["step"] = 10
    run(workers[0], 1)
    assert (shared["step"], workers[0].state[weight]["step"]) == (5, 11)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_shared_step_counts_the_steps_of_forked_workers():
    optimizer = optim.Adam([randn(3).share_memory_()])
    (weight,) = run(optimizer, 1)
    state = optimizer.state[weight]
    state["step"] = torch.ones(1, dtype=torch.int32)
    for value in state.values():
        value.share_memory_()
    for start in (1, 3):
        worker = torch.multiprocessing.get_context("fork").Process(target=run, args=(optimizer, 2, start))
        worker.start()
        worker.join()
    assert state["step"] == 5
    assert_identical(weight, run(optim.Adam([randn(3)]), 5)[0])


def test_shared_moments_cannot_become_8_bit_state():
    optimizer = optim.SGD([randn(1, 128)], momentum=0.9, state_dtype="int8")
    optimizer.state[parameters(optimizer)[0]]["momentum_buffer"] = torch.zeros(1, 128).share_memory_()
    with pytest.raises(ValueError, match="shared memory"):
        run(optimizer, 1)


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_state_replaced_by_a_plain_dict_starts_afresh(state_dtype):
    optimizer = optim.Adam([randn(1, 128)], state_dtype=state_dtype)
    fresh = optim.Adam([run(optimizer, 3)[0].clone()], state_dtype=state_dtype)
    optimizer.state = {}
    assert_identical(run(optimizer, 2), run(fresh, 2))
