import inspect
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from omegaconf import OmegaConf
from recurrences import EXISTS, Recurrence, falling_rate, rough_gradients, shape_for, with_eps

import steprule.optax as ours
from steprule import RULES, Rule, Slot

NAMES = (
    "sgd",
    "adagrad",
    "rmsprop",
    "adam",
    "adamw",
    "amsgrad",
    "adamax",
    "adamaxw",
    "nadam",
    "nadamw",
    "lamb",
    "radam",
    "adadelta",
    "lion",
)
START, GRADS = np.linspace(-1, 1, 24), rough_gradients(200, 24)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def train(transformation, params, grads):
    """Under jit and scan. Each leaf of `grads` has the steps as its first axis."""

    def step(carried, grad):
        updates, state = transformation.update(grad, carried[1], carried[0])
        return (optax.apply_updates(carried[0], updates), state), None

    params = jax.tree.map(jnp.asarray, params)
    return jax.lax.scan(step, (params, transformation.init(params)), grads)[0][0]


def assert_trees_close(actual, expected, atol=1e-11):
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=atol, rtol=0), actual, expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in NAMES),
        ("sgd", {"momentum": 0.9, "nesterov": True}),
        ("sgd", {"nesterov": True}),
        ("adagrad", {"initial_accumulator_value": 0.0, "eps": 0.0}),
        ("rmsprop", {"momentum": 0.8, "nesterov": True, "centered": True, "initial_scale": 0.5}),
        ("rmsprop", {"decay": 0.8, "eps": 1e-3, "eps_in_sqrt": False, "bias_correction": True}),
        ("adam", {"b2": 0.9, "eps": 1e-4, "eps_root": 1e-6, "nesterov": True}),
        ("adamw", {"weight_decay": lambda count: 1.0 / (1.0 + count)}),
        ("lamb", {"weight_decay": 0.1, "eps_root": 1e-6}),
        ("radam", {"b2": 0.9, "eps": 1e-4, "eps_root": 1e-6, "threshold": 8.0, "nesterov": True}),
        ("adadelta", {"rho": 0.8, "weight_decay": 0.1}),
        ("amsgrad", {"b1": 0.5, "bias_correction_mu": False, "bias_correction_nu": False}),
    ],
)
def test_matches_optax_over_200_steps(x64, name, arguments):
    def rate(count):
        return falling_rate(count.astype(float))

    actual, expected = (train(getattr(module, name)(rate, **arguments), START, GRADS) for module in (ours, optax))
    assert_allclose(actual, expected, atol=1e-11)


@pytest.mark.parametrize("arguments", [{}, {"warmup_steps": 20, "b1": 0.8, "weight_decay": 0.1, "weight_lr_power": 1}])
def test_schedule_free_and_its_average_match_optax(x64, arguments):
    results = []
    for module in (ours, optax.contrib):
        transformation, params = module.schedule_free_adamw(2**-7, **arguments), jnp.asarray(START)
        state, update = transformation.init(params), jax.jit(transformation.update)
        for grad in GRADS:
            updates, state = update(grad, state, params)
            params += updates
        results.append((transformation, state, params))
    assert_allclose(results[0][2], results[1][2], atol=1e-7)
    expected = optax.contrib.schedule_free_eval_params(*results[1][1:])
    assert_allclose(ours.averaged_params(*results[0]), expected, atol=1e-7)


@pytest.mark.parametrize("name", ["schedule_free_adamw", "asgd"])
def test_the_average_of_16_bit_weights_is_the_float32_runs(name):
    averages, transformation = [], getattr(ours, name)(1e-3)
    for dtype in (jnp.bfloat16, jnp.float32):
        params = {"w": jnp.asarray(START, jnp.bfloat16).astype(dtype), "b": jnp.ones(24)}
        state, update = transformation.init(params), jax.jit(transformation.update)
        for grad in GRADS[:30]:
            updates, state = update({"w": grad, "b": grad}, state, params)
            params = optax.apply_updates(params, updates)
        averages.append(ours.averaged_params(transformation, state, params)["w"])
    assert_array_equal(averages[0], averages[1].astype(jnp.bfloat16))


def test_rprop_has_optaxs_step_sizes_but_takes_each_step_at_once():
    grads, states = jnp.asarray([[1.0], [2.0], [-1.0], [-1.0]]), []
    assert_allclose(train(ours.rprop(1.0), jnp.zeros(1), grads), -1 - 1.2 + 0 + 0.6, rtol=1e-6)
    for transformation in (ours.rprop(1.0), optax.rprop(1.0)):
        state = transformation.init(grads[0])
        for grad in grads:
            state = transformation.update(grad, state)[1]
        states.append(state)
    assert_allclose(states[0].slots["step_size"], states[1][0].step_sizes)


