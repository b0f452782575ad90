"""The runs behind the files in this folder, which steprule 0.1.0 wrote halfway through each. Never rewrite a file.

`python tests/stored_runs/scenes.py FOLDER` writes the same files in the present formats.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np

import steprule

FOLDER = Path(__file__).parent
DTYPES = ("float32", "bfloat16")
START = [np.linspace(1, 2, 6, dtype="float32").reshape(3, 2), np.array([-1, 3], "float32")]
GRADS = [[np.cos(weight * step) + 0.5 for weight in START] for step in range(1, 13)]
BEFORE, AFTER = GRADS[:6], GRADS[6:]


def flat(arrays):
    return np.concatenate([np.asarray(array, "float32").ravel() for array in arrays])


def optax_optimizer():
    return steprule.optax.nadamw(0.003, weight_decay=0.1, convention="torch")


def optax_start(dtype):
    import jax.numpy as jnp

    params = [jnp.asarray(weight, dtype) for weight in START]
    return params, optax_optimizer().init(params)


def optax_steps(params, state, steps):
    import optax

    for grads in steps:
        grads = [grad.astype(param.dtype) for grad, param in zip(grads, params, strict=True)]
        updates, state = optax_optimizer().update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def keras_optimizer():
    return steprule.keras.Nadam(0.003, 0.8, weight_decay=0.1, convention="torch", gradient_accumulation_steps=4)


def keras_model(dtype):
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, dtype=dtype)])
    model.set_weights(START)
    model.compile(keras_optimizer(), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def keras_steps(model, steps):
    import keras

    variables = model.trainable_variables
    for grads in steps:
        # Eighths add up exactly in either dtype.
        model.optimizer.apply([keras.ops.cast(np.round(8 * grad) / 8, variables[0].dtype) for grad in grads], variables)
    return flat(model.get_weights())


def numpy_steps(optimizer, params, steps):
    for grads in steps:
        optimizer.step(grads)
    return flat(params)


def write(folder):
    import jax

    ends = {}
    for dtype in DTYPES:
        halfway = optax_steps(*optax_start(dtype), BEFORE)
        (folder / f"optax_{dtype}.pickle").write_bytes(pickle.dumps(jax.device_get(halfway)))
        np.savez(folder / f"optax_{dtype}.npz", *jax.tree.leaves(halfway))
        ends[f"optax_{dtype}"] = flat(optax_steps(*halfway, AFTER)[0])
        run = steprule.transfer.from_optax(optax_optimizer(), halfway[1], halfway[0])
        run.save(folder / f"run_{dtype}.npz")
        ends[f"run_{dtype}_halfway"] = flat(halfway[0])
        params = [np.array(param, "float32") for param in halfway[0]]
        ends[f"run_{dtype}"] = numpy_steps(steprule.transfer.to_numpy(run, params), params, AFTER)

        model = keras_model(dtype)
        keras_steps(model, BEFORE)
        model.save(folder / f"keras_{dtype}.keras")
        model.save_weights(folder / f"keras_{dtype}.weights.h5")
        ends[f"keras_{dtype}"] = keras_steps(model, AFTER)
    import keras

    (folder / "keras_config.json").write_text(json.dumps(keras.optimizers.serialize(keras_optimizer())) + "\n")
    np.savez(folder / "ends.npz", **ends)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
