"""Files that an earlier version wrote go on as they did in that version. Keras's are in keras_front/stored_files.py."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from stored_runs import scenes

from steprule import transfer

ENDS = dict(np.load(scenes.FOLDER / "ends.npz"))


def from_pickle(dtype):
    return pickle.loads((scenes.FOLDER / f"optax_{dtype}.pickle").read_bytes())


def from_leaves(dtype):
    fresh, tree = jax.tree.flatten(scenes.optax_start(dtype))
    with np.load(scenes.FOLDER / f"optax_{dtype}.npz") as saved:
        # NumPy's files keep bfloat16 as raw bytes.
        return tree.unflatten([leaf.view(like.dtype) for leaf, like in zip(saved.values(), fresh, strict=True)])


@pytest.mark.parametrize("dtype", scenes.DTYPES)
@pytest.mark.parametrize("load", [from_pickle, from_leaves])
def test_optax_state_resumes(load, dtype):
    halfway = load(dtype)
    assert jax.tree.structure(halfway) == jax.tree.structure(scenes.optax_start(dtype))
    params, _ = scenes.optax_steps(*halfway, scenes.AFTER)
    assert_allclose(scenes.flat(params), ENDS[f"optax_{dtype}"], rtol=1e-6)


@pytest.mark.parametrize("dtype", scenes.DTYPES)
def test_an_exported_run_resumes(dtype):
    kernel, bias = np.split(ENDS[f"run_{dtype}_halfway"].copy(), [6])
    params = [kernel.reshape(3, 2), bias]
    optimizer = transfer.to_numpy(transfer.Run.load(scenes.FOLDER / f"run_{dtype}.npz"), params)
    assert_allclose(scenes.numpy_steps(optimizer, params, scenes.AFTER), ENDS[f"run_{dtype}"], rtol=1e-6)
