"""The optimizers as programs meet them: subclassed, configured, edited and saved. Run by test_backends.py."""

import copy
import inspect
import json

import keras
import numpy as np
import pytest
from keras import ops
from keras_front.models import BACKEND, fit, model_with, only_on, two_replicas
from numpy.testing import assert_allclose, assert_array_equal
from omegaconf import OmegaConf

import steprule.keras as ours
from steprule import Rule

stock = keras.optimizers
NAMES = ("SGD", "Adagrad", "RMSprop", "Adam", "AdamW", "Adamax", "Nadam")
pytestmark = pytest.mark.filterwarnings("error:Skipping")


def assert_fits_like_stock(make, run=fit):
    assert_allclose(run(model_with(make(ours))), run(model_with(make(stock))), atol=2e-5)


def descend(optimizer, steps, dtype="float32", gradient=1.0):
    weight = keras.Variable(np.ones(2, "float32"), dtype=dtype)
    for _ in range(steps):
        optimizer.apply([ops.full((2,), gradient, dtype)], [weight])
    return np.asarray(weight.numpy(), "float32")


def slower_biases(base):
    class SlowerBiases(base):
        def update_step(self, gradient, variable, learning_rate):
            if len(variable.shape) == 1:
                gradient, learning_rate = ops.sign(gradient), learning_rate * 0.1
            super().update_step(gradient, variable, learning_rate=learning_rate)

    return SlowerBiases


def own_step_on_stock_state(base):
    class Signum(base):
        def update_step(self, gradient, variable, learning_rate):
            mean = self._momentums[self._get_variable_index(variable)]
            self.assign(mean, ops.add(ops.multiply(mean, self.beta_1), gradient))
            self.assign_sub(variable, ops.multiply(learning_rate, ops.sign(mean)))

    return Signum


def only_kernels_decay(base):
    class OnlyKernels(base):
        def _apply_weight_decay(self, variables):
            super()._apply_weight_decay([each for each in variables if len(each.shape) == 2])

    return OnlyKernels


def own_decay(base):
    class OwnDecay(base):
        def _apply_weight_decay(self, variables):
            for variable in variables:
                variable.assign(variable * (1 - 0.1 * self.weight_decay))

    return OwnDecay


@keras.saving.register_keras_serializable("tests")
class Travelled(ours.Adam):
    def __init__(self, unit=1.0, **arguments):
        super().__init__(**arguments)
        self.unit = unit

    def build(self, variables):
        super().build(variables)
        self.distance = self.add_variable((), name="distance")

    def update_step(self, gradient, variable, learning_rate):
        self.assign_add(self.distance, self.unit)
        super().update_step(gradient, variable, learning_rate)

    def get_config(self):
        return {**super().get_config(), "unit": self.unit}


@pytest.mark.parametrize("subclass", [slower_biases, own_step_on_stock_state, only_kernels_decay, own_decay])
def test_a_subclass_trains_as_it_does_on_the_stock_class(subclass):
    assert_fits_like_stock(lambda module: subclass(module.Nadam)(0.05, weight_decay=0.5))


def test_a_subclass_runs_inside_loss_scaling_and_accumulation():
    def make(module):
        return stock.LossScaleOptimizer(slower_biases(module.AdamW)(0.05, 0.5, gradient_accumulation_steps=2))

    assert_fits_like_stock(make)


def test_update_step_patched_after_the_first_step_runs():
    optimizer, weight = ours.SGD(0.25), keras.Variable(np.ones(2, "float32"))
    optimizer.apply([ops.ones(2)], [weight])
    plain = optimizer.update_step
    optimizer.update_step = lambda gradient, variable, rate: plain(gradient * 2, variable, rate)
    optimizer.apply([ops.ones(2)], [weight])
    assert_allclose(weight.numpy(), 0.25)


def test_a_wrapper_may_call_the_parts_of_the_step_itself():
    optimizer, weight = ours.SGD(0.25, weight_decay=2.0), keras.Variable(np.ones(2, "float32"))
    optimizer.build([weight])
    optimizer._apply_weight_decay([weight])
    optimizer.update_step(ops.ones(2), weight, 0.125)
    assert_allclose(weight.numpy(), 0.375)


def test_an_optimizer_with_a_variable_setting_can_be_copied_before_it_is_built():
    assert copy.deepcopy(ours.Adam(beta_1=keras.Variable(0.5))).beta_1.numpy() == 0.5


