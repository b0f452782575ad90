"""Reads 16-bit variables together with their remainders."""

from collections.abc import Mapping

from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.library import ArrayLibrary, Tensor
from steprule.graph.symbols import Symbol
from steprule.storage.bits import HALVES
from steprule.storage.weights import REMAINDER, WeightFormat


def loaded(
    library: ArrayLibrary, evaluator: Evaluator, arrays: Mapping[str, Tensor], precision: str
) -> dict[Symbol, Tensor]:
    """The value of each of the evaluator's leaves that is one of the arrays, which are by key."""
    known = {}
    for array in (symbol.detail for symbol in evaluator.leaves if symbol.varies):
        value = library.bitcast(arrays[array.key], "int16") if array.dtype in HALVES else arrays[array.key]
        known[array.load()] = library.cast(value, precision if array.is_real else "int32")
    return known


def exact_weight(library: ArrayLibrary, dtype: str, weight: Tensor, remainder: Tensor) -> Tensor:
    """The float32 number that the two stand for."""
    held = WeightFormat(dtype, compact=False)
    evaluator, arrays = Evaluator([held.read()]), {held.visible.key: weight, REMAINDER: remainder}
    return evaluator(library, "float32", loaded(library, evaluator, arrays, "float32"))[0]
