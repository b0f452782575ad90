"""Files that an earlier version wrote on torch go on as they did in that version. Run by test_backends.py."""

import json

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stored_runs import scenes

import steprule.keras

ENDS = dict(np.load(scenes.FOLDER / "ends.npz"))
pytestmark = pytest.mark.filterwarnings("error:Skipping")


def from_model_file(dtype):
    return keras.models.load_model(scenes.FOLDER / f"keras_{dtype}.keras")


def from_weights_file(dtype):
    model = scenes.keras_model(dtype)
    model.load_weights(scenes.FOLDER / f"keras_{dtype}.weights.h5")
    return model


@pytest.mark.parametrize("dtype", scenes.DTYPES)
@pytest.mark.parametrize("load", [from_model_file, from_weights_file])
def test_a_stored_model_resumes(load, dtype):
    model = load(dtype)
    remainders = [variable.numpy() for variable in model.optimizer.variables if variable.dtype == "int16"]
    assert [remainder.any() for remainder in remainders] == ([True, True] if dtype == "bfloat16" else [])
    assert_allclose(scenes.keras_steps(model, scenes.AFTER), ENDS[f"keras_{dtype}"], rtol=1e-6)


def test_a_stored_config_gives_the_same_optimizer():
    stored = json.loads((scenes.FOLDER / "keras_config.json").read_text())
    optimizer = keras.optimizers.deserialize(stored)
    assert type(optimizer) is steprule.keras.Nadam
    assert optimizer.get_config() == stored["config"]
    assert optimizer.settings() == scenes.keras_optimizer().settings()
