"""Checkpoints that format version 1 wrote still resume.

Each case was saved after `SAVED_AT` calls of `step`. weights.npz has its weights then, and after `LAST` calls.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

import steprule.numpy as optim

FOLDER = Path(__file__).with_name("checkpoints_v1")
SAVED_AT, LAST = 5, 9
SHAPES = {"matrix": (2, 128), "bias": (3,)}
CASES = {
    "adamw": ("AdamW", "float64", {"amsgrad": True}),
    "sgd": ("SGD", "float32", {"momentum": 0.9, "dampening": 0.5}),
    "keras_rmsprop": ("RMSprop", "float32", {"convention": "keras", "momentum": 0.5, "centered": True}),
    "bfloat16_state": ("Adamax", "float32", {"state_dtype": "bfloat16"}),
    "int8_state": ("NAdam", "float32", {"state_dtype": "int8"}),
    "float16_weights": ("Adagrad", "float16", {}),
    "float16_weights_int8_state": ("Adam", "float16", {"state_dtype": "int8"}),
    "inside_a_window": ("NAdam", "float32", {"accumulate": 3, "max_grad_norm": 1.0}),
}


def arrays(seed, dtype):
    random = np.random.RandomState(seed)
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in SHAPES.items()}


def stored_weights(case, calls):
    with np.load(FOLDER / "weights.npz") as stored:
        return {name: stored[f"{case}/{calls}/{name}"] for name in SHAPES}


def assert_continues(case, optimizer):
    _, dtype, settings = CASES[case]
    for step in range(SAVED_AT, LAST):
        optimizer.step(arrays(step, dtype))
    start, expected = (np.concatenate([*stored_weights(case, at).values()], None) for at in (SAVED_AT, LAST))
    found = np.concatenate(optimizer.param_groups[0]["params"], None)
    # Compact state is rounded at random, and the format does not fix that noise.
    tolerance = 0.05 if "state_dtype" in settings else 1e-4
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected - start)


@pytest.mark.parametrize("case", CASES)
def test_a_saved_file_resumes(case):
    name, _, settings = CASES[case]
    optimizer = getattr(optim, name)(stored_weights(case, SAVED_AT), convention=settings.get("convention", "torch"))
    optimizer.load(FOLDER / f"{case}.npz")
    assert settings.items() <= optimizer.param_groups[0].items()
    assert_continues(case, optimizer)


def test_a_pickled_optimizer_resumes():
    assert_continues("inside_a_window", pickle.loads((FOLDER / "inside_a_window.pickle").read_bytes()))
