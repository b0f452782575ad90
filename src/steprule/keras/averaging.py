"""The averaged weights of a Keras optimizer that keeps some."""

import keras
import numpy as np

from steprule.keras.names import dtype_of, snapshot
from steprule.keras.state import StatefulOptimizer


class Averaged(StatefulOptimizer):
    def averaged_values(self) -> list[np.ndarray]:
        """The value to evaluate with, for each variable that the optimizer was built for. Nothing is changed."""
        if not self.built:
            raise ValueError("the optimizer has no state yet: train with it, or call its build(variables)")
        average, settings = self.rule.average, {name: snapshot(value) for name, value in self.settings().items()}
        assert average is not None
        values = []
        for variable, state in zip(self._trainable_variables, self.held.arrays, strict=True):
            value = variable
            if average.key in state:
                slot = state[average.key]
                value = average.of(keras.ops.cast(variable, dtype_of(slot)), slot.value, settings)
            values.append(np.array(keras.ops.convert_to_numpy(value)))
        return values
