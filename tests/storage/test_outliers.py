"""Compact state against float32 state, where one element of a block is unlike the rest."""

import math
from pathlib import Path

import pytest
import torch
from support import assert_identical, label, randn, run, snapshot

import steprule.torch as optim
from steprule import Rule, Slot, sqrt

SHAPE = (4, 128)
FIVE_DECADES = torch.logspace(-5, 0, 128)
RULES = [
    ("Adam", {}),
    ("Adam", {"amsgrad": True}),
    ("Adam", {"betas": (0.99, 0.95)}),
    ("Adam", {"betas": (0.0, 0.99999)}),
    ("Adamax", {}),
    ("NAdamax", {"betas": (0.99, 0.95)}),
    ("Adagrad", {}),
    ("RMSprop", {"momentum": 0.9, "centered": True}),
    ("SGD", {"momentum": 0.9}),
]


def side_by_side(cls, steps, edit, state_dtype="int8", mean=0.5, device="cpu", **settings):
    """The weights that compact state and float32 state reach from zero. `edit` changes each gradient in place."""
    compact, plain = torch.zeros(SHAPE, device=device), torch.zeros(SHAPE, device=device)
    optimizer = cls([{"params": [compact], "state_dtype": state_dtype}, {"params": [plain]}], lr=1e-3, **settings)
    for step, gradient in enumerate(randn(steps, *SHAPE).to(device) + mean):
        edit(step, gradient)
        compact.grad = plain.grad = gradient
        optimizer.step()
    return compact, plain


def share_travelled(compact, plain):
    """By the neighbours of each block's first element."""
    return (compact / plain)[:, 1:].median().item()


def first_element(value, steps):
    def edit(step, gradient):
        if step in steps:
            gradient[:, 0] = value

    return edit


def spread_scales(step, gradient):
    gradient *= FIVE_DECADES


@pytest.mark.parametrize("steps", [range(5, 6), range(5, 600)], ids=["once", "lasting"])
@pytest.mark.parametrize(("name", "settings"), RULES, ids=label)
def test_neighbours_of_a_spike_travel_as_far(name, settings, steps):
    weights = side_by_side(getattr(optim, name), 600, first_element(-1e12, steps), **settings)
    assert share_travelled(*weights) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("value", [1e18, 1e25, -3e38, math.inf, math.nan])
@pytest.mark.parametrize(("name", "settings"), RULES, ids=label)
def test_neighbours_of_any_gradient_stay_finite_and_keep_moving(name, settings, value):
    compact, plain = side_by_side(getattr(optim, name), 300, first_element(value, [5]), **settings)
    assert compact[:, 1:].isfinite().all() and compact[plain.isfinite()].isfinite().all()
    # Far enough below a spike, a velocity is dropped, which leaves the step without momentum.
    assert (0.09 if name == "SGD" else 0.7) < share_travelled(compact, plain) < 1.2


@pytest.mark.parametrize(("name", "settings"), [RULES[1], RULES[4], RULES[-1]], ids=label)
def test_every_back_end_contains_values_that_are_not_finite(backend, name, settings):
    def edit(step, gradient):
        if step == 1:
            gradient[:, 0] = torch.tensor([1e25, math.inf, -math.inf, math.nan])

    compact, plain = side_by_side(getattr(optim, name), 4, edit, mean=3, device=backend, **settings)
    assert_identical(compact.isfinite(), plain.isfinite())
    assert share_travelled(compact[1:], plain[1:]) == pytest.approx(1, abs=0.1)


def test_an_element_whose_square_overflows_stops_as_with_float32():
    compact, plain = side_by_side(optim.Adam, 200, first_element(1e25, [5]))
    torch.testing.assert_close(compact[:, 0], plain[:, 0], rtol=0, atol=2e-4)


@pytest.mark.parametrize("betas", [(0.99, 0.95), (0.9, 0.5), (0.9, 0.0)], ids=str)
@pytest.mark.parametrize("name", ["Adam", "NAdam", "Adamax"])
def test_a_dead_unit_whose_root_decays_faster_than_its_moment(name, betas):
    compact, plain = side_by_side(getattr(optim, name), 2000, first_element(0, range(50, 2000)), betas=betas)
    assert share_travelled(compact, plain) == pytest.approx(1, abs=0.05)
    assert (compact[:, 0].abs() <= 1.2 * plain[:, 0].abs()).all()


def test_converting_a_runaway_quotient_spares_its_neighbours():
    source = optim.Adam([randn(*SHAPE)])
    (weight,) = run(source, 20)
    source.state[weight]["exp_avg_sq"][:, 0] = 1e-30
    target = optim.Adam([weight], state_dtype="int8")
    target.load_state_dict(source.state_dict())
    torch.testing.assert_close(
        target.plain_state_dict()["state"][0]["exp_avg"], source.state[weight]["exp_avg"], rtol=0.1, atol=0.5
    )


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("convention", ["torch", "optax"])
def test_a_running_maximum_does_not_ratchet_on_rounding_noise(convention, state_dtype):
    weights = side_by_side(optim.Adam, 6000, spread_scales, state_dtype, amsgrad=True, convention=convention)
    assert share_travelled(*weights) == pytest.approx(1, abs=0.012)


def test_a_slow_velocity_is_rounded_without_bias():
    weights = side_by_side(optim.SGD, 2000, spread_scales, momentum=0.99)
    assert share_travelled(*weights) == pytest.approx(1, abs=0.02)


def test_a_spike_in_a_velocity_carries_its_own_weight_as_far():
    compact, plain = side_by_side(optim.SGD, 100, first_element(1e12, [5]), momentum=0.9)
    torch.testing.assert_close(compact[:, 0], plain[:, 0])


def test_rounding_is_not_counted_as_variance():
    def update(g, m, s):
        m = 0.99 * m + 0.01 * g
        s = 0.95 * s + 0.05 * (g - m) ** 2
        return m / sqrt(s), m, s

    rule = Rule("Belief", update, state={"m": Slot("m", relative_to="s"), "s": Slot("s", "square")})
    weights = side_by_side(optim.from_rule(rule), 1000, spread_scales, mean=5)
    assert share_travelled(*weights) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_amsgrad_may_be_switched_and_resumed(state_dtype):
    compact, plain = (optim.Adam([torch.zeros(SHAPE)], state_dtype=dtype) for dtype in (state_dtype, None))
    for phase, amsgrad in enumerate([False, True, False, True]):
        for optimizer in (compact, plain):
            optimizer.param_groups[0]["amsgrad"] = amsgrad
        (weight,), (expected,) = run(compact, 5, start=5 * phase), run(plain, 5, start=5 * phase)
        assert (weight - expected).norm() < 0.05 * expected.norm()
        resumed = optim.Adam([weight.clone()])
        resumed.load_state_dict(compact.state_dict())
        assert_identical(snapshot(resumed), snapshot(compact))


@pytest.mark.parametrize("case", ["amsgrad int8", "amsgrad bfloat16", "adamax", "sgd", "rmsprop"])
def test_stored_compact_state_decodes_to_the_same_values(case):
    saved = torch.load(Path(__file__).with_name("compact_state_v1.pt"), weights_only=True)[case]
    optimizer = getattr(optim, saved["name"])([torch.zeros(2, 128)])
    optimizer.load_state_dict(saved["checkpoint"])
    assert_identical(optimizer.plain_state_dict()["state"][0], saved["decoded"])
    assert run(optimizer, 2)[0].isfinite().all()