@pytest.mark.parametrize("name", [*NAMES, "rprop", "schedule_free_adamw"])
def test_takes_optaxs_arguments_in_its_order(name):
    theirs = list(inspect.signature(getattr(optax, name, None) or getattr(optax.contrib, name)).parameters)
    assert list(inspect.signature(getattr(ours, name)).parameters) == [*theirs, "convention"]


@pytest.mark.parametrize(("name", "convention"), [(name, each) for name in EXISTS for each in EXISTS[name]])
def test_each_convention_matches_its_recurrence(x64, name, convention):
    settings = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.9, "eps": 1e-4}}.get(name, with_eps(name))
    settings = {**settings, "weight_decay": 0.1}
    start, grads = START.reshape(shape_for(name, 24)), GRADS.reshape(-1, *shape_for(name, 24))
    reference = Recurrence(name, start, convention, **settings)
    for step, grad in enumerate(grads):
        reference.step(grad, falling_rate(step))
    make = ours.from_rule(RULES[name.lower()])
    transformation = make(lambda count: falling_rate(count.astype(float)), convention=convention, **settings)
    assert_allclose(train(transformation, start, grads), reference.p, atol=1e-11)


def test_a_convention_supplies_what_was_left_out_even_through_inject_hyperparams(x64):
    reference = Recurrence("NAdam", START, "keras", lr=1e-3, eps=1e-7, betas=(0.8, 0.999))
    for grad in GRADS:
        reference.step(grad)
    for make in (ours.nadam, optax.inject_hyperparams(ours.nadam)):
        assert_allclose(train(make(b1=0.8, convention="keras"), START, GRADS), reference.p, atol=1e-12)


TREE = {"layer": (START[:6].reshape(2, 3), START[6:9]), "scale": START[9], "frozen": None, "empty": np.zeros(0)}
TREE_GRADS = jax.tree.map(lambda x: np.random.default_rng(x.size).normal(size=(12, *x.shape)), TREE)
MASK = {"layer": (True, False), "scale": False, "frozen": None, "empty": True}


@pytest.mark.parametrize(
    "build",
    [
        lambda m: optax.chain(optax.clip_by_global_norm(0.5), m.nadam(0.1), optax.scale(0.5)),
        lambda m: m.adamw(0.1, weight_decay=0.3, mask={**MASK, "layer": True}),
        lambda m: m.adamaxw(0.1, weight_decay=0.3, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
        lambda m: optax.masked(m.adamw(0.1, weight_decay=0.3), MASK),
        lambda m: optax.partition({True: m.adam(0.1), False: m.sgd(0.1, 0.9)}, MASK),
        lambda m: optax.MultiSteps(m.nadam(optax.linear_schedule(0.125, 0.0, 4)), 3),
        lambda m: optax.inject_hyperparams(m.adamw)(0.1, b1=lambda count: 0.9 - 0.01 * count, weight_decay=0.1),
        lambda m: optax.inject_hyperparams(m.sgd)(0.1, momentum=lambda count: 0.05 * count, nesterov=True),
        lambda m: optax.apply_if_finite(m.rmsprop(0.1), 3),
    ],
    ids=[
        "chain",
        "prefix_mask",
        "function_mask",
        "masked",
        "partition",
        "multi_steps",
        "inject",
        "inject_momentum",
        "if_finite",
    ],
)
def test_composes_like_optaxs_own_on_any_tree(x64, build):
    assert_trees_close(train(build(ours), TREE, TREE_GRADS), train(build(optax), TREE, TREE_GRADS))


def test_negative_rates_are_taken_as_optax_takes_them(x64):
    assert_allclose(*(train(module.adamw(-0.01, weight_decay=-0.1), START, GRADS) for module in (ours, optax)))


def test_settings_may_come_from_a_config(x64):
    configured = ours.from_rule(RULES["adam"])(**OmegaConf.create({"lr": 0.01, "betas": [0.5, 0.75]}))
    assert_allclose(train(configured, START, GRADS), train(optax.adam(0.01, 0.5, 0.75), START, GRADS))


def test_settings_can_be_mapped_over_and_differentiated(x64):
    def loss(module, rate, b1):
        return (train(module.nadam(rate, b1), START, GRADS[:5] + 1e-3) ** 2).sum()

    def sweep(module):
        mapped = jax.vmap(jax.value_and_grad(lambda *settings: loss(module, *settings), (0, 1)))
        return jax.jit(mapped)(jnp.array([0.1, 0.01]), jnp.array([0.5, 0.9]))

    assert_trees_close(sweep(ours), sweep(optax), 1e-9)


def test_complex_weights_follow_the_convention(x64):
    start, grads = START.view(complex), GRADS[:20].view(complex)
    assert_allclose(train(ours.adam(0.1), start, grads), train(optax.adam(0.1), start, grads), atol=1e-12)
    as_pairs = ours.adam(0.1, convention="torch")
    assert_allclose(np.asarray(train(as_pairs, start, grads)).view(float), train(as_pairs, START, GRADS[:20]))


def test_a_missing_gradient_leaves_its_state_alone():
    transformation, params = ours.adam(0.1), {"a": jnp.ones(2), "b": jnp.ones(2)}
    updates, state = transformation.update({"a": jnp.ones(2), "b": None}, transformation.init(params))
    assert updates["b"] is None
    assert_allclose(updates["a"], -0.1, rtol=1e-6)
    assert_array_equal(state.slots["exp_avg"]["b"], 0)


def test_bias_correction_is_exact_in_float32():
    transformation, params = ours.adam(1.0, b2=1 - 1e-9, eps=0.0), jnp.zeros(1)
    assert_allclose(transformation.update(jnp.ones(1), transformation.init(params))[0], -1, rtol=1e-6)


def test_zero_over_zero_is_no_step():
    assert_array_equal(train(ours.adamax(convention="textbook"), jnp.ones(2), jnp.zeros((3, 2))), 1)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "wrap", [lambda inner: inner, lambda inner: optax.MultiSteps(inner, 2)], ids=["alone", "multi"]
)
def test_16_bit_weights_track_float32(dtype, wrap):
    start, grads = jnp.asarray(START, dtype), jnp.asarray(np.abs(GRADS[::2]).repeat(2, 0), dtype)
    transformation = wrap(ours.adamw(1e-3, weight_decay=0.1))
    halves = train(
        transformation, {"half": start, "full": start.astype(float)}, {"half": grads, "full": grads.astype(float)}
    )
    assert halves["half"].dtype == dtype
    assert_array_equal(halves["half"], halves["full"].astype(dtype))
    assert abs(halves["full"] - start).max() > 0.05


