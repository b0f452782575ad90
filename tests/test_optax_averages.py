"""`averaged_params` finds its optimizer inside optax's wrappers, or refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import steprule.optax as ours

START = {"a": jnp.linspace(-1, 1, 6), "b": jnp.ones((2, 3))}
FREE = ours.schedule_free_adamw(0.1, b1=0.8)


def trained(tx, params=START, state=None, steps=6):
    state, update = tx.init(params) if state is None else state, jax.jit(tx.update)
    for _ in range(steps):
        updates, state = update(jax.tree.map(lambda weight: weight - 3, params), state, params)
        params = optax.apply_updates(params, updates)
    return state, params


def rule_state(state):
    def is_ours(node):
        return isinstance(node, ours.RuleState)

    return next(node for node in jax.tree.leaves(state, is_ours) if is_ours(node) and "z" in node.slots)


def by_hand(state, params, b1, name="a"):
    z = rule_state(state).slots["z"][name]
    return z + (params[name] - z) / b1


WRAPPED = {
    "chain": optax.chain(optax.clip_by_global_norm(1.0), FREE),
    "nested": optax.named_chain(("inner", optax.chain(optax.clip(1.0), optax.apply_if_finite(FREE, 3)))),
    "MultiSteps": optax.MultiSteps(optax.chain(optax.clip(1.0), FREE), 2),
    "injected": optax.inject_hyperparams(ours.schedule_free_adamw)(optax.linear_schedule(0.1, 0.2, 5), b1=0.8),
    "computed rate": optax.inject_hyperparams(lambda x: ours.schedule_free_adamw(2 * x, b1=0.8))(0.05),
    "array": optax.chain(ours.schedule_free_adamw(optax.constant_schedule(0.1), b1=jnp.asarray(0.8))),
}


@pytest.mark.parametrize("tx", WRAPPED.values(), ids=WRAPPED)
def test_a_wrapped_optimizer_gives_its_average(tx):
    state, params = trained(tx)
    for averaged_params in (ours.averaged_params, jax.jit(ours.averaged_params, static_argnums=0)):
        averages = averaged_params(tx, state, params)
        for name in params:
            assert_allclose(averages[name], by_hand(state, params, 0.8, name), atol=1e-6)
            assert not np.allclose(averages[name], params[name], atol=1e-3)


@pytest.mark.parametrize(
    "tx",
    [
        optax.masked(FREE, {"a": True, "b": False}),
        optax.partition({"free": FREE, "rest": ours.adam(0.1)}, {"a": "free", "b": "rest"}),
        optax.partition({"free": FREE, "rest": optax.sgd(0.1), "unused": FREE}, {"a": "free", "b": "rest"}),
    ],
)
def test_leaves_of_other_optimizers_stay(tx):
    state, params = trained(tx)
    averages = ours.averaged_params(tx, state, params)
    assert_allclose(averages["a"], by_hand(state, params, 0.8), atol=1e-6)
    assert_array_equal(averages["b"], params["b"])


def test_each_part_has_its_own_settings_and_remainder():
    parts = {"a": FREE, "b": ours.schedule_free_adamw(0.01, b1=0.5)}
    start = {"a": START["a"], "b": START["b"].astype(jnp.bfloat16)}
    tx = optax.partition(parts, {"a": "a", "b": "b"})
    averages = ours.averaged_params(tx, *trained(tx, start))
    for name, part in parts.items():
        expected = ours.averaged_params(part, *trained(part, start[name]))
        assert averages[name].dtype == expected.dtype
        assert_allclose(averages[name].astype(float), expected.astype(float), atol=1e-6)


def test_an_injected_setting_counts_as_it_is_now():
    tx = optax.chain(optax.clip(1.0), optax.inject_hyperparams(ours.schedule_free_adamw)(0.1, b1=0.9))
    state = tx.init(START)
    state[1].hyperparams["b1"] = jnp.asarray(0.5)
    state, params = trained(tx, state=state)
    assert_allclose(ours.averaged_params(tx, state, params)["a"], by_hand(state, params, 0.5), atol=1e-6)


@pytest.mark.parametrize(
    ("tx", "complaint"),
    [
        (ours.adam(0.1), "keeps no average"),
        (ours.muon(0.1), "keeps no average"),
        (optax.chain(optax.clip(1.0), ours.adam(0.1)), "keeps no average"),
        (optax.chain(FREE, ours.asgd(0.1)), "two optimizers"),
        (optax.flatten(FREE), "changes the parameters"),
        (optax.GradientTransformation(jax.jit(FREE.init), FREE.update), "rebuilds"),
        (optax.inject_hyperparams(lambda x: ours.schedule_free_adamw(0.1, b1=1 - x))(0.1), "depends on 'betas'"),
        (optax.partition({0: FREE, 1: optax.contrib.schedule_free_sgd(0.1)}, {"a": 0, "b": 1}), "optax's own"),
    ],
)
def test_what_it_cannot_follow_is_refused(tx, complaint):
    with pytest.raises(ValueError, match=complaint):
        ours.averaged_params(tx, tx.init(START), START)


def test_another_transformations_state_is_refused():
    chain = WRAPPED["chain"]
    for tx, other in [(chain, FREE), (FREE, chain), (chain, optax.chain(FREE, optax.clip(1.0)))]:
        with pytest.raises(ValueError, match="not this transformation's"):
            ours.averaged_params(tx, other.init(START), START)
