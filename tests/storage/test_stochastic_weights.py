"""16-bit weights with no remainder."""

import math

import numpy as np
import pytest
import torch
from support import NAMES, assert_identical, randn, run, snapshot, stateful
from torch.distributed.checkpoint.state_dict import get_state_dict

import steprule.numpy
import steprule.torch as optim

HALVES = [torch.bfloat16, torch.float16]
STOCHASTIC = {"weight_rounding": "stochastic"}
SHAPE = (32, 128)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("start", [1.0, -3.0, 1e-5])
def test_one_step_lands_on_a_neighbour_and_is_right_on_average(backend, dtype, start):
    weight = torch.full(SHAPE, start, dtype=dtype, device=backend)
    before = weight[0, 0].item()
    gap = (weight[0, 0].view(torch.int16) + 1).view(dtype).item() - before
    weight.grad = torch.ones_like(weight)
    optim.SGD([weight], lr=abs(0.3 * gap), maximize=gap > 0, **STOCHASTIC).step()
    moves = (weight.double() - before) / gap
    assert set(moves.unique().tolist()) == {0, 1}
    assert moves.mean().item() == pytest.approx(0.3, abs=0.005)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_steps_far_below_the_rounding_add_up_in_every_element(name, state_dtype):
    """Noise that repeated from step to step would move some elements every time, and others never."""
    weight, steps, rate, gap = torch.full(SHAPE, 1.75, dtype=torch.bfloat16), 2000, 1e-4, 2.0**-7
    optimizer = getattr(optim, name)([weight], lr=rate, weight_decay=0, state_dtype=state_dtype, **STOCHASTIC)
    weight.grad = torch.ones_like(weight)
    for _ in range(steps):
        optimizer.step()
    travelled = 1.75 - weight.double()
    assert travelled.mean().item() == pytest.approx(steps * rate, rel=0.01)
    assert travelled.std().item() == pytest.approx(math.sqrt(steps * rate * gap), rel=0.25)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("name", NAMES)
def test_replicas_agree_and_a_resumed_run_repeats(name, state_dtype):
    def build(seed, weight, **options):
        torch.manual_seed(seed)
        return getattr(optim, name)([weight.clone()], **stateful(name), **options)

    start, options = randn(2, 128, dtype=torch.bfloat16), {"state_dtype": state_dtype, **STOCHASTIC}
    whole, interrupted = build(0, start, **options), build(1, start, **options)
    run(whole, 6)
    resumed = build(2, *run(interrupted, 3))
    resumed.load_state_dict(interrupted.state_dict())
    run(resumed, 3, start=3)
    assert_identical(snapshot(resumed), snapshot(whole))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_value_survives_a_step_of_zero(backend, dtype):
    values = torch.arange(-(2**15), 2**15, 7).short().view(dtype)
    values = values[~((values.abs() < torch.finfo(torch.float32).tiny) & (values != 0))]
    values = torch.cat([values, torch.tensor([math.inf, -math.inf, 0], dtype=dtype)]).to(backend)
    weight = values.clone()
    weight.grad = torch.zeros_like(weight)
    optim.SGD([weight], lr=0.1, **STOCHASTIC).step()
    assert_identical(weight, values)


@pytest.mark.parametrize(("state_dtype", "expected"), [(None, 12), ("bfloat16", 8), ("int8", 6.1)])
def test_bytes_a_parameter(state_dtype, expected):
    optimizer = optim.AdamW([randn(*SHAPE, dtype=torch.bfloat16)], state_dtype=state_dtype, **STOCHASTIC)
    (weight,) = run(optimizer, 1)
    arrays = (weight, weight.grad, *optimizer.state[weight].values())
    assert sum(array.nbytes for array in arrays) / weight.numel() == pytest.approx(expected, abs=0.01)
    assert "bfloat16 weights rounded stochastically" in optimizer.explain()


def test_float32_weights_are_left_alone():
    ours, default = (optim.SGD([randn(40)], momentum=0.9, **options) for options in (STOCHASTIC, {}))
    run(ours, 3), run(default, 3)
    assert_identical(snapshot(ours), snapshot(default))
    assert ours.explain() == default.explain()


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_each_group_may_change_between_steps(state_dtype):
    weights = [randn(*SHAPE, dtype=torch.bfloat16) for _ in range(2)]
    groups = [{"params": weights[:1], "weight_rounding": "remainder"}, {"params": weights[1:], **STOCHASTIC}]
    optimizer, exact = optim.Adam(groups, 0.05, state_dtype=state_dtype), optim.Adam([w.float() for w in weights], 0.05)
    for phase in range(3):
        torch.testing.assert_close(
            [weight.float() for weight in run(optimizer, 2, 2 * phase)], run(exact, 2, 2 * phase), rtol=0.03, atol=0.02
        )
        first, second = optimizer.param_groups
        for group, weight in zip((first, second), weights, strict=True):
            assert ("weight_remainder" in optimizer.state[weight]) == (group["weight_rounding"] == "remainder")
        first["weight_rounding"], second["weight_rounding"] = second["weight_rounding"], first["weight_rounding"]


