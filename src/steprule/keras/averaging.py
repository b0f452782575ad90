"""The averaged weights of a Keras optimizer that keeps some."""

import keras
import numpy as np

from steprule.keras.halves import exact_weight
from steprule.keras.names import dtype_of, snapshot
from steprule.keras.optimizer import RuleOptimizer
from steprule.storage.weights import REMAINDER


class Averaged(RuleOptimizer):
    def averaged_values(self) -> list[np.ndarray]:
        """The value to evaluate with, for each variable that the optimizer was built for. Nothing is changed."""
        if not self.built:
            raise ValueError("the optimizer has no state yet: train with it, or call its build(variables)")
        average, settings = self.rule.average, {name: snapshot(value) for name, value in self.settings().items()}
        assert average is not None
        values = []
        for variable, state in zip(self._trainable_variables, self.held.arrays, strict=True):
            value = variable
            if REMAINDER in state:
                value = exact_weight(self.library, dtype_of(variable), variable.value, state[REMAINDER].value)
            if average.key in state:
                slot = state[average.key]
                value = average.of(keras.ops.cast(value, dtype_of(slot)), slot.value, settings)
            values.append(np.array(keras.ops.convert_to_numpy(value)))
        return values
