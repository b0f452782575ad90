"""Run by test_backends.py, or by hand: KERAS_BACKEND=jax pytest tests/keras_front/on_one_backend.py"""

import inspect
import pickle

import keras
import numpy as np
import pytest
from keras_front.models import BACKEND, fit, model_with, only_on, two_replicas
from numpy.testing import assert_allclose, assert_array_equal
from own_rules import LION
from random_rules import EDGE_GRADS, EDGE_WEIGHTS, random_rule
from recurrences import EXISTS, Recurrence, exactly, rough_gradients, shape_for, with_eps
from reducing import CASES, expected_run

import steprule.keras as ours
from steprule import RULES, Rule

NAMES = (
    "SGD",
    "Adagrad",
    "RMSprop",
    "Adam",
    "AdamW",
    "Adamax",
    "Nadam",
    "Lamb",
    "Adadelta",
    "Adafactor",
    "Lion",
    "Ftrl",
    "ScheduleFreeAdamW",
)
START, GRADS = np.linspace(-1, 1, 24, dtype=np.float32), rough_gradients(200, 24).astype(np.float32)
PENALTIES = {f"{kind}_regularization_strength": 0.01 for kind in ("l1", "l2", "l2_shrinkage")}

if BACKEND == "tensorflow":
    import tensorflow as tf


def skip_where_keras_is_wrong(name):
    if name == "ScheduleFreeAdamW" and BACKEND != "jax":
        pytest.skip("where variables change in place, Keras's own step overwrites the old z before it reads it")


def train(optimizer, grads=GRADS, start=START, dtype="float32"):
    """Compiled where the backend compiles, as in `fit`."""
    variable, grads = keras.Variable(start.copy(), dtype=dtype), keras.ops.convert_to_tensor(grads, dtype)
    optimizer.build([variable])
    if BACKEND == "jax":
        import jax

        def step(carried, grad):
            return optimizer.stateless_apply(carried[1], [grad], carried[0]), None

        carried = [variable.value], [each.value for each in optimizer.variables]
        return np.asarray(jax.lax.scan(step, carried, grads)[0][0][0], np.float64)
    apply = tf.function(optimizer.apply) if BACKEND == "tensorflow" else optimizer.apply
    for grad in grads:
        apply([grad])
    return np.asarray(variable.numpy(), np.float64)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *((name, {}) for name in NAMES),
        (
            "SGD",
            {"learning_rate": keras.optimizers.schedules.CosineDecay(0.01, 200), "momentum": 0.9, "nesterov": True},
        ),
        ("RMSprop", {"rho": 0.8, "momentum": 0.5, "centered": True, "epsilon": 1e-4}),
        ("Lamb", {"learning_rate": 0.01, "weight_decay": 0.5}),
        ("Ftrl", {"learning_rate": 0.1, "weight_decay": 0.1, "beta": 0.5, "learning_rate_power": -0.4, **PENALTIES}),
        ("ScheduleFreeAdamW", {"warmup_steps": 20, "weight_decay": 0.5}),
        ("Adam", {"beta_2": 0.9, "amsgrad": True, "weight_decay": 0.1}),
    ],
)
def test_matches_keras_over_200_steps(name, arguments):
    skip_where_keras_is_wrong(name)
    actual, expected = (getattr(module, name)(**arguments) for module in (ours, keras.optimizers))
    assert_allclose(train(actual), train(expected), atol=1e-5)
    if name != "Adafactor":
        assert [variable.shape for variable in actual.variables] == [variable.shape for variable in expected.variables]


def test_adafactor_matches_keras_on_a_stack_of_matrices():
    arguments = {"learning_rate": 0.1, "weight_decay": 0.1, "clip_threshold": 0.9, "epsilon_1": 1e-6}
    grads, start = GRADS.reshape(-1, 2, 3, 4), START.reshape(2, 3, 4)
    actual, expected = (train(module.Adafactor(**arguments), grads, start) for module in (ours, keras.optimizers))
    assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["Adadelta", "Adafactor", "Ftrl", "ScheduleFreeAdamW"])
