"""Rules that take norms and means, and random rules, through optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from random_rules import EDGE_GRADS, EDGE_WEIGHTS, random_rule
from reducing import CASES, FACTORED, SHAPES, expected_run, numbers

import steprule.optax as ours
from steprule import Rule, norm, transfer


def train(transformation, params, grads, state=None):
    @jax.jit
    def step(params, state, grad):
        updates, state = transformation.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    state = transformation.init(params) if state is None else state
    for grad in grads:
        params, state = step(params, state, grad)
    return params, state


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("wide", "allowed"), [(True, 1e-13), (False, 2e-6)])
def test_a_rule_matches_its_recurrence(name, wide, allowed):
    (starts, grads, expected), (rule, settings, _) = expected_run(name), CASES[name]
    with jax.enable_x64(wide):
        params, state = train(ours.from_rule(rule)(**settings), list(map(jnp.asarray, starts)), grads)
    for weight, last in zip(params, expected, strict=True):
        assert_allclose(weight, last, atol=allowed)
    if name == "Anchored":
        assert not state.scalars and len(set(map(float, state.slots["size"]))) == len(SHAPES)


@pytest.mark.parametrize("name", CASES)
def test_a_run_moves_to_numpy_and_back(name):
    (starts, grads, expected), (rule, settings, _) = expected_run(name), CASES[name]
    with jax.enable_x64():
        transformation = ours.from_rule(rule)(**settings)
        params, state = train(transformation, list(map(jnp.asarray, starts)), grads[:1])
        arrays = list(map(np.array, params))
        in_numpy = transfer.to_numpy(transfer.from_optax(transformation, state, params), arrays)
        in_numpy.step(grads[1])
        transformation, state = transfer.to_optax(transfer.from_numpy(in_numpy), arrays)
        params, _ = train(transformation, arrays, grads[2:], state)
    for weight, last in zip(params, expected, strict=True):
        assert_allclose(weight, last, atol=1e-13)


def test_lamb_matches_optax_with_a_mask_a_weight_of_zero_and_a_complex_one():
    params = {"w": numbers((4, 3), 0), "zero": np.zeros(3), "z": numbers(5, 1) + 1j * numbers(5, 2)}
    grads = [jax.tree.map(lambda p, seed=seed: numbers(p.shape, seed) + 0 * p, params) for seed in range(5)]
    arguments = {"weight_decay": 0.1, "mask": {"w": True, "zero": True, "z": False}}
    with jax.enable_x64():
        actual, expected = (train(module.lamb(0.1, **arguments), params, grads)[0] for module in (ours, optax))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-13), actual, expected)


def test_lamb_has_finite_derivatives_at_a_weight_of_zero():
    def after_a_step(weight):
        return train(ours.lamb(0.1), weight, [weight + 1])[0].sum()

    assert np.isfinite(jax.grad(after_a_step)(jnp.zeros(3))).all()


def test_a_norm_overflows_only_if_it_is_itself_too_large():
    unit = ours.from_rule(Rule("Unit", lambda g, h: h.lr * g / norm(g)))(1.0)
    assert_allclose(train(unit, jnp.zeros(4), [jnp.full(4, 1e30)])[0], -0.5, rtol=1e-6)


def test_pairs_of_reals_have_no_rows():
    weight = jnp.ones((2, 2), "complex64")
    with pytest.raises(ValueError, match="rows or columns"):
        train(ours.from_rule(FACTORED)(convention="torch"), weight, [weight])


@pytest.mark.parametrize("seed", range(20))
def test_a_random_rule_agrees_with_numpy_on_edge_values(seed):
    rule, expected = random_rule(seed)
    with jax.enable_x64():
        _, state = train(ours.from_rule(rule)(1.0), jnp.asarray(EDGE_WEIGHTS), [EDGE_GRADS])
    for key, values in expected.items():
        assert_allclose(state.slots[key], values, rtol=1e-9, atol=1e-12, err_msg=key)
