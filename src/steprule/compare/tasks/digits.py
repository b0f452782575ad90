"""A network with one hidden layer on scikit-learn's 8x8 digits. It needs no framework and no download."""

from functools import partial

import numpy as np

from steprule.compare.datasets import Folder
from steprule.compare.running.trial import Trial
from steprule.compare.tasks import Task
from steprule.extras import needs_extra

HIDDEN = 64
BATCH = 32
HELD_OUT = 360

Examples = tuple[np.ndarray, np.ndarray]


def prepare(size: str, folder: Folder) -> Task:
    with needs_extra("compare"):
        from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(labels)), [-2 * HELD_OUT, -HELD_OUT])
    training, validation, test = (((pixels[part] / 16).astype(np.float32), labels[part]) for part in parts)
    return partial(train, training, {"val": validation, "test": test})


# Overflow is how a run diverges, and the metrics report it.
@np.errstate(all="ignore")
def train(training: Examples, held_out: dict[str, Examples], trial: Trial) -> None:
    pixels, labels = training
    rng = np.random.default_rng(trial.seeds.weights)
    weights = []
    for inputs, outputs in ((pixels.shape[1], HIDDEN), (HIDDEN, 10)):
        weights += [
            rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs)).astype(np.float32),
            np.zeros(outputs, np.float32),
        ]
    optimizer = trial.optimizer.numpy(weights)
    for step, batch in trial.batches(len(labels), BATCH):
        optimizer.step(gradients(weights, pixels[batch], labels[batch]))
        if trial.due(step, 25):
            for split, examples in held_out.items():
                trial.report(step, **{f"{split}_{name}": value for name, value in evaluate(weights, *examples).items()})


def forward(weights: list[np.ndarray], pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hidden layer and the log-probability of each class."""
    hidden = np.maximum(pixels @ weights[0] + weights[1], 0)
    logits = hidden @ weights[2] + weights[3]
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def gradients(weights: list[np.ndarray], pixels: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    hidden, log_probabilities = forward(weights, pixels)
    at_logits = np.exp(log_probabilities)
    at_logits[np.arange(len(labels)), labels] -= 1
    at_logits /= len(labels)
    at_hidden = (at_logits @ weights[2].T) * (hidden > 0)
    return [pixels.T @ at_hidden, at_hidden.sum(axis=0), hidden.T @ at_logits, at_logits.sum(axis=0)]


def evaluate(weights: list[np.ndarray], pixels: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    _, log_probabilities = forward(weights, pixels)
    return {
        "loss": -log_probabilities[np.arange(len(labels)), labels].mean(),
        "error": (log_probabilities.argmax(axis=1) != labels).mean(),
    }
