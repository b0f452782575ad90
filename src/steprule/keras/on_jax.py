"""On JAX, the step is array operations that XLA fuses."""

from typing import Any

from steprule.backends.arrays.on_jax import JAX
from steprule.keras.optimizer import RuleOptimizer


class BackendOptimizer(RuleOptimizer):
    library = JAX

    def finalize_variable_values(self, var_list: Any) -> None:
        """Keras leaves a variable and its average in one buffer, which the next `fit` could not donate twice."""
        super().finalize_variable_values(var_list)
        for held in self.held.averages if self.built else ():
            for variable in held.values():
                variable.assign(variable.value.copy())
