"""On JAX, the step is array operations that XLA fuses."""

import jax.numpy as jnp

from steprule.keras.optimizer import RuleOptimizer
from steprule.kernels.functional import NumpyLike


class BackendOptimizer(RuleOptimizer):
    library = NumpyLike(jnp)
