"""Every back end gives each operation the same meaning, at its edges too."""

import numpy as np
import pytest
import torch
from random_rules import EDGE_GRADS, EDGE_WEIGHTS, random_rule
from support import as_float64, randn, run

import steprule.numpy
import steprule.torch as optim
from steprule import Rule, Slot, exp, mean, norm, ratio, total, where


def assert_agrees(state, expected):
    for key, values in expected.items():
        np.testing.assert_allclose(np.asarray(state[key].tolist()), values, rtol=1e-9, atol=1e-12, err_msg=key)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_rule_agrees_with_numpy_on_edge_values(backend, seed):
    rule, expected = random_rule(seed)
    weight = torch.tensor(EDGE_WEIGHTS, device=backend)
    weight.grad = torch.tensor(EDGE_GRADS, device=backend)
    optimizer = optim.from_rule(rule)([weight], lr=1.0)
    optimizer.step()
    assert_agrees(optimizer.state[weight], expected)


@pytest.mark.parametrize("seed", range(20))
def test_so_does_numpys_own_array_path(seed):
    rule, expected = random_rule(seed)
    optimizer = steprule.numpy.from_rule(rule)([EDGE_WEIGHTS[::-1].copy()[::-1]], lr=1.0)
    optimizer.step([EDGE_GRADS])
    assert "array path" in optimizer.explain()
    assert_agrees(optimizer.state[0], expected)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (lambda g, p: ratio(g, p + 1), [-1, -1]),
        (lambda g, t: where(t > 1, (t - 1) ** -0.5, 1) * g, [-2, -1]),
        (lambda g, t: g / exp(1000 * t), [-1, 0]),
        (lambda g: total(0 * g + 1) + mean(where(g > 0, 3, 3)) + norm(0 * g + 2**0.5), [-8, -7]),
        (lambda h: where(~(h.weight_decay > -1), h.weight_decay**-1, 2), [-3, -2]),
        (lambda g, p: (p - 1) ** -3 * g, [-0.875, 1]),
    ],
)
def test_edges_in_float32(backend, update, expected):
    weight = torch.tensor([-1.0, 0.0], device=backend)
    weight.grad = torch.ones_like(weight)
    optim.from_rule(Rule("Mine", update))([weight], lr=1.0).step()
    np.testing.assert_allclose(as_float64(weight), expected, atol=1e-6)


@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad"])
def test_a_tiny_eps_with_a_tiny_gradient(backend, name, state_dtype):
    """The mean of squares is subnormal here, and ε is too small to hide its loss."""
    ours, theirs = torch.zeros(4, device=backend), torch.zeros(4, dtype=torch.float64)
    optimizers = (
        getattr(optim, name)([ours], eps=1e-30, state_dtype=state_dtype),
        getattr(torch.optim, name)([theirs], eps=1e-30),
    )
    size = {"Adam": 2e-18, "RMSprop": 7e-19, "Adagrad": 7e-20}[name]
    ours.grad, theirs.grad = torch.full_like(ours, size), torch.full_like(theirs, size)
    for optimizer in optimizers * 5:
        optimizer.step()
    np.testing.assert_allclose(as_float64(ours), theirs, rtol=0.02)


@pytest.mark.parametrize(
    "update",
    [
        lambda g, h, t, a, b: (h.lr * where(t > 1, b, g), where(t > 1, b, g), 0.9 * where(t > 1, b, g) + g),
        lambda g, h, t, a, b: (h.lr * (g + b), 0.5 * a + g, where(t > 1, a, g)),
    ],
)
@pytest.mark.parametrize("eps", [0.0, 1.0])
def test_a_slot_may_take_anothers_old_value(use_backend, update, eps):
    rule, results = Rule("Mine", update, state={"a": Slot("a"), "b": Slot("b")}, defaults={"eps": eps}), []
    for name in ("cpu", "array"):
        use_backend(name)
        results.append(run(optim.from_rule(rule)([randn(3)], lr=0.1), 4))
    torch.testing.assert_close(*results)
    in_place, reversed_view = np.ones(3), np.ones(3)[::-1]
    optimizer = steprule.numpy.from_rule(rule)([in_place, reversed_view], lr=0.1)
    for step in range(4):
        optimizer.step([np.full(3, step + 1.0)] * 2)
    np.testing.assert_allclose(reversed_view, in_place)


def test_weights_that_come_to_overlap_are_stepped_one_after_another(backend):
    results = []
    for module in (optim, torch.optim):
        first, second = (torch.ones(3, device=backend) for _ in range(2))
        optimizer = module.SGD([first, second], lr=0.1, weight_decay=1.0, foreach=False)
        run(optimizer, 1)
        second.data = first.data
        results.append(run(optimizer, 2))
    torch.testing.assert_close(*results)
