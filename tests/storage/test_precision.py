import numpy as np
import pytest
import torch
from recurrences import Recurrence, exactly, with_eps
from support import NAMES, as_float64, assert_identical, drift, randn, run, stateful, suited

import steprule.torch as optim

HALVES = [torch.bfloat16, torch.float16]
COMPACT = ["bfloat16", "int8"]


def follow(name, weight, gradients, state_dtype=None, **settings):
    """Our weights, the float64 run's, and where both began."""
    start = as_float64(weight)
    optimizer, reference = (
        getattr(optim, name)([weight], state_dtype=state_dtype, **settings),
        Recurrence(name, start, **settings),
    )
    for gradient in gradients:
        weight.grad = gradient.to(weight.dtype)
        optimizer.step()
        reference.step(as_float64(weight.grad))
    return weight, reference.p, start


def drifting(steps, scale=1.0, shape=(8, 128)):
    return ((randn(*shape, seed=10**6) + randn(*shape, seed=step + 1)) * scale for step in range(steps))


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "allowed"),
    [
        (torch.bfloat16, None, 0.015),
        (torch.float16, None, 0.015),
        (torch.float32, "bfloat16", 0.05),
        (torch.float32, "int8", 0.05),
        (torch.bfloat16, "int8", 0.05),
    ],
    ids=str,
)
def test_600_steps_stay_near_float64(dtype, state_dtype, allowed):
    assert drift(*follow("NAdam", randn(8, 128, dtype=dtype), drifting(600), state_dtype, lr=5e-4)) < allowed


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_the_visible_weight_is_the_float32_run_rounded_to_nearest(name, dtype):
    narrow = suited(name, randn(2000) * torch.logspace(-7, 2, 2000)).to(dtype)
    wide = narrow.float()
    optimizers = [
        getattr(optim, name)([weight], lr=1e-4, **stateful(name), **exactly(name)) for weight in (narrow, wide)
    ]
    for step in range(50):
        narrow.grad = randn(*narrow.shape, seed=step + 1, dtype=dtype)
        wide.grad = narrow.grad.float()
        optimizers[0].step(), optimizers[1].step()
    assert (narrow != wide.to(dtype)).sum() <= 2
    torch.testing.assert_close(narrow, wide.to(dtype))


def test_a_bfloat16_weight_of_one_moves():
    weight, _, _ = follow("Adam", torch.ones(3, dtype=torch.bfloat16), [torch.ones(3)] * 200, lr=1e-3)
    assert_identical(weight, torch.full_like(weight, 0.8))


@pytest.mark.parametrize("state_dtype", [None, *COMPACT])
def test_the_second_moment_does_not_stick(state_dtype):
    weight = torch.ones(8, 128, dtype=torch.bfloat16)
    optimizer, weight.grad = optim.Adam([weight], state_dtype=state_dtype), torch.ones_like(weight)
    for _ in range(1000):
        optimizer.step()
    assert optimizer.plain_state_dict()["state"][0]["exp_avg_sq"].mean().item() == pytest.approx(0.632, abs=0.005)


def test_float16_with_zero_and_small_gradients():
    weight, expected, _ = follow("Adam", torch.ones(2).half(), [torch.tensor([0, 1e-3])] * 20, lr=1e-3)
    assert_identical(weight, torch.tensor(expected).half())
    assert weight[0] == 1


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("value", [0.0, -0.0, 1.0, -2.0, 1e-6, 3.3, float("inf"), -float("inf")])
def test_an_old_remainder_does_not_move_an_overwritten_weight(dtype, state_dtype, value):
    optimizer = optim.Adam([randn(500, dtype=dtype) * 100], lr=0.3, state_dtype=state_dtype)
    (weight,) = run(optimizer, 3)
    weight.fill_(value)
    optimizer.param_groups[0]["lr"] = 0.0
    assert_identical(run(optimizer, 2)[0], torch.full_like(weight, value))


@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_weight_and_gradient_of_different_dtypes(backend, dtype, grad_dtype):
    weight = torch.zeros(40, dtype=dtype, device=backend)
    weight.grad_dtype = grad_dtype
    weight.grad = randn(40, dtype=torch.bfloat16).to(backend, grad_dtype)
    optim.SGD([weight], lr=0.5).step()
    assert_identical(weight, (-0.5 * weight.grad).to(dtype))


