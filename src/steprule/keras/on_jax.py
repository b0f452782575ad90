"""On JAX, the step is array operations that XLA fuses."""

from steprule.backends.arrays.on_jax import JAX
from steprule.keras.optimizer import RuleOptimizer


class BackendOptimizer(RuleOptimizer):
    library = JAX
