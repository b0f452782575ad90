"""Files that an earlier version wrote on torch go on as they did in that version. Run by test_backends.py."""

import json

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stored_0_2 import scenes as scenes_0_2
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


@pytest.fixture(scope="module")
def folder_0_2(tmp_path_factory):
    return scenes_0_2.unpack(tmp_path_factory.mktemp("stored"))


@pytest.mark.parametrize("name", [*scenes_0_2.NEW, "Muon"])
def test_a_model_of_0_2_resumes(name, folder_0_2):
    model = keras.models.load_model(folder_0_2 / f"{name}.keras")
    right = np.load(folder_0_2 / "ends.npz")[f"keras_{name}"]
    assert_allclose(scenes_0_2.keras_steps(model, scenes_0_2.AFTER), right, atol=1e-5)