def test_a_stock_weights_file_resumes(name, tmp_path):
    skip_where_keras_is_wrong(name)
    source, target = (model_with(getattr(module, name)(0.05)) for module in (keras.optimizers, ours))
    fit(source)
    source.save_weights(tmp_path / "stock.weights.h5")
    target.optimizer.build(target.trainable_variables)
    target.load_weights(tmp_path / "stock.weights.h5")
    assert_allclose(fit(target), fit(source), atol=1e-5)


@pytest.mark.parametrize("name", ["Adafactor", "Rprop", "ASGD"])
def test_a_saved_model_resumes_bit_for_bit(name, tmp_path):
    model = model_with(getattr(ours, name)(0.05), "bfloat16")
    fit(model)
    model.save(tmp_path / "model.keras")
    assert_array_equal(fit(keras.saving.load_model(tmp_path / "model.keras")), fit(model))


def test_schedule_free_gives_its_average():
    optimizer, variable = ours.ScheduleFreeAdamW(2**-7), keras.Variable(START.copy())
    reference = Recurrence("ScheduleFreeAdamW", START, "keras", lr=2**-7)
    for grad in GRADS[:5]:
        optimizer.apply([keras.ops.convert_to_tensor(grad)], [variable])
        reference.step(grad)
    assert_allclose(optimizer.averaged_values()[0], reference.x, atol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "ASGD"])
def test_the_average_of_a_16_bit_variable_is_the_float32_runs(name, dtype):
    averages = []
    for held in (dtype, "float32"):
        start, *grads = (keras.ops.cast(keras.ops.cast(each, dtype), held) for each in (START, *GRADS[:5]))
        optimizer, variable = getattr(ours, name)(1e-3), keras.Variable(start, dtype=held)
        for grad in grads:
            optimizer.apply([grad], [variable])
        averages += optimizer.averaged_values()
    assert_allclose(*averages, atol=1e-6)


def test_a_users_lion_and_the_built_in_one_are_stored_apart():
    for cls in (ours.from_rule(LION), ours.Lion):
        assert type(keras.optimizers.deserialize(keras.optimizers.serialize(cls(0.1)))) is cls


@pytest.mark.parametrize("name", NAMES)
def test_signatures_show_kerass_own_defaults(name):
    theirs = inspect.signature(getattr(keras.optimizers, name).__init__).parameters.values()
    shown = list(inspect.signature(getattr(ours, name).__init__).parameters.values())[:-1]
    assert [each.name for each in shown] == [each.name for each in theirs][:-1]
    # The last is `name`, which Keras's base class makes up.
    assert [each.default for each in shown[:-1]] == [each.default for each in theirs][:-2]


# A sample will do: the tests of steprule.torch and steprule.optax take every pair through the same code.
PAIRS = [(name, convention) for name in EXISTS for convention in EXISTS[name] if convention != "keras"]


ALWAYS = [("ASGD", "torch"), ("Rprop", "torch"), ("ScheduleFreeAdamW", "torch"), ("ScheduleFreeAdamW", "keras")]


@pytest.mark.parametrize(("name", "convention"), sorted({*PAIRS[:: 2 if BACKEND == "torch" else 7], *ALWAYS}))
def test_each_convention_matches_its_recurrence(name, convention):
    settings = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "eps": 1e-4}}.get(name, with_eps(name))
    settings = {**settings, "lr": 2**-7, "weight_decay": 0.1}
    settings |= exactly(name)
    start, grads = START.reshape(shape_for(name, 24)), GRADS.reshape(-1, *shape_for(name, 24))
    reference = Recurrence(name, start, convention, **settings)
    for grad in grads:
        reference.step(grad)
    optimizer = ours.from_rule(RULES[name.lower()])(convention=convention, **settings)
    assert_allclose(train(optimizer, grads, start), reference.p, atol=2e-5)


def test_a_convention_supplies_what_was_left_out():
    optimizer = ours.Nadam(beta_1=0.8, convention="torch")
    assert (optimizer.beta_1, optimizer.beta_2, optimizer.epsilon) == (0.8, 0.999, 1e-8)
    assert optimizer.get_config()["learning_rate"] == pytest.approx(2e-3)


