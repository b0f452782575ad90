"""steprule.optax with 16-bit weights, in the wrappers and libraries that programs put around it."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import steprule.optax as ours
from steprule.optax.halves import exact_weight

HALVES = [jnp.bfloat16, jnp.float16]


def train(transformation, params, grads):
    """Adds as Equinox does, with no cast, so `scan` fails if the weights or the state change dtype."""

    def step(carried, grad):
        updates, state = transformation.update(grad, carried[1], carried[0])
        assert jax.tree.map(jax.typeof, updates) == jax.tree.map(jax.typeof, grad)
        return (equinox.apply_updates(carried[0], updates), state), None

    return jax.lax.scan(step, (params, transformation.init(params)), grads)[0]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: optax.apply_if_finite(make(2**-10), 2),
        lambda make: optax.MultiSteps(optax.apply_if_finite(make(2**-10), 2), 2),
        lambda make: optax.inject_hyperparams(make)(2**-10, weight_decay=0.125),
        lambda make: optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(2**-10, b2=0.999, eps=1e-8),
    ],
    ids=["if_finite", "multi_steps", "inject_rates", "inject_float32"],
)
def test_wrapped_training_equals_float32_rounded(dtype, wrap):
    start = jnp.linspace(1, 2, 16, dtype=dtype)
    grads = jnp.asarray(np.random.default_rng(0).normal(1, 1, (60, 16)).repeat(2, 0), dtype)
    half, full = (train(wrap(ours.adamw), start.astype(kind), grads.astype(kind))[0] for kind in (dtype, "float32"))
    assert_array_equal(half, full.astype(dtype))
    assert (start - full).min() > 0.02


@pytest.mark.parametrize("dtype", HALVES)
def test_the_remainder_belongs_to_the_weight_that_really_results(dtype):
    """Steps as large as the weights do not fit in 16 bits. Each may then lose its own rounding, and no more."""
    random, transformation = np.random.default_rng(0), ours.sgd(1.0)
    weight = jnp.asarray(random.normal(size=4000), dtype)
    grad = jnp.asarray(random.normal(size=4000) * 10 ** random.uniform(-3, 1, 4000), dtype)

    def step(weight):
        update, state = transformation.update(grad, transformation.init(weight), weight)
        return exact_weight(optax.apply_updates(weight, update), state.remainder)

    right = np.float32(weight) - np.float32(grad)
    error = abs(np.asarray(step(weight)) - right)
    assert_array_equal(jax.jit(step)(weight), step(weight))
    assert (error <= float(jnp.finfo(dtype).eps) / 2 * abs(np.float64(grad))).all()
    assert np.mean(error == 0) > 0.95


@pytest.mark.parametrize("sign", [1, -1])
def test_steps_below_the_smallest_float16_leave_zero_either_way(sign):
    end, _ = train(ours.sgd(2.0**-27), jnp.zeros(1, jnp.float16), jnp.full((64, 1), sign, jnp.float16))
    assert end == -sign * 2.0**-21


def test_an_infinite_weight_stays_infinite():
    end, _ = train(ours.adam(0.1), jnp.array([-jnp.inf], jnp.bfloat16), jnp.zeros((2, 1), jnp.bfloat16))
    assert end == -jnp.inf


def test_float32_gradients_give_float32_updates():
    weight, transformation = jnp.ones(2, jnp.bfloat16), optax.apply_if_finite(ours.sgd(2**-10), 1)
    state, update = transformation.init(weight), jax.jit(transformation.update)
    for _ in range(32):
        updates, state = update(jnp.ones(2), state, weight)
        weight = optax.apply_updates(weight, updates)
    assert (updates.dtype, weight.dtype) == (jnp.float32, jnp.bfloat16)
    assert_array_equal(weight, 1 - 2**-5)


def test_an_equinox_model_trains_with_functions_frozen_leaves_and_an_empty_part():
    model = equinox.nn.MLP(2, 1, 4, 1, dtype=jnp.bfloat16, key=jax.random.key(0))
    transformation = optax.partition(
        {"all": ours.adamw(0.05), "none": ours.adam(0.05)}, lambda tree: jax.tree.map(lambda _: "all", tree)
    )
    state = transformation.init(equinox.filter(model, equinox.is_array))

    @equinox.filter_jit
    def step(model, state):
        loss, grads = equinox.filter_value_and_grad(lambda net: (net(jnp.ones(2, jnp.bfloat16))[0] - 2) ** 2)(model)
        updates, state = transformation.update(grads, state, equinox.filter(model, equinox.is_array))
        return equinox.apply_updates(model, updates), state, loss

    losses = []
    for _ in range(10):
        model, state, loss = step(model, state)
        losses.append(loss)
    assert model.layers[0].weight.dtype == jnp.bfloat16
    assert losses[-1] < losses[0] / 2


def test_a_later_transformation_scales_the_step_as_it_does_optaxs():
    start, grads = jnp.linspace(1, 2, 8, dtype=jnp.bfloat16), jnp.ones((8, 8), jnp.bfloat16)
    for factor in (0.0, 0.0625, -0.125):
        ends = [train(optax.chain(module.sgd(1.0), optax.scale(factor)), start, grads)[0] for module in (ours, optax)]
        assert_allclose(*map(np.float32, ends), atol=2**-5)


def test_the_rate_and_the_weights_can_be_differentiated_through():
    def end(rate, start):
        return train(ours.sgd(rate), start, jnp.ones((3, 2), jnp.bfloat16))[0].astype(float).sum()

    by_rate, by_start = jax.grad(end, (0, 1))(0.125, jnp.ones(2, jnp.bfloat16))
    assert by_rate == -6
    assert_array_equal(by_start, 1)


def test_weights_may_be_pruned_or_cast_after_init():
    transformation, weight = ours.sgd(0.25, 0.5), jnp.ones(4, jnp.bfloat16)
    pruned = optax.tree_map_params(transformation, lambda slot: slot[:3], transformation.init(weight))
    cases = [(weight[:3], pruned), (weight.astype(float), transformation.init(weight))]
    for now, state in [*cases, (weight, transformation.init(weight.astype(float)))]:
        updates, _ = transformation.update(now, state, now)
        assert updates.dtype == now.dtype
        assert_array_equal(updates, -0.25)


def test_tree_utils_read_and_edit_the_state():
    transformation, weight = optax.inject_hyperparams(ours.adam)(0.5), jnp.ones(2, jnp.bfloat16)
    _, state = transformation.update(weight, transformation.init(weight), weight)
    assert_allclose(optax.tree.get(state, "exp_avg"), 0.1, rtol=1e-6)
    state = optax.tree.set(state, learning_rate=0.25, count=0, exp_avg=jnp.zeros(2), exp_avg_sq=jnp.zeros(2))
    assert_array_equal(transformation.update(-weight, state, weight)[0], 0.25)


def test_the_weights_shardings_serve_for_the_remainder():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), "x")
    params, transformation = {"half": jnp.ones(2, jnp.bfloat16), "full": jnp.ones(2)}, ours.adam(0.1)
    split, whole = dict.fromkeys(params, jax.NamedSharding(mesh, jax.P("x"))), jax.NamedSharding(mesh, jax.P())
    shapes = jax.eval_shape(transformation.init, params)
    layout = optax.tree_map_params(transformation, lambda _, s: s, shapes, split, transform_non_params=lambda _: whole)
    state = jax.jit(transformation.init, out_shardings=layout._replace(remainder=split))(params)
    assert state.remainder["half"].sharding.spec == jax.P("x")


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: optax.inject_hyperparams(ours.adam)(0.1, b2=0.999), jnp.bfloat16),
        (lambda: optax.inject_hyperparams(ours.rmsprop)(0.1, decay=0.999), jnp.float16),
        (lambda: optax.inject_hyperparams(ours.sgd)(0.1, momentum=0.99), jnp.bfloat16),
        (lambda: optax.inject_hyperparams(ours.adam)(0.1, eps=1e-8), jnp.float16),
        (lambda: ours.adam(0.1, b1=lambda count: jnp.bfloat16(0.9)), jnp.float32),
        (lambda: ours.adam(0.1, b2=np.float16(0.999)), jnp.float32),
    ],
)
def test_a_setting_that_16_bits_would_spoil_is_refused(make, dtype):
    with pytest.raises(ValueError, match=r"in 16 bits.*hyperparam_dtype=jnp.float32"):
        train(make(), jnp.ones(2, dtype), jnp.ones((1, 2), dtype))
