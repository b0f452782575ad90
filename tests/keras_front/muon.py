"""`steprule.keras.Muon` against Keras's. Run by test_backends.py."""

import inspect
import json

import keras
import numpy as np
import pytest
from keras_front.models import fit, model_with, only_on, two_replicas
from numpy.testing import assert_allclose, assert_array_equal

import steprule.keras as ours

stock = keras.optimizers
pytestmark = pytest.mark.filterwarnings("error:Skipping")
SHAPES = {"Embedding": (5, 2), "wide": (3, 8), "tall": (8, 3), "head": (3, 2), "bias": (3,), "filters": (2, 2, 3)}
UNUSUAL = {
    "adam_beta_1": 0.8, "adam_beta_2": 0.9, "adam_weight_decay": 0.5, "epsilon": 0.01, "weight_decay": 0.25,
    "exclude_layers": ["^he.d"], "exclude_embeddings": False, "muon_a": 2.0, "muon_b": -1.5, "muon_c": 0.5,
    "adam_lr_ratio": 0.25, "momentum": 0.5, "ns_steps": 3, "nesterov": False, "rms_rate": 0.5,
}  # fmt: skip


def descend(optimizer, steps=6, dtype="float32", between=lambda step: None):
    """On numbers that 16 bits hold exactly."""
    rng = np.random.default_rng(0)

    def numbers(shape):
        return keras.ops.cast(rng.integers(-20, 60, shape) / 32, dtype)

    variables = [keras.Variable(numbers(shape), dtype=dtype, name=name) for name, shape in SHAPES.items()]
    for step in range(steps):
        between(step)
        optimizer.apply(list(map(numbers, SHAPES.values())), variables)
    return np.concatenate([np.ravel(variable.numpy()).astype("float32") for variable in variables])


def slower_vectors(base):
    class SlowerVectors(base):
        def _should_use_adamw(self, variable):
            return variable.name == "tall" or super()._should_use_adamw(variable)

        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate * (0.1 if len(variable.shape) == 1 else 1))

    return SlowerVectors


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        UNUSUAL,
        {"rms_rate": None, "weight_decay": None},
        {"adam_weight_decay": None},
        {"adam_weight_decay": -0.5},
        {"adam_lr_ratio": 0, "adam_weight_decay": 0.5},
    ],
    ids=["usual", "unusual", "unscaled", "undecayed", "growing", "only decay"],
)
def test_matches_keras_in_weights_state_and_config(arguments):
    actual, expected = (module.Muon(0.02, **arguments, name="muon") for module in (ours, stock))
    assert_allclose(descend(actual), descend(expected), atol=1e-5)
    for pair in zip(actual.variables, expected.variables, strict=True):
        assert_allclose(*(variable.numpy() for variable in pair), atol=1e-5)
    for attribute in ("momentums", "adam_velocities"):
        assert [each is None for each in getattr(actual, attribute)] == [
            each is None for each in getattr(expected, attribute)
        ]
    config = actual.get_config()
    assert config.items() >= expected.get_config().items()
    assert ours.Muon.from_config(json.loads(json.dumps(config))).get_config() == config


def test_it_is_kerass_class_with_kerass_signature():
    shown, theirs = ([*inspect.signature(module.Muon.__init__).parameters.values()][:-1] for module in (ours, stock))
    assert [(each.name, each.default, each.kind) for each in shown] == [
        (each.name, each.default, each.kind) for each in theirs
    ]
    assert isinstance(ours.Muon(), stock.Muon)


def with_features(module):
    schedule = stock.schedules.ExponentialDecay(0.05, 3, 0.5)
    arguments = {
        "adam_weight_decay": 0.5,
        "adam_lr_ratio": 0.5,
        "global_clipnorm": 0.1,
        "gradient_accumulation_steps": 2,
    }
    optimizer = module.Muon(schedule, weight_decay=0.5, **arguments)
    optimizer.exclude_from_weight_decay(var_names=["kernel"])
    return stock.LossScaleOptimizer(optimizer)


