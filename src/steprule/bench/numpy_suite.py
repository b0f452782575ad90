"""A float32 step of steprule.numpy beside the same step in plain NumPy, in place, and beside the memory limit."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

import steprule.numpy
from steprule.bench.arrays import gradients, weights
from steprule.bench.limit import touching
from steprule.bench.shapes import SHAPES
from steprule.bench.timing import LIMIT, OURS, Call, Cell, race

RATE, BETA1, BETA2, EPS, DECAY = 1e-3, 0.9, 0.999, 1e-8, 1e-2


def has_peer(name: str) -> bool:
    return hasattr(PlainNumpy, f"_{name.lower()}")


def cells(optimizers: Sequence[str], shapes: Sequence[str], seconds: float) -> Iterator[Cell]:
    for shape_set in shapes:
        for name in optimizers:
            params, grads = weights(SHAPES[shape_set]), gradients(SHAPES[shape_set])
            ours = getattr(steprule.numpy, name)(params, RATE, **({"momentum": BETA1} if name == "SGD" else {}))
            ours.step(grads)
            rows = [
                [grad, param, *(array for array in ours.state[at].values() if array.ndim)]
                for at, (grad, param) in enumerate(zip(grads, params, strict=True))
            ]
            plain = PlainNumpy(name, weights(SHAPES[shape_set]))
            steps: dict[str, Call] = {OURS: partial(ours.step, grads), "numpy": partial(plain.step, grads)}
            moved = sum(row[0].nbytes * (2 * len(row) - 1) for row in rows)
            yield Cell(name, shape_set, race({**steps, LIMIT: touching(rows)}, seconds), moved)


class PlainNumpy:
    """What a careful person would write: torch's defaults but for the rate, shared scratch, and no allocation."""

    def __init__(self, name: str, params: list[np.ndarray]) -> None:
        scratch, self._second_scratch = np.empty((2, max(param.size for param in params)), params[0].dtype)
        self._update = getattr(self, f"_{name.lower()}")
        self._rows = [(p, np.zeros_like(p), np.zeros_like(p), scratch[: p.size].reshape(p.shape)) for p in params]
        self._t, self._product = 0, 1.0

    def step(self, grads: list[np.ndarray]) -> None:
        self._t += 1
        self._mean_correction, self._root_correction = 1 - BETA1**self._t, (1 - BETA2**self._t) ** 0.5
        mu, next_mu = (BETA1 * (1 - 0.5 * 0.96 ** (0.004 * t)) for t in (self._t, self._t + 1))
        self._product *= mu
        self._shares = next_mu / (1 - self._product * next_mu), (1 - mu) / (1 - self._product)
        for g, row in zip(grads, self._rows, strict=True):
            self._update(g, *row)

    def _sgd(self, g: Any, p: Any, m: Any, v: Any, x: Any) -> None:
        m *= BETA1
        m += g
        p -= np.multiply(m, RATE, out=x)

    def _adagrad(self, g: Any, p: Any, m: Any, v: Any, x: Any) -> None:
        v += np.square(g, out=x)
        _descend(p, RATE, g, _root(v, 1e-10, x))

    def _rmsprop(self, g: Any, p: Any, m: Any, v: Any, x: Any) -> None:
        _average(v, np.square(g, out=x), 0.99, x)
        _descend(p, RATE, g, _root(v, EPS, x))

    def _adam(self, g: Any, p: Any, m: Any, v: Any, x: Any) -> None:
        _descend(p, RATE * self._root_correction / self._mean_correction, m, self._moments(g, m, v, x))

    def _adamw(self, g: Any, p: Any, m: Any, v: Any, x: Any) -> None:
        p *= 1 - RATE * DECAY
        self._adam(g, p, m, v, x)

    def _adamax(self, g: Any, p: Any, m: Any, v: Any, x: Any) -> None:
        _average(m, g, BETA1, x)
        v *= BETA2
        np.maximum(v, np.add(np.abs(g, out=x), EPS, out=x), out=v)
        p -= np.multiply(np.divide(m, v, out=x), RATE / self._mean_correction, out=x)

    def _nadam(self, g: Any, p: Any, m: Any, v: Any, x: Any) -> None:
        of_mean, of_gradient = self._shares
        denominator, numerator = self._moments(g, m, v, x), self._second_scratch[: p.size].reshape(p.shape)
        np.add(np.multiply(m, of_mean / of_gradient, out=numerator), g, out=numerator)
        _descend(p, RATE * self._root_correction * of_gradient, numerator, denominator)

    def _moments(self, g: Any, m: Any, v: Any, x: Any) -> Any:
        _average(m, g, BETA1, x)
        _average(v, np.square(g, out=x), BETA2, x)
        return _root(v, EPS * self._root_correction, x)


def _average(old: Any, new: Any, decay: float, scratch: Any) -> None:
    old *= decay
    old += np.multiply(new, 1 - decay, out=scratch)


def _root(v: Any, eps: float, out: Any) -> Any:
    return np.add(np.sqrt(v, out=out), eps, out=out)


def _descend(p: Any, rate: float, numerator: Any, denominator: Any) -> None:
    """It overwrites the denominator."""
    p -= np.multiply(np.divide(numerator, denominator, out=denominator), rate, out=denominator)
