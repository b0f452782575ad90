"""A JAX task with a cosine schedule: steprule compare compare_jax.py:task --steps 300"""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits

pixels, labels = load_digits(return_X_y=True)
pixels = pixels / 16


def loss(params, x, y):
    logits = jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["output"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def task(trial):
    first, second = jax.random.split(jax.random.key(trial.seeds.weights))
    draw = jax.nn.initializers.he_normal()
    params = {"hidden": draw(first, (64, 32)), "bias": jnp.zeros(32), "output": draw(second, (32, 10))}
    trial.fingerprint(weights=params)
    optimizer = trial.optimizer.optax(schedule=lambda lr: optax.cosine_decay_schedule(lr, trial.steps))
    state = optimizer.init(params)

    @jax.jit
    def train(params, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    for step, batch in trial.batches(1400, size=32):
        params, state = train(params, state, pixels[batch], labels[batch])
        if trial.due(step):
            trial.report(step, val_loss=loss(params, pixels[1400:], labels[1400:]))
