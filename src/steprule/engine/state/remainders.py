"""Joins a 16-bit weight and its remainder into a float32 value, and splits such a value into the two.

Weights, values and remainders are local arrays here.
"""

from collections.abc import Mapping
from typing import Any

from steprule.backends.arrays.library import Tensor
from steprule.engine.allocation import laid_out_like
from steprule.engine.host import Arrays
from steprule.engine.state.fitting import computed
from steprule.graph.leaves import Array
from steprule.graph.symbols import lift
from steprule.storage.noise import Noise
from steprule.storage.weights import REMAINDER, WeightFormat, dropped_bits

_EXACT = Array("exact", "float32")


def joined(arrays: Arrays, weight: Tensor, state: Mapping[str, Any]) -> Tensor:
    """As in a step, a remainder that no longer fits counts as zero."""
    remainder = arrays.local(state.get(REMAINDER))
    fits = arrays.is_array(remainder) and remainder.shape == weight.shape
    if not fits or arrays.dtype(remainder) not in ("int8", "int16"):
        return laid_out_like(arrays, weight, weight, "float32")
    held = WeightFormat(arrays.dtype(weight), compact=arrays.dtype(remainder) == "int8")
    sources = {held.visible.key: weight, REMAINDER: laid_out_like(arrays, remainder, weight, arrays.dtype(remainder))}
    return computed(arrays, {_EXACT: held.read()}, sources, weight, "float32")[_EXACT]


def split(arrays: Arrays, value: Tensor, like: Tensor, remainder: Array | None = None) -> tuple[Tensor, Tensor | None]:
    """The nearest weight in the dtype of `like`, which is the same for any `remainder`, and what it leaves over."""
    full = WeightFormat(arrays.dtype(like), compact=False)
    assert full.remainder
    exact = full.write(_EXACT.load(), Noise(lift(0)))
    stores = {full.visible: exact[full.visible]}
    if remainder:
        stores[remainder] = exact[full.remainder] >> dropped_bits(remainder)
    parts = computed(arrays, stores, {_EXACT.key: laid_out_like(arrays, value, like, "float32")}, like, "float32")
    return parts[full.visible], parts[remainder] if remainder else None
