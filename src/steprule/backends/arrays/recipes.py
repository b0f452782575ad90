"""Keeps the rewritten forms of a pass, and picks the one that suits a step's numbers."""

from collections.abc import Collection, Sequence
from functools import cached_property, partial

import numpy as np

from steprule.backends.arrays.device import Device
from steprule.backends.arrays.fused import FusedStep
from steprule.backends.arrays.masks import without_where
from steprule.backends.arrays.rewriting import Numbers, Rewriter
from steprule.backends.arrays.scalars import Formula, Known, Leaves, Scalar, depends
from steprule.backends.arrays.schedule import Schedule
from steprule.graph.leaves import Array
from steprule.graph.passes import Pass
from steprule.graph.symbols import Symbol


class Recipe:
    """`each` is the rewritten pass. It is right as long as the questions about scalars get the same `answers`."""

    def __init__(self, each: Pass, answers: dict[Symbol, bool], differing: Leaves, precision: str) -> None:
        self.each, self._answers, self._differing, self._precision = each, list(answers.values()), differing, precision
        self.scalars = [symbol for symbol in each.readers if not symbol.varies]
        self._formula = Formula([*answers, *self.scalars], differing)

    def values(self, known: Known) -> Sequence[Scalar] | None:
        """Those of the `scalars`, if it suits them."""
        values, count = self._formula(known), len(self._answers)
        answers = map(np.all, values[:count]) if self._differing else values[:count]
        return values[count:] if list(answers) == self._answers else None

    @cached_property
    def schedule(self) -> Schedule:
        differing = {scalar for scalar in self.scalars if depends(scalar, self._differing)}
        return Schedule(self.each, self._precision, self.scalars, differing)


class Recipes:
    """Without a `device`, they are for a library that gives each result an array of its own."""

    def __init__(self, each: Pass, precision: str, never_negative: Collection[Array], device: Device | None) -> None:
        self._each, self._precision, self._never_negative = each, precision, never_negative
        self._device = device if precision == "float32" else None
        self._made: dict[tuple[Leaves, bool], list[Recipe]] = {}

    def suited_to(
        self, known: Known, differing: Leaves = frozenset(), fused: FusedStep | None = None
    ) -> tuple[Recipe, Sequence[Scalar]]:
        """A recipe, and the values of its scalars."""
        made = self._made.setdefault((differing, fused is None), [])
        for recipe in made:
            if (values := recipe.values(known)) is not None:
                return recipe, values
        made.insert(0, self._make(known, differing, fused))
        return self.suited_to(known, differing, fused)

    def _make(self, known: Known, differing: Leaves, fused: FusedStep | None) -> Recipe:
        each, device, answers = self._each, self._device, dict[Symbol, bool]()

        def holds(condition: Symbol) -> bool:
            if condition.op == "constant":
                return condition.detail
            return answers.setdefault(condition, bool(np.all(Formula([condition], differing)(known)[0])))

        numbers = Numbers(holds, partial(depends, leaves=differing))
        outputs = Rewriter(each, numbers, self._never_negative, bool(device and device.widens), fused).outputs()
        if device and device.avoids_where:
            outputs = without_where(outputs)
        stores = dict(zip(each.stores, outputs, strict=False))
        totals = dict(zip(each.totals, outputs[len(stores) :], strict=True))
        return Recipe(Pass(each.domain, each.active, stores, totals), answers, differing, self._precision)
