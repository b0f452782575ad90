"""A slot that starts as the weight starts as the weight of the first step, in every front end."""

import numpy as np
import pytest

import steprule

START, GRAD = np.arange(4, dtype="float32").reshape(2, 2), np.ones((2, 2), "float32")


def with_optax(built_on):
    tx, weight = steprule.optax.schedule_free_adamw(0.1), START
    state = tx.init(built_on)
    for _ in range(2):
        update, state = tx.update(GRAD, state, weight)
        weight = weight + update
    return weight


def with_keras(built_on):
    import keras

    optimizer, weight = steprule.keras.ScheduleFreeAdamW(0.1), keras.Variable(built_on.copy())
    optimizer.build([weight])
    weight.assign(START)
    for _ in range(2):
        optimizer.apply([keras.ops.convert_to_tensor(GRAD)], [weight])
    return np.asarray(weight.value.tolist())


@pytest.mark.parametrize("train", [with_optax, with_keras])
def test_weights_may_be_loaded_after_the_state_was_made(train):
    np.testing.assert_array_equal(train(START + 5), train(START))
    assert 0 < np.abs(train(START) - START).max() < 1