def test_state_dtypes():
    params = {"half": jnp.ones(2, jnp.bfloat16), "full": jnp.ones(2)}
    transformation = ours.adam(0.1, mu_dtype=jnp.bfloat16)
    state = transformation.update(params, transformation.init(params), params)[1]
    assert [str(leaf.dtype) for leaf in jax.tree.leaves(state)] == [
        "int32",
        *["bfloat16"] * 2,
        *["float32"] * 2,
        "int16",
    ]


def test_tree_map_params_finds_the_slots():
    transformation = ours.nadam(0.1, convention="torch")
    state = transformation.init({"w": jnp.ones(2)})
    labels = optax.tree_map_params(transformation, lambda _, label: label, state, {"w": "split"})
    assert labels.slots == {"exp_avg": {"w": "split"}, "exp_avg_sq": {"w": "split"}}


def test_a_rule_may_give_one_number_for_all_elements():
    rule = Rule("Drift", lambda h, t, s: (h.lr * t, t), state={"s": Slot("seen")})
    assert_allclose(train(ours.from_rule(rule)(lr=0.5), jnp.zeros(2), jnp.zeros((3, 2))), -3)


def test_state_is_sharded_like_the_weights():
    script = """
import jax, jax.numpy as jnp, numpy as np, optax, steprule.optax
sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
whole = jnp.linspace(1, 2, 8, dtype=jnp.bfloat16)
split, transformation = jax.device_put(whole, sharding), steprule.optax.nadamw(0.1)
state = transformation.init(split)
step = jax.jit(transformation.update).lower(split, state, split).compile()
updates, new = step(split, state, split)
assert len(jax.devices()) == 2 and "all-gather" not in step.as_text()
assert all(x.sharding.is_equivalent_to(sharding, 1) for x in jax.tree.leaves((updates, state, new)) if x.ndim)
assert (updates == jax.jit(transformation.update)(whole, transformation.init(whole), whole)[0]).all()
"""
    subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, "JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"},
        check=True,
    )


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ours.adam(), ValueError, "no default learning rate"),
        (lambda: ours.adam(0.1, b2=1.0), ValueError, "beta parameter at index 1"),
        (lambda: ours.adamax(0.1, convention="tf1"), ValueError, "It exists in"),
        (lambda: ours.amsgrad(0.1, convention="tf1"), ValueError, "AMSGrad does not exist"),
        (lambda: ours.from_rule(RULES["adam"])(0.1, lr=0.1), TypeError, "only one"),
        (lambda: ours.from_rule(RULES["adam"])(0.1, beta=0.1), TypeError, "'beta'"),
        (lambda: ours.adamw(0.1).update(START, ours.adamw(0.1).init(START)), ValueError, "needs the parameters"),
    ],
)
def test_bad_input_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_editing_a_function_that_a_rule_calls_takes_effect():
    notebook = {}
    exec("def helper(g): return g\ndef update(g, h): return h.lr * helper(g)", notebook)
    rule, weights, results = Rule("Mine", notebook["update"]), jnp.ones(2), []
    for edit in ("", "def helper(g): return 3 * g"):
        exec(edit, notebook)
        transformation = ours.from_rule(rule)(lr=1.0)
        results.append(float(transformation.update(weights, transformation.init(weights), weights)[0][0]))
    assert results == [-1, -3]
