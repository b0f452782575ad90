"""`steprule.optax.muon` against `optax.contrib.muon`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from optax.contrib import MuonDimensionNumbers

import steprule.optax as ours

SHAPES = {"wide": (3, 8), "tall": (8, 3), "square": (4, 4), "bias": (3,), "filters": (2, 2, 3)}
ONLY_WIDE = {name: name == "wide" for name in SHAPES}


def arrays(seed, dtype, *leading):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=(*leading, *shape)), dtype) for name, shape in SHAPES.items()}


def train(transformation, params, grads):
    @jax.jit
    def step(carried, grad):
        updates, state = transformation.update(grad, carried[1], carried[0])
        return (optax.apply_updates(carried[0], updates), state), None

    return jax.lax.scan(step, (params, transformation.init(params)), grads)[0][0]


def assert_trees_close(actual, expected, **tolerances):
    for name in SHAPES:
        assert_allclose(np.float64(actual[name]), expected[name], err_msg=name, **tolerances)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"ns_coeffs": (2.0, -1.5, 0.5), "ns_steps": 7, "beta": 0.8, "eps": 1e-3, "nesterov": False},
        {"weight_decay": 0.5, "adam_weight_decay": 0.2, "consistent_rms": 0.3},
        {"weight_decay": 0.5, "weight_decay_mask": lambda params: jax.tree.map(lambda x: len(x) == 3, params)},
        {"adam_b1": 0.8, "adam_b2": 0.9, "adam_eps_root": 1e-4, "adam_learning_rate": 0.002},
        {"muon_weight_dimension_numbers": {**dict.fromkeys(SHAPES), "wide": MuonDimensionNumbers()}},
        {"muon_weight_dimension_numbers": lambda _: {**dict.fromkeys(SHAPES), "tall": MuonDimensionNumbers()}},
    ],
    ids=",".join,
)
def test_matches_optax_over_100_steps(arguments):
    def rate(count):
        return 0.02 / (1 + count.astype(float) / 50)

    with jax.enable_x64():
        run = arrays(0, float), arrays(1, float, 100)
        actual, expected = (train(module.muon(rate, **arguments), *run) for module in (ours, optax.contrib))
        assert_trees_close(actual, expected, rtol=0, atol=1e-10)


def test_takes_optaxs_arguments_in_its_order():
    theirs = [
        name for name in inspect.signature(optax.contrib.muon).parameters if name not in ("adaptive", "preconditioning")
    ]
    assert list(inspect.signature(ours.muon).parameters) == [*theirs, "convention"]


def test_injected_numbers_and_a_mask_that_is_a_tree():
    run = arrays(0, "float32"), arrays(1, "float32", 5)
    injected = optax.inject_hyperparams(ours.muon)(0.02, beta=0.9, weight_decay=1.0, weight_decay_mask=ONLY_WIDE)
    decayed, plain = (train(optax.contrib.muon(0.02, beta=0.9, weight_decay=decay), *run) for decay in (1.0, 0.0))
    assert_trees_close(train(injected, *run), {**plain, "wide": decayed["wide"]}, atol=1e-5)


def test_bfloat16_weights_follow_a_float32_run():
    params, grads = arrays(0, "bfloat16"), jax.tree.map(lambda grad: 1 + grad, arrays(1, "bfloat16", 200))
    expected = train(optax.contrib.muon(5e-4), *jax.tree.map(jnp.float32, (params, grads)))
    actual = train(ours.muon(5e-4), params, grads)
    assert_trees_close(actual, expected, rtol=2**-8, atol=1e-4)
    assert all(actual[name].dtype == "bfloat16" and (actual[name] != params[name]).mean() > 0.7 for name in SHAPES)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"ns_coeffs": "dion"}, "exactly 3 values"),
        ({"ns_coeffs": [(3.0, -4.0, 2.0)] * 3}, "exactly 3 values"),
        ({"muon_weight_dimension_numbers": MuonDimensionNumbers()}, r"leaf of shape \(3,\)"),
        ({"muon_weight_dimension_numbers": {**dict.fromkeys(SHAPES), "wide": MuonDimensionNumbers(1, 0)}}, "may give"),
    ],
)
def test_what_it_lacks_is_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        ours.muon(0.1, **arguments).init(arrays(0, "float32"))
