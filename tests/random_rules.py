"""Seeded random rules over the whole vocabulary, and what NumPy makes of them on edge values."""

import operator
import random
from types import SimpleNamespace

import numpy as np

import steprule

_EDGES = [0.0, 1.0, -1.0, 0.5, -2.0, 3.0, 1e-6, -1e6, np.inf, -np.inf, np.nan]
# Every pair of edge values meets in some element.
EDGE_GRADS, EDGE_WEIGHTS = map(np.array, np.meshgrid(_EDGES, _EDGES))
_SETTINGS = {"third": 1 / 3, "minus": -2.0}
_SLOTS = [f"s{at}" for at in range(6)]


def _reduction(function):
    def reduced(x, over=None):
        return function(np.atleast_2d(x), axis={"rows": -1, "columns": -2}.get(over), keepdims=True)

    return reduced


_NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log", "sign", "maximum", "minimum", "where")},
    ratio=lambda a, b: np.where(b == 0, 0, a / b),
    total=_reduction(np.sum),
    mean=_reduction(np.mean),
    norm=_reduction(np.linalg.norm),
)


def _number(rng, xp, leaves, depth):
    """A random expression. The same `rng` gives the same one for any `xp`."""

    def part():
        return _number(rng, xp, leaves, depth - 1)

    def part_or_constant():
        # Multiplying by a literal 0 drops a term whatever its value, so there is none here.
        return rng.choice([1, -1, 0.5, 2, -3]) if rng.random() < 0.25 else part()

    if depth == 0 or rng.random() < 0.1:
        return rng.choice(leaves)
    match rng.randrange(9):
        case 0 | 1 | 2:
            first, second = rng.sample([part, part_or_constant], 2)
            return rng.choice([operator.add, operator.sub, operator.mul, operator.truediv])(first(), second())
        case 3:
            return rng.choice([xp.sqrt, xp.exp, xp.log, xp.sign, abs, operator.neg])(part())
        case 4 | 5:
            first, second = rng.sample([part, part_or_constant], 2)
            return rng.choice([xp.maximum, xp.minimum, xp.ratio])(first(), second())
        case 6:
            return part() ** rng.choice([2, 3, 5, -1, -2, 1.5, -0.5, rng.choice(leaves)])
        case 7:
            comparisons = [operator.lt, operator.ge, operator.eq, operator.ne]
            first, second = (rng.choice(comparisons)(rng.choice(leaves), part_or_constant()) for _ in range(2))
            return xp.where(rng.choice([first, ~first, first & second, first | second]), part(), part_or_constant())
    # Bounded, so that the order of adding decides nothing.
    terms = part()
    bounded = xp.where(abs(terms) < 10, abs(terms), 1)
    return rng.choice([xp.total, xp.mean, xp.norm])(bounded, rng.choice([None, "rows", "columns"]))


def random_rule(seed):
    """A rule that stores a random expression in each slot, and their values by key after one step on the edges."""

    def expressions(xp, g, p, h, t):
        rng, leaves = random.Random(seed), [g, p, g, p, g, p, t, t - 1, h.third, h.minus]
        return [_number(rng, xp, leaves, 3) for _ in _SLOTS]

    def update(g, p, h, t):
        return 0, *expressions(steprule, g, p, h, t)

    settings = SimpleNamespace(**{name: np.float64(value) for name, value in _SETTINGS.items()})
    with np.errstate(all="ignore"):
        values = expressions(_NUMPY, EDGE_GRADS, EDGE_WEIGHTS, settings, np.float64(1))
    state = {name: steprule.Slot(name) for name in _SLOTS}
    rule = steprule.Rule(f"Random{seed}", update, state=state, defaults=_SETTINGS)
    return rule, {name: np.broadcast_to(value, EDGE_GRADS.shape) for name, value in zip(_SLOTS, values, strict=True)}