def test_the_textbooks_calls_work_as_written():
    assert ours.RMSprop(lr=0.003, rho=0.8).get_config()["learning_rate"] == pytest.approx(0.003)
    assert ours.Adam(lr=0.003, beta_1=0.9, beta_2=0.99).beta_2 == 0.99


def accumulating(module):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)
    optimizer = module.Nadam(schedule, weight_decay=0.5, global_clipnorm=0.1, gradient_accumulation_steps=2)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    "build",
    [
        accumulating,
        lambda m: m.RMSprop(
            0.01, clipnorm=0.1, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4, loss_scale_factor=8.0
        ),
        lambda m: keras.optimizers.LossScaleOptimizer(
            m.Adam(0.05, clipvalue=0.05), initial_scale=2.0**126, dynamic_growth_steps=1
        ),
    ],
    ids=["accumulation", "ema", "loss_scale"],
)
def test_fit_matches_keras_with_its_features(build):
    assert_allclose(fit(model_with(build(ours))), fit(model_with(build(keras.optimizers))), atol=1e-5)


def test_a_saved_model_resumes_exactly(tmp_path):
    schedule = keras.optimizers.schedules.CosineDecay(0.01, 20)
    model = model_with(ours.Nadam(schedule, weight_decay=0.1, convention="torch"), "bfloat16")
    fit(model)
    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    assert resumed.optimizer.get_config() == model.optimizer.get_config()
    assert_array_equal(fit(resumed), fit(model))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("Nadam", {}), ("Adam", {"amsgrad": True}), ("RMSprop", {"momentum": 0.5, "centered": True})],
)
def test_stock_state_loads_in_its_saved_order(name, arguments):
    optimizers = [getattr(module, name)(0.1, **arguments) for module in (ours, keras.optimizers)]
    for optimizer in optimizers:
        optimizer.apply(
            [keras.ops.full((2,), 1.0), keras.ops.full((2,), 3.0)], [keras.Variable(np.ones(2, "f")) for _ in "ab"]
        )
    for actual, expected in zip(*(optimizer.variables for optimizer in optimizers), strict=True):
        assert_allclose(actual.numpy(), expected.numpy(), rtol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_variables_train(dtype):
    assert_allclose(train(ours.Adam(), np.ones((200, 2), "f"), np.ones(2, "f"), dtype), 0.8, atol=2e-3)


def test_a_missing_gradient_skips_the_variable_but_not_the_count():
    results = []
    for optimizer in (ours.Nadam(0.1, weight_decay=0.1), keras.optimizers.Nadam(0.1, weight_decay=0.1)):
        variables, one = [keras.Variable(np.ones(2, "f")) for _ in "ab"], keras.ops.ones(2)
        optimizer.build(variables)
        with pytest.warns(UserWarning, match="do not exist"):
            optimizer.apply([None, one], variables)
        optimizer.apply([one], variables[:1])
        optimizer.beta_1, optimizer.learning_rate = 0.5, 0.2
        optimizer.apply([one, -one], variables[::-1])
        results.append([variable.numpy() for variable in variables])
    assert_allclose(*results, atol=1e-5)


def test_a_rule_of_your_own_matches_keras_and_survives_a_config():
    optimizer = ours.from_rule(LION)(lr=0.01, betas=(0.8, 0.9), weight_decay=0.1)
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    assert_allclose(train(copy), train(keras.optimizers.Lion(0.01, 0.8, 0.9, 0.1)), atol=1e-5)


def test_pickle_keeps_the_convention():
    assert (
        pickle.loads(pickle.dumps(ours.RMSprop(convention="tf1", lr=0.1))).settings()["initial_accumulator_value"] == 1
    )


def switch_momentum_on_late():
    optimizer = ours.SGD()
    optimizer.apply([keras.ops.ones(2)], [keras.Variable(np.ones(2, "f"))])
    optimizer.momentum = 0.9
    optimizer.apply([keras.ops.ones(2)])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ours.Adam(0.1, lr=0.1), TypeError, "lr means learning_rate"),
        (lambda: ours.Adam(beta_2=1.0), ValueError, "beta parameter at index 1"),
        (lambda: ours.Adam(convention="optax"), ValueError, "no default learning rate"),
        (lambda: ours.Adamax(convention="tf1"), ValueError, "It exists in"),
        (lambda: ours.Adam(beta=0.1), ValueError, "not recognized.*beta"),
        (lambda: ours.Adam.from_config({"format_version": 2}), ValueError, "upgrade steprule"),
        (lambda: ours.from_rule(Rule("Odd", lambda g: g, defaults={"built": 1.0}))(0.1), ValueError, "'built'"),
        (switch_momentum_on_late, ValueError, "momentum cannot be switched on"),
    ],
)
def test_bad_input_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


