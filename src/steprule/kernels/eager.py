"""Runs the element part of any program with an array library, one operation at a time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from steprule.kernels.array import Evaluator, Operations, operations
from steprule.storage.array import Array
from steprule.storage.blocks import BLOCK_LENGTH
from steprule.storage.noise import INDEX
from steprule.trace import BLOCK, Symbol


class Library(Protocol):
    """`xp` has NumPy's function names. `overrides` replaces the operations in which it differs."""

    xp: Any
    overrides: Operations

    def cast(self, x: Any, dtype: str) -> Any: ...


def library_operations(library: Library, precision: str) -> Operations:
    xp, cast = library.xp, library.cast

    def where(condition: Any, a: Any, b: Any) -> Any:
        if isinstance(a, int | float) and isinstance(b, int | float):
            dtype = "bool" if isinstance(a, bool) else "int32" if isinstance(a, int) else precision
            a = xp.full((), a, dtype=getattr(xp, dtype), device=condition.device)
        return xp.where(condition, a, b)

    return {
        **operations(xp),
        **library.overrides,
        "where": where,
        "to_int": lambda x: cast(x, "int32"),
        "to_real": lambda n: cast(n, precision),
        "to_bits": lambda x: cast(x, "float32").view(xp.int32),
        "from_bits": lambda bits: cast(bits.view(xp.float32), precision),
    }


class _Tiles:
    """Sees tensors as a kernel does: in memory order, as rows of one block each."""

    def __init__(self, xp: Any, like: Any, order: Sequence[int]) -> None:
        self.xp, self.axes = xp, (tuple(order), tuple(range(len(order))))
        self.size = math.prod(like.shape)
        self.padded = -(-self.size // BLOCK_LENGTH) * BLOCK_LENGTH
        self.index = xp.arange(self.padded, device=like.device).reshape(-1, BLOCK_LENGTH)

    def enter(self, x: Any) -> Any:
        padding = self.xp.zeros(self.padded - self.size, dtype=x.dtype, device=x.device)
        return self.xp.concatenate([self.xp.moveaxis(x, *self.axes).reshape(-1), padding]).reshape(-1, BLOCK_LENGTH)

    def leave(self, tiles: Any, target: Any) -> None:
        target = self.xp.moveaxis(target, *self.axes)
        target[...] = tiles.reshape(-1)[: self.size].reshape(target.shape)

    def block_max(self, tiles: Any) -> Any:
        return self.xp.amax(self.xp.where(self.index < self.size, tiles, 0), axis=1, keepdims=True)


def run_eagerly(
    library: Library,
    evaluator: Evaluator,
    targets: Sequence[Array],
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    known: Mapping[Symbol, Any],
    precision: str,
    order: Sequence[int],
    keep_history: bool = False,
) -> Any:
    """Stores the evaluator's outputs in `targets`, and gives the sum of the output after them, if there is one.

    `inputs` and `outputs` hold the arrays by key, and `known` the per-tensor leaves.
    `order` lists the axes from the widest stride to the narrowest.
    """
    xp, ops, values = library.xp, library_operations(library, precision), dict(known)
    sources = [symbol for symbol in evaluator.leaves if isinstance(symbol.detail, Array) and symbol.varies]
    loaded = {symbol.detail: _as_stored(xp, symbol.detail, inputs[symbol.detail.key]) for symbol in sources}
    views = {array: _as_stored(xp, array, outputs[array.key]) for array in targets}
    tiles = None
    if any(symbol is INDEX or symbol.varies == BLOCK for symbol in evaluator.order):
        like = next(view for array, view in (loaded | views).items() if array.varies != BLOCK)
        tiles = _Tiles(xp, like, order or (0,))
        ops["block_max"], values[INDEX] = tiles.block_max, library.cast(tiles.index, "int32")
    for symbol in sources:
        value = library.cast(loaded[symbol.detail], precision if symbol.detail.is_real else "int32")
        if tiles:
            value = value.reshape(-1, 1) if symbol.varies == BLOCK else tiles.enter(value)
        # Autograd needs the old value after the store.
        values[symbol] = value * 1 if keep_history else value
    results = evaluator(ops, values, lambda scalar: library.cast(scalar, precision))
    for array, value, symbol in zip(targets, results, evaluator.outputs, strict=False):
        if tiles and symbol.varies and array.varies != BLOCK:
            tiles.leave(value, views[array])
        else:
            views[array][...] = value.reshape(views[array].shape) if symbol.varies else value
    return float(results[-1].sum()) if len(results) > len(targets) else 0.0


def _as_stored(xp: Any, array: Array, x: Any) -> Any:
    # NumPy turns 0-d results into scalars, which have no views.
    x = x if x.ndim else x.reshape(1)
    return x.view(xp.int16) if array.dtype in ("bfloat16", "float16") else x
