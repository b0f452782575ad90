"""Weights and gradients as NumPy arrays, for the suites that do not run on torch.optim."""

import numpy as np

from steprule.bench.shapes import Shapes


def weights(shapes: Shapes, seed: int = 0) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    return [random.random(shape, np.float32) - 0.5 for shape in shapes]


def gradients(shapes: Shapes) -> list[np.ndarray]:
    return [weight / 50 for weight in weights(shapes, seed=1)]