@only_on("torch")
def test_torch_takes_the_fused_kernel_and_keeps_state_in_the_variables_for_any_layout():
    import torch

    weight = torch.nn.Parameter(torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last))
    optimizer, grad = ours.Adam(), torch.arange(24.0).reshape(2, 3, 2, 2)
    optimizer.build([keras.Variable(weight)])
    for _ in range(2):
        optimizer.apply([grad])
    assert [entry.route.path for entry in optimizer._fused._engine.plan.entries] == ["cpu"]
    assert_allclose(optimizer.variables[2].numpy(), 0.19 * grad, rtol=1e-6)


@only_on("torch")
def test_a_stateless_step_on_torch_changes_nothing():
    variable, optimizer, grad = keras.Variable(START.copy()), ours.Nadam(0.1), keras.ops.convert_to_tensor(GRADS[0])
    optimizer.build([variable])
    weights, state = optimizer.stateless_apply(optimizer.variables, [grad], [variable])
    assert_array_equal(variable.numpy(), START)
    optimizer.apply([grad])
    for stateless, stateful in zip([*weights, *state], [variable, *optimizer.variables], strict=True):
        assert_allclose(keras.ops.convert_to_numpy(stateless), stateful.numpy(), atol=1e-6)


@only_on("tensorflow")
def test_repeated_rows_of_a_sparse_gradient_add_up_in_a_plain_float64_variable():
    table, optimizer = tf.Variable(np.ones((3, 2))), ours.Adamax(0.5, convention="torch")
    sparse = tf.IndexedSlices(tf.ones((2, 2), tf.float64), tf.constant([1, 1]), tf.constant([3, 2]))
    tf.function(lambda: optimizer.apply([sparse], [table]))()
    reference = Recurrence("Adamax", np.ones((3, 2)), lr=0.5)
    assert_allclose(table.numpy(), reference.step([[0, 0], [2, 2], [0, 0]]), rtol=1e-14)


@only_on("tensorflow")
def test_mirrored_replicas_match_one_device():
    with two_replicas().scope():
        mirrored = model_with(ours.Nadam(0.05))
    assert_allclose(fit(mirrored), fit(model_with(ours.Nadam(0.05))), atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_with_reductions_matches_its_recurrence(name):
    (starts, grads, expected), (rule, settings, _) = expected_run(name), CASES[name]
    variables, optimizer = (
        [keras.Variable(start, dtype="float32") for start in starts],
        ours.from_rule(rule)(**settings),
    )
    for step in grads:
        optimizer.apply([keras.ops.convert_to_tensor(grad, "float32") for grad in step], variables)
    for variable, last in zip(variables, expected, strict=True):
        assert_allclose(variable.numpy(), last, atol=2e-6)
    if name == "Anchored":
        sizes = [float(variable.numpy()) for variable in optimizer.variables if variable.name.endswith("_size")]
        assert len(set(sizes)) == len(variables)


@pytest.mark.parametrize("seed", range(0 if BACKEND == "jax" else 10))
def test_a_random_rule_agrees_with_numpy_on_edge_values(seed):
    rule, expected = random_rule(seed)
    variable, optimizer = keras.Variable(EDGE_WEIGHTS.copy(), dtype="float64"), ours.from_rule(rule)(1.0)
    optimizer.apply([keras.ops.convert_to_tensor(EDGE_GRADS, "float64")], [variable])
    for key, values in expected.items():
        assert_allclose(optimizer.held.arrays[0][key].numpy(), values, rtol=1e-9, atol=1e-12, err_msg=key)
