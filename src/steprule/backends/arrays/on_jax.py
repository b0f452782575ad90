"""JAX's operations, where they differ from NumPy's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from steprule.backends.arrays.library import ArrayLibrary, Operations, Tensor


class JaxLibrary(ArrayLibrary):
    def cast(self, x: Tensor, dtype: str) -> jax.Array:
        return super().cast(x, jnp.promote_types(dtype, x.dtype).name if jnp.iscomplexobj(x) else dtype)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.jit(function)

    def overrides(self) -> Operations:
        return {"mul": _multiply}


def _multiply(a: Tensor, b: Tensor) -> jax.Array:
    """As in optax, the square of a complex number is that of its modulus."""
    return (a.conj() * a).real if a is b and jnp.iscomplexobj(a) else a * b


JAX = JaxLibrary(jnp)
