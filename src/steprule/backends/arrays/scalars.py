"""Computes a pass's scalars on the host, for several tensors at once. That is much of a small model's step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from steprule.backends.arrays.library import NUMPY
from steprule.graph.operations import ON_NUMBERS, Number, on_numbers
from steprule.graph.symbols import Symbol, ordered

# A scalar that differs among the tensors is a vector, with a number for each.
Scalar = Number | np.ndarray
Known = Mapping[Symbol, Scalar]
Leaves = frozenset[Symbol]


def differing_in(known: Known) -> Leaves:
    return frozenset(compress(known, map(isinstance, known.values(), repeat(np.ndarray))))


def depends(scalar: Symbol, leaves: Leaves) -> bool:
    return not leaves.isdisjoint(ordered([scalar]))


def taker(indices: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """As `itemgetter`, but it gives a sequence for any number of indices."""
    return itemgetter(*indices) if len(indices) > 1 else itemgetter(slice(sum(indices), sum(indices) + len(indices)))


class Formula:
    """Computes some outputs from their leaves, in float64. The `differing` leaves are given as vectors."""

    def __init__(self, outputs: Iterable[Symbol], differing: Leaves) -> None:
        outputs, vectors = list(outputs), set(differing)
        symbols = ordered(outputs)
        constants = [symbol for symbol in symbols if symbol.op == "constant"]
        self._constants = [symbol.detail for symbol in constants]
        self._leaves = [symbol for symbol in symbols if symbol.op == "leaf"]
        computed = [symbol for symbol in symbols if symbol.args]
        places = {symbol: at for at, symbol in enumerate((*constants, *self._leaves, *computed))}
        self._steps = []
        for symbol in computed:
            if not vectors.isdisjoint(symbol.args):
                vectors.add(symbol)
            self._steps.append((_function(symbol, symbol in vectors), taker([places[arg] for arg in symbol.args])))
        self._outputs = taker([places[symbol] for symbol in outputs])

    def __call__(self, known: Known) -> Sequence[Scalar]:
        values = [*self._constants, *map(known.__getitem__, self._leaves)]
        for function, arguments in self._steps:
            values.append(function(*arguments(values)))
        return self._outputs(values)


def _function(symbol: Symbol, on_vectors: bool) -> Callable[..., Scalar]:
    if on_vectors or symbol.op not in ON_NUMBERS:
        operation = np.errstate(all="ignore")(NUMPY.operations("float64")[symbol.op])
        return operation if on_vectors else lambda *args: operation(*args).item()
    if symbol.kind == "int":
        return lambda *args: on_numbers(symbol.op, "int", args)
    return ON_NUMBERS[symbol.op]
