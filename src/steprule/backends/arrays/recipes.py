"""Keeps the rewritten forms of a pass, and picks the one that suits a step's numbers."""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from steprule.backends.arrays.device import Device
from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.fused import FusedStep
from steprule.backends.arrays.library import NUMPY
from steprule.backends.arrays.masks import without_where
from steprule.backends.arrays.rewriting import Numbers, Rewriter
from steprule.backends.arrays.schedule import Schedule
from steprule.graph.leaves import Array
from steprule.graph.operations import Number
from steprule.graph.passes import Pass
from steprule.graph.symbols import Symbol, ordered

# The values of scalars. One that differs among the tensors is a vector, with a number for each.
Scalars = dict[Symbol, Number | np.ndarray]


def evaluate(evaluator: Evaluator, known: Scalars) -> list[Number | np.ndarray]:
    """Leaves the values in `known` too."""
    if np.ndarray not in map(type, known.values()):
        return evaluator(NUMPY, "float64", known)
    with np.errstate(all="ignore"):
        return evaluator(NUMPY, "float64", known)


def _for_all(condition: Number | np.ndarray) -> bool:
    return condition if type(condition) is bool else bool(np.all(condition))


class Recipe:
    """`each` is the rewritten pass. It is right as long as the questions about scalars get the same `answers`."""

    def __init__(self, each: Pass, answers: dict[Symbol, bool], differing: frozenset[Symbol], precision: str) -> None:
        self.each, self._answers, self._differing, self._precision = each, list(answers.values()), differing, precision
        self._scalars = Evaluator([*answers, *each.scalars])

    def suits(self, known: Scalars) -> bool:
        """It adds the scalars that the pass reads to `known`."""
        return list(map(_for_all, evaluate(self._scalars, known)[: len(self._answers)])) == self._answers

    @cached_property
    def schedule(self) -> Schedule:
        differing = {symbol for symbol in self.each.scalars if _depends(symbol, self._differing)}
        return Schedule(self.each, self._precision, differing)


class Recipes:
    """Without a `device`, they are for a library that gives each result an array of its own."""

    def __init__(self, each: Pass, precision: str, never_negative: Collection[Array], device: Device | None) -> None:
        self._each, self._precision, self._never_negative = each, precision, never_negative
        self._device = device if precision == "float32" else None
        self._leaves = [symbol for symbol in each.head if symbol.op == "leaf"]
        self._made: dict[tuple[frozenset[Symbol], bool], list[Recipe]] = {}

    def suited_to(self, known: Scalars, fused: FusedStep | None = None) -> Recipe:
        """It adds the scalars that the recipe reads to `known`."""
        differing = frozenset([leaf for leaf in self._leaves if type(known.get(leaf)) is np.ndarray])
        made = self._made.setdefault((differing, fused is None), [])
        for recipe in made:
            if recipe.suits(known):
                return recipe
        made.insert(0, self._make(known, differing, fused))
        made[0].suits(known)
        return made[0]

    def _make(self, known: Scalars, differing: frozenset[Symbol], fused: FusedStep | None) -> Recipe:
        each, device, answers = self._each, self._device, dict[Symbol, bool]()

        def holds(condition: Symbol) -> bool:
            if condition.op == "constant":
                return condition.detail
            return answers.setdefault(condition, _for_all(evaluate(Evaluator([condition]), known)[0]))

        numbers = Numbers(holds, lambda scalar: _depends(scalar, differing))
        outputs = Rewriter(each, numbers, self._never_negative, bool(device and device.widens), fused).outputs()
        if device and device.avoids_where:
            outputs = without_where(outputs)
        stores = dict(zip(each.stores, outputs, strict=False))
        totals = dict(zip(each.totals, outputs[len(stores) :], strict=True))
        return Recipe(Pass(each.domain, each.active, stores, totals), answers, differing, self._precision)


def _depends(scalar: Symbol, leaves: frozenset[Symbol]) -> bool:
    return not leaves.isdisjoint(ordered([scalar]))
