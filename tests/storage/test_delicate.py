"""Settings under which the usual compact formats would bias the step, so that some slots get more bits."""

import pytest
import torch
from support import assert_identical, label, randn, run, snapshot

import steprule.torch as optim

SHAPE = (4, 128)


def share_travelled(name, gradients, state_dtype="int8", **settings):
    """The distance with compact state, over that with float32 state. Each block's first element is left out."""
    compact, plain = torch.zeros(SHAPE), torch.zeros(SHAPE)
    groups = [{"params": [compact], "state_dtype": state_dtype}, {"params": [plain]}]
    optimizer = getattr(optim, name)(groups, lr=1e-3, **settings)
    for gradient in gradients:
        compact.grad = plain.grad = gradient
        optimizer.step()
    return (compact[:, 1:].abs().sum() / plain[:, 1:].abs().sum()).item()


@pytest.mark.parametrize("betas", [(0.99, 0.95), (0.9, 0.5), (0.9, 0.9)], ids=str)
@pytest.mark.parametrize("name", ["Adam", "NAdam", "Adamax", "NAdamax"])
def test_sparse_gradients_travel_as_far(name, betas):
    gradients = (randn(1000, *SHAPE) + 0.5) * (randn(1000, *SHAPE, seed=1) > 2)
    assert share_travelled(name, gradients, betas=betas) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.98}),
        ("SGD", {"momentum": 0.999}),
        ("RMSprop", {"momentum": 0.99}),
        ("Adam", {"betas": (0.99, 0.95)}),
        ("Adam", {"betas": (0.99, 0.95), "amsgrad": True}),
        ("Adamax", {"betas": (0.99, 0.95)}),
    ],
    ids=label,
)
def test_neighbours_of_a_spike_wander_no_further(name, settings):
    gradients = randn(2000, *SHAPE)
    gradients[50, :, 0] = 1e12
    assert share_travelled(name, gradients, **settings) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("mean", [10, 30])
def test_a_small_variance_is_resolved(mean, state_dtype):
    gradients = randn(1500, *SHAPE) + mean
    assert share_travelled("RMSprop", gradients, state_dtype, centered=True) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("AdamW", {}, 2),
        ("AdamW", {"betas": (0.95, 0.95)}, 2),
        ("AdamW", {"betas": (0.99, 0.95)}, 4),
        ("AdamW", {"betas": (torch.tensor(0.9), torch.tensor(0.999))}, 4),
        ("AdamW", {"betas": (0.995, 0.999)}, 3),
        ("Adamax", {}, 2),
        ("Lion", {}, 1),
        ("SGD", {"momentum": 0.9}, 1),
        ("SGD", {"momentum": 0.99}, 2),
        ("RMSprop", {"momentum": 0.99}, 3),
        ("RMSprop", {"centered": True}, 4),
    ],
    ids=label,
)
def test_bytes_for_each_element(name, settings, expected):
    optimizer = getattr(optim, name)([randn(*SHAPE)], state_dtype="int8", **settings)
    (weight,) = run(optimizer, 2)
    assert sum(value.itemsize for value in optimizer.state[weight].values() if value.shape == SHAPE) == expected


@pytest.mark.parametrize(
    ("name", "phases"),
    [
        ("Adam", [{"betas": (0.9, 0.95)}, {"betas": (0.99, 0.95)}, {"amsgrad": True}, {"betas": (0.9, 0.95)}]),
        ("Adamax", [{"betas": (0.99, 0.95)}, {"betas": (0.9, 0.95)}, {"betas": (0.99, 0.95)}]),
        ("SGD", [{"momentum": 0.9}, {"momentum": 0.99}, {"momentum": 0}, {"momentum": 0.9}]),
        ("RMSprop", [{"momentum": 0.99}, {"centered": True}, {"momentum": 0.9}, {"centered": False}]),
    ],
)
def test_state_follows_the_settings_and_resumes(backend, name, phases):
    cls = getattr(optim, name)
    compact, plain = (cls([torch.zeros(SHAPE, device=backend)], state_dtype=dtype) for dtype in ("int8", None))
    for phase, settings in enumerate(phases):
        for optimizer in (compact, plain):
            optimizer.param_groups[0].update(settings)
        (weight,), (expected,) = run(compact, 3, start=3 * phase), run(plain, 3, start=3 * phase)
        assert (weight - expected).norm() < 0.05 * expected.norm()
        resumed = cls([weight.clone()])
        resumed.load_state_dict(compact.state_dict())
        assert_identical(snapshot(resumed), snapshot(compact))


def test_codes_that_were_stored_under_delicate_settings_are_converted():
    source = optim.Adam([randn(*SHAPE)], state_dtype="int8")
    (weight,) = run(source, 5)
    saved, decoded = source.state_dict(), source.plain_state_dict()["state"][0]
    saved["param_groups"][0]["betas"] = (0.99, 0.95)
    target = optim.Adam([weight])
    target.load_state_dict(saved)
    assert target.state[weight].keys() == decoded.keys()
    assert_identical(target.state[weight]["exp_avg"], decoded["exp_avg"].bfloat16())
