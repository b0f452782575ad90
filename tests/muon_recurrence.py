"""Muon in plain float64, one matrix and one iteration at a time."""

import numpy as np


def orthogonalized(x, steps=5):
    is_tall = x.shape[0] > x.shape[1]
    x = x.T if is_tall else x
    for _ in range(steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.T if is_tall else x


class Muon:
    """torch's form."""

    def __init__(self, p, lr=0.01, weight_decay=0.1, nesterov=True, ns_steps=5, adjust_lr_fn=None):
        self.p, self.b, self.lr, self.decay = np.array(p, np.float64), 0.0, lr, weight_decay
        self.nesterov, self.steps, (rows, columns) = nesterov, ns_steps, self.p.shape
        self.gain = (
            0.2 * max(rows, columns) ** 0.5 if adjust_lr_fn == "match_rms_adamw" else max(1, rows / columns) ** 0.5
        )

    def step(self, g):
        self.b = 0.95 * self.b + 0.05 * g
        u = 0.95 * self.b + 0.05 * g if self.nesterov else self.b
        direction = orthogonalized(u / max(np.linalg.norm(u), 1e-7), self.steps)
        self.p = self.p * (1 - self.lr * self.decay) - self.lr * self.gain * direction
