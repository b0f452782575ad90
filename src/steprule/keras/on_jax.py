"""On JAX, the step is array operations that XLA fuses."""

import jax
import jax.numpy as jnp

from steprule.keras.optimizer import RuleOptimizer
from steprule.kernels.functional import Framework


class BackendOptimizer(RuleOptimizer):
    framework = Framework(jnp, compile=jax.jit)
