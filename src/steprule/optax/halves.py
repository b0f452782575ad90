"""16-bit weights in optax, where the caller adds the update and so does the last rounding."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.on_jax import JAX
from steprule.graph.leaves import Array
from steprule.graph.symbols import Symbol
from steprule.storage.bits import MAGNITUDE_BITS
from steprule.storage.halves import pack, unpack
from steprule.storage.weights import REMAINDER, WeightFormat

_EXACT, _PACKED = Array("exact", "float32").load(), Array("packed", "int32").load()


@jax.jit
def exact_weight(weight: jax.Array, remainder: jax.Array) -> jax.Array:
    """The float32 number that a weight and its remainder stand for."""
    bits, rest = _bits(weight), remainder.astype(jnp.int32)
    if weight.dtype == jnp.float16:
        # Adding an update cannot give -0, so beside a zero a negative remainder means the other sign.
        # In bfloat16, so small a number is subnormal even for float32.
        crossed = (weight == 0) & (rest < 0)
        bits, rest = jnp.where(crossed, bits ^ 0x8000, bits), jnp.where(crossed, -rest, rest)
    held = WeightFormat(weight.dtype.name, compact=False)
    exact = _evaluate(held.read(), {held.visible.load(): bits, Array(REMAINDER, "int16").load(): rest})
    return _with_derivative_of(exact, weight)


@jax.jit(static_argnames="dtype")
def update_and_remainder(weight: jax.Array, exact: jax.Array, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The update, in `dtype`, that takes `weight` nearest to `exact`, and what is then left over."""
    packed = _evaluate(pack(_EXACT, weight.dtype.name), {_EXACT: exact})
    nearest = _evaluate(unpack(_PACKED, weight.dtype.name), {_PACKED: (packed + 0x8000) & ~0xFFFF})
    old = weight.astype(jnp.float32)
    gap = jnp.where(nearest == old, 0, nearest - old)
    # A step as large as the weight may not fit in `dtype`, and then lands beside `nearest`.
    # It is rounded by its bits, because XLA may skip the rounding of a cast.
    spare = (1 << max(23 - jnp.finfo(dtype).nmant, 0)) - 1
    rounded = (((exact - old).view(jnp.int32) + spare // 2) & ~spare).view(jnp.float32)
    update = jnp.where(gap.view(jnp.int32) & spare == 0, gap, rounded)
    landed = _bits((old + update).astype(weight.dtype)) << 16
    size = packed & MAGNITUDE_BITS
    remainder = jnp.where((packed ^ landed) < 0, -size, size) - (landed & MAGNITUDE_BITS)
    update = _with_derivative_of(update.astype(dtype), exact - old)
    return update, jnp.clip(remainder, -0x8000, 0x7FFF).astype(jnp.int16)


def _bits(half: jax.Array) -> jax.Array:
    return half.view(jnp.int16).astype(jnp.int32)


def _evaluate(symbol: Symbol, leaves: Mapping[Symbol, jax.Array]) -> jax.Array:
    return Evaluator([symbol])(JAX, "float32", dict(leaves))[0]


@jax.custom_jvp
def _with_derivative_of(value: jax.Array, smooth: jax.Array) -> jax.Array:
    """Operations on bits have no derivative. As for a cast, that of the unrounded number stands in."""
    return value


@_with_derivative_of.defjvp
def _derivative(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return _with_derivative_of(*primals), tangents[1].astype(primals[0].dtype)