def test_a_subclass_keeps_small_steps_and_decay_in_16_bits():
    halves, full = (descend(slower_biases(ours.AdamW)(0.002, 0.5), 30, dtype) for dtype in ("bfloat16", "float32"))
    assert_allclose(halves, full, atol=2**-9)
    assert (full < 0.97).all()


def test_coupled_decay_stays_in_an_overridden_step_and_is_never_applied_twice():
    assert_allclose(descend(slower_biases(ours.SGD)(1.0, weight_decay=0.5, convention="torch"), 1), 0.85)
    with pytest.raises(TypeError, match="_apply_weight_decay is overridden"):
        descend(own_decay(ours.SGD)(weight_decay=0.5, convention="torch"), 1)


@only_on("tensorflow")
def test_a_subclass_runs_on_mirrored_replicas():

    with two_replicas().scope():
        mirrored = model_with(slower_biases(ours.AdamW)(0.05, 0.5))
    assert_allclose(fit(mirrored), fit(model_with(slower_biases(stock.AdamW)(0.05, 0.5))), atol=2e-5)


def test_a_subclass_with_state_and_settings_of_its_own_resumes(tmp_path):
    model = model_with(Travelled(0.5, learning_rate=0.01), "bfloat16")
    fit(model)
    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    assert_array_equal(fit(resumed), fit(model))
    assert resumed.optimizer.distance.numpy() == 0.5 * 4 * 12


@pytest.mark.parametrize("name", [*NAMES, "Adadelta", "Adafactor", "Lion", "Ftrl", "ScheduleFreeAdamW"])
def test_each_class_is_kerass_own_but_inherits_no_step_from_it(name):
    optimizer, theirs = getattr(ours, name)(), getattr(stock, name)
    assert isinstance(optimizer, theirs)
    for method, function in inspect.getmembers(theirs, inspect.isfunction):
        # Adafactor's `_rms` only computes a root mean square.
        if function is not getattr(stock.Optimizer, method, None) and method != "_rms":
            assert getattr(optimizer, method).__module__.startswith("steprule.")


def test_every_argument_may_go_by_position():
    arguments = (0.125, 0.5, True, 0.25, None, 2.0, None, True, 0.75, 3, 8.0, 2, "named")
    assert ours.SGD(*arguments).get_config().items() >= stock.SGD(*arguments).get_config().items()


def test_negative_rates_are_taken_as_keras_takes_them():
    assert_allclose(*(descend(module.Adam(-0.1, weight_decay=-0.5), 3) for module in (ours, stock)), rtol=1e-5)


def test_settings_from_a_config_or_numpy_become_plain():
    config = OmegaConf.create({"lr": 1, "betas": [0.5, 0.75], "weight_decay": 0})
    optimizer = ours.Adam(**config, epsilon=np.float32(0.25), amsgrad=np.True_)
    optimizer.beta_2 = np.float32(0.875)
    saved = json.loads(json.dumps(optimizer.get_config()))
    assert [saved[word] for word in ("beta_1", "beta_2", "epsilon", "amsgrad")] == [0.5, 0.875, 0.25, True]
    assert_allclose(descend(optimizer, 2), descend(stock.Adam(1.0, 0.5, 0.875, 0.25, True), 2), rtol=1e-5)
    rule = Rule("Pair", lambda g, h: h.pair[1] * g, defaults={"pair": (1.0, 1.0)})
    assert ours.from_rule(rule)(0.1, **OmegaConf.create({"pair": [1, 2]})).get_config()["pair"] == (1, 2)


CHANGES = [
    ("SGD", "momentum", 0.5, 0.0),
    ("SGD", "learning_rate", 0.125, 0.25),
    ("RMSprop", "rho", 0.875, 0.5),
    ("Adagrad", "epsilon", 0.125, 0.5),
    ("Nadam", "beta_2", 0.875, 0.5),
    ("AdamW", "weight_decay", 0.0, 8.0),
]


@pytest.mark.parametrize(("name", "word", "first", "second"), CHANGES)
def test_a_variable_changed_under_jit_takes_effect_and_is_saved(name, word, first, second, tmp_path):
    variable = keras.Variable(first, trainable=False)
    model, plain = (model_with(getattr(ours, name)(**{word: value})) for value in (variable, first))
    assert_allclose(fit(model), fit(plain), atol=1e-5)
    variable.assign(second)
    setattr(plain.optimizer, word, second)
    plain.make_train_function(force=True)
    assert model.optimizer.get_config()[word] == second
    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    assert isinstance(getattr(resumed.optimizer, word), keras.Variable)
    end = fit(model)
    assert_allclose(end, fit(plain), atol=1e-5)
    assert_allclose(end, fit(resumed), atol=1e-6)


