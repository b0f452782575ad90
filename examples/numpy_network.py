"""Trains a small network with steprule.numpy to tell three spirals apart. It needs no framework and no data."""

import numpy as np

import steprule.numpy as optim

CLASSES, HIDDEN, STEPS, BATCH = 3, 64, 2000, 64


def spirals(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    labels, radius = random.integers(CLASSES, size=count), random.uniform(0.1, 1, count)
    angle = 2 * np.pi * (labels / CLASSES + radius) + random.normal(0, 0.2, count)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)]), labels


def first_weights(random: np.random.Generator) -> dict[str, np.ndarray]:
    return {
        "hidden": random.normal(0, 1, (2, HIDDEN)),
        "hidden_bias": np.zeros(HIDDEN),
        "output": random.normal(0, HIDDEN**-0.5, (HIDDEN, CLASSES)),
        "output_bias": np.zeros(CLASSES),
    }


def forward(weights: dict[str, np.ndarray], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hidden layer, and each class's probability."""
    hidden = np.maximum(points @ weights["hidden"] + weights["hidden_bias"], 0)
    logits = hidden @ weights["output"] + weights["output_bias"]
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return hidden, odds / odds.sum(axis=1, keepdims=True)


def gradients(weights: dict[str, np.ndarray], points: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Of the mean cross-entropy."""
    hidden, probabilities = forward(weights, points)
    at_logits = (probabilities - np.eye(CLASSES)[labels]) / len(labels)
    at_hidden = at_logits @ weights["output"].T * (hidden > 0)
    return {
        "hidden": points.T @ at_hidden,
        "hidden_bias": at_hidden.sum(axis=0),
        "output": hidden.T @ at_logits,
        "output_bias": at_logits.sum(axis=0),
    }


def main() -> None:
    random = np.random.default_rng(0)
    weights, (test_points, test_labels) = first_weights(random), spirals(2000, random)
    optimizer = optim.NAdam(weights, lr=lambda updates: 0.02 * (1 - updates / STEPS), max_grad_norm=1.0)
    for step in range(1, STEPS + 1):
        optimizer.step(gradients(weights, *spirals(BATCH, random)))
        if step == 1 or step % 400 == 0:
            _, probabilities = forward(weights, test_points)
            print(f"step {step:4}: test accuracy {np.mean(probabilities.argmax(axis=1) == test_labels):.1%}")
    print(optimizer.explain())


if __name__ == "__main__":
    main()
