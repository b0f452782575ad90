"""Two rules that take norms and means, and beside each its recurrence in plain float64, written apart from it."""

import numpy as np
from recurrences import Recurrence

from steprule import RULES, Rule, Slot, maximum, mean, norm, sqrt, total, where


def factored(g, p, h, t, shape, r, c, v):
    """Adafactor's kind: row and column means, a mean of those, and then a norm of the result."""
    if shape.ndim < 2:
        v = h.decay * v + (1 - h.decay) * g * g
        u = g / sqrt(v + h.eps)
    else:
        r = h.decay * r + (1 - h.decay) * mean(g * g + h.eps, over="rows")
        c = h.decay * c + (1 - h.decay) * mean(g * g + h.eps, over="columns")
        u = g / sqrt(r / mean(r, over="columns") * c)
    return h.lr * (0.1 + norm(p) / sqrt(shape.size)) / maximum(1, sqrt(mean(u * u))) / sqrt(t) * u, r, c, v


FACTORED = Rule(
    "Factored",
    factored,
    state={
        "r": Slot("rows", "row", min_ndim=2),
        "c": Slot("columns", "column", min_ndim=2),
        "v": Slot("squares", "square", max_ndim=1),
    },
    defaults={"lr": 0.01, "decay": 0.75, "eps": 1e-6},
)


class Factored:
    def __init__(self, p, lr=0.01):
        self.p, self.lr, self.t, self.r, self.c, self.v = np.array(p, np.float64), lr, 0, 0.0, 0.0, 0.0

    def step(self, g):
        self.t += 1
        if g.ndim < 2:
            self.v = 0.75 * self.v + 0.25 * g**2
            u = g / np.sqrt(self.v + 1e-6)
        else:
            self.r = 0.75 * self.r + 0.25 * (g**2 + 1e-6).mean(-1)
            self.c = 0.75 * self.c + 0.25 * (g**2 + 1e-6).mean(-2)
            u = g / np.sqrt(np.einsum("...i,...j->...ij", self.r / self.r.mean(-1, keepdims=True), self.c))
        rms_u, rms_p = (np.sqrt(np.mean(x**2)) for x in (u, self.p))
        self.p = self.p - self.lr * (0.1 + rms_p) / max(1, rms_u) / np.sqrt(self.t) * u


def anchored(g, p, h, shape, m, size, first):
    """A scalar slot that follows a norm, a copy of the weight, a choice by row, and totals of rows and columns."""
    size = 0.5 * size + 0.5 * norm(g)
    m = 0.5 * m + g / size + h.weight_decay * (p - first)
    lengths = norm(m, over="rows")
    gain = where(lengths > 0.9 * mean(lengths), 1 + lengths / total(lengths), 0.5)
    return h.lr * h.alpha * gain * (m - 0.5 * total(m, over="columns") / shape.rows), m, size, first


ANCHORED = Rule(
    "Anchored",
    anchored,
    state={"m": Slot("momentum"), "size": Slot("size", "scalar", initial=1.0), "first": Slot("first", "copy")},
    defaults={"lr": 0.01, "alpha": 5.0, "weight_decay": 0.25},
    ranges={"alpha": (1, 10)},
    applies_decay=True,
)


class Anchored:
    def __init__(self, p, lr=0.01):
        self.p, self.first, self.lr, self.m, self.size = np.array(p, np.float64), np.array(p, np.float64), lr, 0.0, 1.0

    def step(self, g):
        self.size = (self.size + np.linalg.norm(g.ravel())) / 2
        self.m = self.m / 2 + g / self.size + (self.p - self.first) / 4
        m = np.atleast_2d(self.m)
        lengths = np.linalg.norm(m, axis=-1, keepdims=True)
        gain = np.where(lengths > 0.9 * lengths.mean(), 1 + lengths / lengths.sum(), 0.5)
        self.p = self.p - (5 * self.lr * gain * (m - m.mean(-2, keepdims=True) / 2)).reshape(self.p.shape)


# Each rule, the settings that make it the same in every front end, and its recurrence for a first weight.
CASES = {
    "Lamb": (RULES["lamb"], {"lr": 0.01, "convention": "torch"}, lambda p: Recurrence("Lamb", p, lr=0.01)),
    "Factored": (FACTORED, {}, Factored),
    "Anchored": (ANCHORED, {}, Anchored),
}
SHAPES = [(), (7,), (5, 9), (3, 1), (2, 3, 4, 5)]


def numbers(shape, seed):
    """Normal numbers that float32 holds exactly."""
    return np.asarray(np.random.default_rng(seed).normal(size=shape), np.float32).astype(np.float64)


def expected_run(name, shapes=SHAPES, steps=3):
    """The first weights, the gradients of each step, and the last weights."""
    starts = [numbers(shape, at) for at, shape in enumerate(shapes)]
    grads = [[numbers(shape, 100 * step + at) for at, shape in enumerate(shapes)] for step in range(1, steps + 1)]
    references = [CASES[name][2](start) for start in starts]
    for step in grads:
        for reference, grad in zip(references, step, strict=True):
            reference.step(grad)
    return starts, grads, [reference.p for reference in references]