@pytest.mark.parametrize("wrap", [ops.convert_to_tensor, keras.Variable, np.array])
def test_an_array_may_replace_a_setting_between_steps(wrap):
    ends = []
    for kind in (wrap, float):
        optimizer, weight = ours.AdamW(0.1, kind(0.5), kind(0.75)), keras.Variable(np.ones(2, "float32"))
        for step in range(1, 4):
            optimizer.apply([ops.ones(2) * step], [weight])
            optimizer.beta_1 = kind(0.125 * step)
        ends.append(weight.numpy())
        assert json.loads(json.dumps(optimizer.get_config()))["beta_1"] == 0.375
    assert_allclose(*ends, rtol=1e-5)


@only_on("tensorflow")
def test_tensorflows_own_variables_stay_live():
    import tensorflow as tf

    rate, decay, weight = tf.Variable(0.5), tf.Variable(0.0), keras.Variable([1.0])
    optimizer = ours.SGD(rate, weight_decay=decay)
    step = tf.function(lambda: optimizer.apply([tf.ones(1)], [weight]))
    step()
    rate.assign(0.25)
    decay.assign(2.0)
    step()
    assert weight.numpy() == 0


@pytest.mark.skipif(BACKEND == "jax", reason="its arrays never change")
def test_an_array_changed_in_place_takes_effect():
    decay, weight = ops.zeros(()) if BACKEND == "torch" else np.zeros(()), keras.Variable([1.0])
    optimizer = ours.SGD(0.5, weight_decay=decay)
    optimizer.apply([ops.ones(1)], [weight])
    decay += 1
    optimizer.apply([ops.zeros(1)], [weight])
    assert weight.numpy() == 0.25


def test_a_beta_in_16_bits_is_refused():
    with pytest.raises(ValueError, match=r"betas in 16 bits.*float32 variable"):
        ours.Adam(beta_2=keras.Variable(0.99, dtype="bfloat16"))


def built(module, dtype):
    model = model_with(module.Nadam(0.01, beta_2=0.9), dtype)
    model.optimizer.build(model.trainable_variables)
    return model


def through_a_file(source, target, folder):
    source.save_weights(folder / "model.weights.h5")
    target.load_weights(folder / "model.weights.h5")


def through_set_weights(source, target, folder):
    target.optimizer.set_weights([variable.numpy() for variable in source.optimizer.variables])


@pytest.mark.parametrize(("move", "dtype"), [(through_a_file, "bfloat16"), (through_set_weights, "float16")])
def test_16_bit_state_moves_to_and_from_the_stock_optimizer(move, dtype, tmp_path):
    first, middle, last = built(ours, dtype), built(stock, dtype), built(ours, dtype)
    fit(first)
    fit(last, epochs=2)
    move(first, middle, tmp_path)
    move(middle, last, tmp_path)
    for before, after in zip(first.optimizer.variables, last.optimizer.variables, strict=True):
        assert_allclose(after.numpy(), 0 if after.dtype == "int16" else before.numpy(), rtol=2**-8, atol=1e-7)


def test_state_of_another_shape_changes_nothing():
    optimizer = built(ours, "bfloat16").optimizer
    values = [variable.numpy() + 1 for variable in built(stock, "float32").optimizer.variables]
    with pytest.raises(ValueError, match="has shape"):
        optimizer.set_weights([*values[:-1], np.ones(7)])
    assert optimizer.iterations.numpy() == 0


@pytest.mark.parametrize(("dtype", "gradient", "window"), [("bfloat16", 1.0, 300), ("float16", 2.0**15, 4)])
def test_16_bit_gradients_add_up_in_float32(dtype, gradient, window):
    optimizer = ours.SGD(0.5 / gradient, gradient_accumulation_steps=window)
    assert_array_equal(descend(optimizer, window, dtype, gradient), 0.5)


def test_a_float16_gradient_is_unscaled_in_float32():
    assert_array_equal(descend(ours.SGD(2.0**29, loss_scale_factor=2.0**15), 1, "float16", 2.0**-15), 0.5)


def test_a_16_bit_model_fits_with_accumulation_inside_loss_scaling():
    models = [
        model_with(stock.LossScaleOptimizer(ours.SGD(0.1, gradient_accumulation_steps=2), 8.0), dtype)
        for dtype in ("float16", "float32")
    ]
    models[1].set_weights(models[0].get_weights())
    assert_allclose(*map(fit, models), atol=3e-3)