@pytest.mark.parametrize("state_dtype", COMPACT)
@pytest.mark.parametrize("scale", [1e-8, 1e4])
@pytest.mark.parametrize("name", NAMES)
def test_compact_state_at_any_scale(name, scale, state_dtype):
    settings = {"momentum": 0.9, "lr": 1e-3 / scale} if name == "SGD" else {"lr": 1e-2, **with_eps(name, 1e-10)}
    if name == "Adadelta":
        settings = {"lr": 0.1 / scale, "eps": (0.01 * scale) ** 2}
    assert drift(*follow(name, randn(8, 128), drifting(100, scale), state_dtype, **settings)) < 0.03


@pytest.mark.parametrize("outlier", [1e2, 1e6, 1e12])
@pytest.mark.parametrize("name", ["NAdam", "Adamax", "RMSprop", "Adagrad"])
def test_an_outlier_leaves_its_block_training(name, outlier):
    scale = torch.full((8, 128), 1e-8).index_fill(1, torch.tensor([5]), 1e-8 * outlier)
    weight, expected, start = follow(name, randn(8, 128), drifting(200, scale), "int8", lr=1e-2, eps=1e-10)
    assert drift(weight, expected, start) < 0.12


@pytest.mark.parametrize("state_dtype", COMPACT)
@pytest.mark.parametrize(("name", "settings"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_a_long_run_of_zero_gradients_stops_the_weight_beside_live_ones(name, settings, state_dtype):
    live = torch.arange(128) % 2
    gradients = (gradient * (live if step > 20 else 1) for step, gradient in enumerate(drifting(1500)))
    weight, expected, start = follow(name, randn(8, 128), gradients, state_dtype, lr=1e-3, **settings)
    assert all(drift(weight[:, at::2], expected[:, at::2], start[:, at::2]) < 0.08 for at in (0, 1))


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_weight_decay_alone_shrinks_16_bit_weights(dtype, state_dtype):
    gradients = [torch.zeros(8, 128)] * 3000
    weight, expected, start = follow(
        "AdamW", randn(8, 128, dtype=dtype), gradients, state_dtype, lr=1e-3, weight_decay=0.01
    )
    assert 1 - np.mean(as_float64(weight) / start) == pytest.approx(1 - np.mean(expected / start), rel=0.02)


@pytest.mark.parametrize("state_dtype", [None, *COMPACT])
def test_centered_rmsprop_survives_a_steady_gradient(state_dtype):
    weight = torch.zeros(2, 128)
    optimizer, weight.grad = optim.RMSprop([weight], 1.0, 0.9, centered=True, state_dtype=state_dtype), randn(2, 128)
    for _ in range(400):
        weight.zero_()
        optimizer.step()
        assert weight.abs().max() <= 1.2 * torch.finfo().eps ** -0.5


@pytest.mark.parametrize("state_dtype", [None, *COMPACT])
@pytest.mark.parametrize("name", ["SGD", "NAdam", "RMSprop"])
def test_no_subnormal_is_left_in_state(name, state_dtype):
    settings = {"SGD": {"momentum": 0.9}, "NAdam": {"betas": (0.9, 0.9)}, "RMSprop": {"alpha": 0.9}}[name]
    optimizer = getattr(optim, name)([randn(2, 128)], state_dtype=state_dtype, **settings)
    (weight,) = run(optimizer, 1)
    weight.grad.zero_()
    for step in range(1100):
        optimizer.step()
        for value in optimizer.state[weight].values() if step % 50 == 0 else ():
            assert (
                not value.is_floating_point()
                or not ((value != 0) & (value.abs() < torch.finfo(value.dtype).tiny)).any()
            )
    assert (torch.full((10**5,), 1e-30) * 1e-10).all(), "the floating-point mode was left changed"


def test_the_count_passes_two_to_the_24():
    optimizer = optim.Adam([randn(3)])
    (weight,) = run(optimizer, 1)
    optimizer.state[weight]["step"] = torch.tensor(2.0**24)
    run(optimizer, 3)
    assert optimizer.state[weight]["step"].item() == 2**24 + 3
