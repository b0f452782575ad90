"""Keras's `use_ema`. Run by test_backends.py."""

from pathlib import Path

import keras
import numpy as np
import pytest
from keras_front.models import BACKEND, X, Y, fit, model_with, only_on, two_replicas
from numpy.testing import assert_allclose, assert_array_equal

import steprule.keras as ours

START = np.linspace(1, 1.875, 8)
pytestmark = pytest.mark.filterwarnings("error:Skipping")


def as_float64(variable):
    return np.asarray(variable.numpy()).astype(np.float64)


def averages(optimizer):
    return [as_float64(each) for each in optimizer._model_variables_moving_average]


def descend(optimizer, dtype, steps):
    """The second variable has a gradient only on every third step."""
    variables = [keras.Variable(START, dtype=dtype) for _ in range(2)]
    optimizer.build(variables)
    for step in range(steps):
        moving = variables[:1] if step % 3 else variables
        optimizer.apply([keras.ops.ones(8, dtype) for _ in moving], moving)
    return variables


@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 2}], ids=["plain", "accumulating"])
def test_the_average_is_kerass_own(options):
    pair = [module.Adam(0.1, use_ema=True, ema_momentum=0.7, **options) for module in (ours, keras.optimizers)]
    for optimizer in pair:
        descend(optimizer, "float32", 7)
    assert_allclose(*map(averages, pair), atol=1e-5)


def test_a_rule_with_an_average_of_its_own_takes_kerass_too():
    optimizer = ours.ScheduleFreeAdamW(0.1, use_ema=True, ema_momentum=0.7)
    variable, _ = descend(optimizer, "float32", 1)
    first = as_float64(variable)
    optimizer.apply([keras.ops.ones(8)], [variable])
    assert_allclose(averages(optimizer)[0], 0.7 * first + 0.3 * as_float64(variable), atol=1e-6)


@pytest.mark.parametrize("frequency", [None, 2])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_average_is_the_float32_one_rounded_once(dtype, frequency):
    found = {}
    for each in (dtype, "float32"):
        optimizer = ours.SGD(0.0031, use_ema=True, ema_momentum=0.9, ema_overwrite_frequency=frequency)
        variables = descend(optimizer, each, 30)
        optimizer.finalize_variable_values(variables)
        found[each] = [as_float64(keras.Variable(keras.ops.cast(variable, dtype))) for variable in variables]
    assert (found[dtype][0] < START).all()
    assert_array_equal(found[dtype], found["float32"])


@only_on("torch")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_averages_inside_the_fused_step(dtype, monkeypatch):
    monkeypatch.delattr("steprule.keras.optimizer.advanced_average")
    optimizer = ours.Adam(0.1, use_ema=True)
    variables = descend(optimizer, dtype, 3)
    assert (averages(optimizer)[0] > as_float64(variables[0])).all()
    optimizer.ema_momentum = 0.0
    optimizer.apply([keras.ops.ones(8, dtype)], variables[:1])
    assert_array_equal(averages(optimizer), list(map(as_float64, variables)))
    optimizer.use_ema, before = False, averages(optimizer)
    optimizer.apply([keras.ops.ones(8, dtype)], variables[:1])
    assert_array_equal(averages(optimizer), before)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="there the callback swaps by adding, which rounds")
def test_swapping_the_average_in_for_validation_loses_no_bit():
    plain, swapped = (model_with(ours.Adam(0.01, use_ema=True), "bfloat16") for _ in range(2))
    callbacks = [keras.callbacks.SwapEMAWeights()]
    assert_array_equal(fit(swapped, epochs=2, validation_data=(X, Y), callbacks=callbacks), fit(plain, epochs=2))


def test_a_saved_average_resumes_exactly(tmp_path):
    model = model_with(ours.Adam(0.01, use_ema=True), "bfloat16")
    fit(model)
    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    assert_array_equal(fit(resumed), fit(model))
    for found, expected in zip(resumed.optimizer.variables, model.optimizer.variables, strict=True):
        assert_array_equal(as_float64(found), as_float64(expected))


def test_state_from_before_averages_had_remainders_loads():
    """The file holds `model_with(Adam(0.01, use_ema=True), "bfloat16")` after one `fit`, which ends at the average."""
    model = keras.models.load_model(Path(__file__).with_name("average_v1.keras"))
    optimizer = model.optimizer
    assert int(optimizer.iterations.numpy()) == 6
    for average, weight in zip(averages(optimizer), model.trainable_variables, strict=True):
        assert_array_equal(average, as_float64(weight))
    optimizer.set_weights([each.numpy() for each in optimizer.variables if "average_remainder" not in each.name])
    remainders = [each.numpy().any() for each in optimizer.variables if each.dtype == "int16"]
    assert remainders == [True] * 4 + [False] * 4
    assert np.isfinite(fit(model)).all()


@only_on("tensorflow")
def test_replicas_average_as_one_device_does():

    def build():
        return model_with(ours.SGD(0.05, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4), "float16")

    with two_replicas().scope():
        mirrored = build()
    assert_allclose(fit(mirrored), fit(build()), atol=2e-3)
