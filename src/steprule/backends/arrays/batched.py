"""Runs the loop of any pass on many tensors, in place and piece by piece.

Temporaries are bounded whatever a tensor's size, and the number of operations does not grow with that of small tensors.
"""

from collections.abc import Collection

import numpy as np

from steprule.backends.arrays.buffer import shared_buffer
from steprule.backends.arrays.device import Device
from steprule.backends.arrays.fused import COUNT, FusedStep
from steprule.backends.arrays.pieces import Cohort
from steprule.backends.arrays.recipes import Recipes
from steprule.backends.arrays.scalars import Known, Leaves, depends
from steprule.backends.arrays.sweep import Columns, Sweep
from steprule.graph.leaves import Array
from steprule.graph.passes import Pass


class BatchedLoop:
    """The arrays in `never_negative` hold squares or sizes. `fused` is part of this pass, if it is given."""

    def __init__(
        self,
        device: Device,
        each: Pass,
        precision: str,
        never_negative: Collection[Array] = (),
        fused: FusedStep | None = None,
    ) -> None:
        self._device, self._fused = device, fused
        self._recipes = Recipes(each, precision, never_negative, device)

    def run(
        self, cohort: Cohort, columns: Columns, known: Known, differing: Leaves = frozenset()
    ) -> dict[Array, np.ndarray]:
        """Gives each of the `tensor_totals` for each tensor. Other totals go into their own arrays in `columns`.

        `known` has the leaves of the pass's head, of which the `differing` ones are vectors.
        """
        fused = self._fused
        recipe, scalars = self._recipes.suited_to(known, differing, fused)
        if fused and cohort.are_flat and (call := recipe.schedule.only_call):
            # It needs no temporary, and so no pieces.
            fused.call(*[columns[arg] if isinstance(arg, str) else scalars[arg] for arg in call])
            return {}
        if fused and differing and COUNT in set(fused.numbers) and depends(COUNT, differing):
            recipe, scalars = self._recipes.suited_to(known, differing)
        # It is kept for the next step.
        self._buffer = shared_buffer(self._device)
        sweep = self._buffer.views.get(cohort, {}).get(recipe)
        if sweep is None:
            sweep = Sweep(self._device, self._buffer, recipe.schedule, cohort, fused)
            self._buffer.views.setdefault(cohort, {})[recipe] = sweep
        return sweep.run(columns, scalars)
