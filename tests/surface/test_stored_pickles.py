"""Optimizers that version 0.1.0 pickled after three steps go on as if they had never stopped."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from own_rules import LION

import steprule

STORED = Path(__file__).parents[1] / "stored"


def train(optimizer, steps):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        if isinstance(weight, np.ndarray):
            optimizer.step([weight + np.float32(0.3)])
        else:
            weight.grad = weight.detach() + 0.3
            optimizer.step()
    return weight.tolist()


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
@pytest.mark.parametrize("front_end", ["torch", "numpy"])
def test_a_stored_pickle_resumes(front_end, name):
    module = getattr(steprule, front_end)
    stored = pickle.loads((STORED / f"{front_end}_optimizers_v1.pickle").read_bytes())[name]
    start = np.linspace(-1, 1, 6, dtype="float32")
    cls = module.AdamW if name == "AdamW" else module.from_rule(LION)
    unbroken = cls([torch.nn.Parameter(torch.from_numpy(start)) if front_end == "torch" else start], lr=0.1)
    assert type(stored).__name__ == name
    np.testing.assert_allclose(train(stored, 8), train(unbroken, 11), atol=1e-6)
