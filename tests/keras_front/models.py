"""What the checks on one backend share."""

from functools import cache

import keras
import numpy as np
import pytest

BACKEND = keras.config.backend()
X = np.random.default_rng(0).normal(size=(48, 3)).astype(np.float32)
Y = np.sin(X[:, :2])

if BACKEND == "tensorflow":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


@cache
def two_replicas():
    """There is only one, because each strategy would number its exchanges from the same start."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def only_on(name):
    return pytest.mark.skipif(name != BACKEND, reason=f"needs {name}")


def model_with(optimizer, dtype="float32", **options):
    layers = [
        keras.layers.Dense(
            width,
            "tanh",
            kernel_initializer=keras.initializers.GlorotUniform(width),
            bias_initializer="ones",
            dtype=dtype,
        )
        for width in (4, 2)
    ]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer, "mse", **options)
    return model


def fit(model, **options):
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0, **options)
    return np.concatenate([weight.ravel().astype(np.float32) for weight in model.get_weights()])