def test_fit_matches_keras_with_its_features():
    assert_allclose(*(fit(model_with(with_features(module))) for module in (ours, stock)), atol=2e-5)


def test_a_subclass_trains_as_it_does_on_the_stock_class():
    assert_allclose(*(descend(slower_vectors(module.Muon)(0.02, **UNUSUAL)) for module in (ours, stock)), atol=1e-5)


def test_edits_between_steps_take_effect():
    results = []
    for module in (ours, stock):
        optimizer = module.Muon(0.02)
        edits = [
            (word, UNUSUAL[word]) for word in ("adam_lr_ratio", "adam_weight_decay", "muon_a", "rms_rate", "epsilon")
        ]
        edits.append(("rms_rate", None))
        results.append(descend(optimizer, between=lambda step: setattr(optimizer, *edits[step])))  # noqa: B023
    assert_allclose(*results, atol=1e-5)


def test_settings_may_be_variables():
    words = ("adam_lr_ratio", "adam_weight_decay", "adam_beta_1", "momentum")
    variables = {word: keras.Variable(0.75, trainable=False) for word in words}
    optimizer, plain = ours.Muon(0.02, **variables), stock.Muon(0.02)

    def assign(step):
        for variable in variables.values():
            variable.assign(1 / (2 + step))

    expected = descend(plain, between=lambda step: vars(plain).update(dict.fromkeys(words, 1 / (2 + step))))
    assert_allclose(descend(optimizer, between=assign), expected, atol=1e-5)
    assert isinstance(ours.Muon.from_config(optimizer.get_config()).adam_lr_ratio, keras.Variable)


@pytest.mark.parametrize("modules", [(stock, ours), (ours, stock)], ids=["from Keras", "to Keras"])
def test_weights_files_go_both_ways(modules, tmp_path):
    source, target = (model_with(module.Muon(0.05)) for module in modules)
    fit(source)
    source.save_weights(tmp_path / "muon.weights.h5")
    target.optimizer.build(target.trainable_variables)
    target.load_weights(tmp_path / "muon.weights.h5")
    assert_allclose(fit(target), fit(source), atol=2e-5)


def test_a_saved_16_bit_model_resumes_bit_for_bit(tmp_path):
    model = model_with(ours.Muon(0.05, rms_rate=None), "bfloat16")
    fit(model)
    model.save(tmp_path / "model.keras")
    assert_array_equal(fit(keras.saving.load_model(tmp_path / "model.keras")), fit(model))


@pytest.mark.parametrize(("dtype", "rounding"), [("bfloat16", 2**-8), ("float16", 2**-11)])
def test_16_bit_variables_follow_a_float32_run(dtype, rounding):
    assert_allclose(descend(ours.Muon(), 30, dtype), descend(stock.Muon(), 30), rtol=rounding, atol=1e-5)


class OwnIteration(ours.Muon):
    def zeropower_via_newtonschulz5(self, x, steps):
        return x


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ours.Muon(exclude_layers="head"), TypeError, "list of patterns"),
        (lambda: ours.Muon(adam_beta_2=1.0), ValueError, "beta parameter at index 1"),
        (lambda: ours.Muon(adam_lr_ratio=-1), ValueError, "adam_lr_ratio"),
        (lambda: ours.Muon(ns_steps=2.5), ValueError, "whole number"),
        (OwnIteration, TypeError, "zeropower_via_newtonschulz5 is overridden"),
    ],
)
def test_bad_input_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


@only_on("torch")
def test_torch_takes_the_fused_kernels_for_both_rules():
    descend(optimizer := ours.Muon(), 1)
    routes = [entry.route for entry in optimizer._fused._engine.plan.entries]
    assert {(route.program.variant.rule.name, route.path) for route in routes} == {("Muon", "cpu"), ("AdamW", "cpu")}


@only_on("tensorflow")
def test_mirrored_replicas_match_one_device():

    with two_replicas().scope():
        mirrored = model_with(ours.Muon(0.05))
    assert_allclose(fit(mirrored), fit(model_with(stock.Muon(0.05))), atol=2e-5)
