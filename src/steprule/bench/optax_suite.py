"""A float32 `update` and `apply_updates` under `jax.jit`, beside optax's own."""

from collections.abc import Iterator, Sequence
from typing import Any

from steprule.bench.arrays import gradients, weights
from steprule.bench.jitted import Jitted, jitted_cell
from steprule.bench.shapes import SHAPES, Shapes
from steprule.bench.timing import OURS, Cell
from steprule.extras import needs_extra

with needs_extra("jax"):
    import jax.numpy as jnp
    import optax

import steprule.optax

_IN_CONTRIB = {"ScheduleFreeAdamW": "schedule_free_adamw", "Muon": "muon"}


def has_peer(name: str) -> bool:
    return _constructor(optax, name) is not None


def _constructor(module: Any, name: str) -> Any:
    if name in _IN_CONTRIB:
        return getattr(optax.contrib if module is optax else module, _IN_CONTRIB[name])
    return getattr(module, name.lower(), None)


def cells(optimizers: Sequence[str], shapes: Sequence[str], seconds: float) -> Iterator[Cell]:
    for shape_set in shapes:
        for name in optimizers:
            settings = {"momentum": 0.9} if name == "SGD" else {}
            contenders = {
                label: jitted(_constructor(module, name)(1e-3, **settings), SHAPES[shape_set])
                for label, module in ((OURS, steprule.optax), ("optax", optax))
            }
            yield jitted_cell(name, shape_set, contenders, seconds)


def jitted(transformation: Any, shapes: Shapes) -> Jitted:
    def step(carried: Any, grads: Any) -> Any:
        params, state = carried
        updates, state = transformation.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = list(map(jnp.array, weights(shapes)))
    return Jitted(step, (params, transformation.init(params)), list(map(jnp.array, gradients(shapes))))
