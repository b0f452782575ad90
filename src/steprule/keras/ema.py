"""Keras's `use_ema`, with the precision of float32 for 16-bit variables.

Keras's callbacks and files need the average in the variable's own dtype, so it gets a remainder as the variable does.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any

from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.library import ArrayLibrary, Tensor
from steprule.graph.leaves import Array
from steprule.keras.halves import loaded
from steprule.storage.average import AVERAGE_COUNT, AVERAGE_DECAY, AverageFormat
from steprule.storage.bits import precision_for
from steprule.storage.weights import WeightFormat


@cache
def _traced(dtype: str) -> tuple[tuple[Array, ...], Evaluator]:
    stores = AverageFormat(dtype).advance(WeightFormat(dtype, compact=False).read())
    return tuple(stores), Evaluator(stores.values())


def advanced_average(
    library: ArrayLibrary, dtype: str, arrays: Mapping[str, Tensor], decay: Any, updates: Tensor
) -> dict[str, Tensor]:
    """`arrays` has the weight, the average and their remainders by key. `updates` counts those before this one."""
    (targets, evaluator), precision = _traced(dtype), precision_for(dtype)
    known = {
        AVERAGE_DECAY.load(): float(decay) if isinstance(decay, int | float) else library.cast(decay, precision),
        AVERAGE_COUNT.load(): library.cast(updates, precision),
    }
    values = evaluator(library, precision, known | loaded(library, evaluator, arrays, precision))
    return {
        array.key: value if array.is_real else library.bitcast(library.cast(value, "int16"), array.dtype)
        for array, value in zip(targets, values, strict=True)
    }
