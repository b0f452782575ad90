"""Times steps under `jax.jit`, with weights and state donated so that XLA updates them in place."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from steprule.bench.timing import OURS, Cell, race, wall_time
from steprule.extras import needs_extra

with needs_extra("jax"):
    import jax


class Jitted:
    """`step(carried, grads)` gives the next `carried`, which holds the weights and the state."""

    def __init__(self, step: Callable[[Any, Any], Any], carried: Any, grads: Any) -> None:
        self._step, self._carried, self._grads = step, carried, grads

    def compile(self) -> None:
        self._compiled = jax.jit(self._step, donate_argnums=0).lower(self._carried, self._grads).compile()

    def __call__(self) -> None:
        self._carried = jax.block_until_ready(self._compiled(self._carried, self._grads))


def jitted_cell(work: str, shapes: str, contenders: Mapping[str, Jitted], seconds: float) -> Cell:
    """The time to trace and compile is the better of two, each from empty caches."""
    compiling = dict.fromkeys(contenders, math.inf)
    for name in (*contenders, *contenders):
        jax.clear_caches()
        compiling[name] = min(compiling[name], wall_time(contenders[name].compile))
    notes = {"s to compile" if name == OURS else f"s to compile {name}": value for name, value in compiling.items()}
    return Cell(work, shapes, race(contenders, seconds), notes=notes)