@pytest.mark.parametrize("front_end", [optim, steprule.numpy], ids=["torch", "numpy"])
@pytest.mark.parametrize("given", [None, "remainder", "stochastic"])
@pytest.mark.parametrize("saved", ["remainder", "stochastic"])
def test_a_rounding_that_you_set_stays_at_load(front_end, saved, given):
    def stepped(**options):
        weight = torch.ones(40, dtype=torch.float16)
        weight.grad = torch.ones_like(weight)
        optimizer = front_end.Adam([weight if front_end is optim else weight.numpy()], **options)
        optimizer.step() if front_end is optim else optimizer.step([weight.grad.numpy()])
        return optimizer

    source, target = stepped(weight_rounding=saved), stepped(**({"weight_rounding": given} if given else {}))
    target.load_state_dict(source.state_dict())
    loaded = target.state_dict()
    assert loaded["param_groups"][0]["weight_rounding"] == (given or saved)
    assert ("weight_remainder" in loaded["state"][0]) == ((given or saved) == "remainder")
    assert_identical(loaded["state"][0]["exp_avg"], source.state_dict()["state"][0]["exp_avg"])


def test_groups_have_no_new_key_that_a_stored_distributed_checkpoint_would_lack():
    optimizer = optim.AdamW([randn(3, dtype=torch.bfloat16)])
    assert not {"weight_rounding", "ema_decay", "shows_average"} & optimizer.state_dict()["param_groups"][0].keys()
    (weight,) = run(optimizer, 1)
    optimizer.param_groups[0]["weight_rounding"] = "stochastic"
    run(optimizer, 1)
    assert "weight_remainder" not in optimizer.state[weight]


def test_numpy_rounds_as_torch_does():
    weight = randn(300, dtype=torch.float16)
    array = weight.numpy().copy()
    on_torch, on_numpy = optim.Adam([weight], **STOCHASTIC), steprule.numpy.Adam([array], **STOCHASTIC)
    for step in range(5):
        run(on_torch, 1, step)
        on_numpy.step([weight.grad.numpy()])
    np.testing.assert_array_equal(array, weight.numpy())


def test_an_unknown_rounding_is_refused_before_anything_changes():
    with pytest.raises(ValueError, match="weight_rounding"):
        optim.Adam([randn(3)], weight_rounding="nearest")
    optimizer = optim.Adam([randn(3, dtype=torch.bfloat16)])
    run(optimizer, 1)
    before, optimizer.param_groups[0]["weight_rounding"] = snapshot(optimizer), "nearest"
    with pytest.raises(ValueError, match="weight_rounding"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("renew", ["construct", "clear", "load"])
def test_each_round_of_federated_averaging_has_noise_of_its_own(renew):
    def build():
        return optim.SGD([weight], lr=2.0**-11, **STOCHASTIC)

    weight = torch.full(SHAPE, 1.75, dtype=torch.bfloat16)
    optimizer, weight.grad, generator = build(), torch.ones_like(weight), torch.get_rng_state()
    for _ in range(160):
        optimizer.step()
        if renew == "construct":
            optimizer = build()
        else:
            optimizer.state.clear() if renew == "clear" else optimizer.load_state_dict(build().state_dict())
    gaps = (1.75 - weight.double()) * 2**7
    assert gaps.mean().item() == pytest.approx(10, rel=0.02)
    assert gaps.std().item() == pytest.approx(math.sqrt(160 * 15 / 256), rel=0.3)
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_seed_follows_from_the_values_of_weight_and_gradient_alone(backend):
    def seed(weight, grad):
        weight = weight.to(backend, copy=True)
        optimizer, weight.grad = optim.SGD([weight], **STOCHASTIC), grad.to(backend)
        optimizer.step()
        return optimizer.state[weight]["rounding_seed"].item()

    weight, grad = (randn(6, 5, seed=at, dtype=torch.bfloat16) for at in range(2))
    assert seed(weight, grad) == seed(weight.t().contiguous().t(), grad) == seed(weight, grad.to_sparse())
    assert len({seed(weight, grad), seed(weight.flip(0), grad), seed(weight.flip(1), grad), seed(weight, -grad)}) == 4


def test_the_seed_waits_for_gradients_even_if_a_plan_is_made_at_load():
    seeds = []
    for start in range(2):
        model = torch.nn.ParameterList([randn(9, seed=start, dtype=torch.bfloat16)])
        optimizer = optim.AdamW(model.parameters(), capturable=True, **STOCHASTIC)
        get_state_dict(model, optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        model[0].detach().fill_(1)
        run(optimizer, 1)
        seeds.append(optimizer.state[model[0]]["rounding_seed"])
    assert seeds[0] == seeds[1] >= 0


@pytest.mark.parametrize("seed", [-2.0, 2.0**31, math.nan])
def test_a_seed_out_of_range_is_refused(seed):
    optimizer = optim.SGD([randn(3, dtype=torch.bfloat16)], **STOCHASTIC)
    with pytest.raises(ValueError, match="rounding_seed"):
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"step": 1, "rounding_seed": seed}}})


def test_an_8_bit_remainder_has_noise_of_its_own_in_each_round():
    model, weights = torch.nn.Linear(128, 8, bias=False).bfloat16(), {"weight": torch.full((8, 128), 1.5)}
    for _ in range(60):
        optimizer = optim.SGD(model.parameters(), lr=4e-6, state_dtype="int8")
        optimizer.load_float32_state_dict(model, weights)
        model.weight.grad = torch.ones_like(model.weight)
        optimizer.step(), optimizer.step()
        weights = optimizer.float32_state_dict(model)
    moved = (1.5 - weights["weight"]) / (120 * 4e-6)
    assert moved.min() > 0.1 and moved.max() < 2.5
