"""Runs the loop of any pass on one tensor, with an array library and one operation at a time.

Each result is a new array, as autograd and wrapper subclasses need. A large tensor that needs neither goes in pieces.
"""

import math
from collections.abc import Mapping, Sequence

from steprule.backends.arrays.batched import BatchedLoop
from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.library import ArrayLibrary, Tensor
from steprule.backends.arrays.pieces import Cohort, Layout
from steprule.graph.leaves import INDEX, Array
from steprule.graph.passes import Pass
from steprule.graph.shapes import BLOCK, ELEMENT, TENSOR, Shape, summed_axes
from steprule.graph.symbols import Symbol
from steprule.storage.bits import HALVES
from steprule.storage.blocks import BLOCK_LENGTH

# The temporaries of this many elements take a few megabytes in any format.
_LARGEST_WHOLE = 2**18


class _Blocks:
    """Sees a tensor as a kernel does: in memory order, as rows of one block each."""

    def __init__(self, library: ArrayLibrary, like: Tensor, order: Sequence[int]) -> None:
        self._xp, self._size = library.xp, math.prod(like.shape)
        self._shape: Shape = tuple(like.shape)
        self._order, self._plain_order = tuple(order), tuple(range(len(order)))
        self._padded = -(-self._size // BLOCK_LENGTH) * BLOCK_LENGTH
        self.index = self._xp.arange(self._padded, device=like.device).reshape(-1, BLOCK_LENGTH)

    def enter(self, x: Tensor) -> Tensor:
        xp = self._xp
        in_order = xp.moveaxis(xp.broadcast_to(x, self._shape), self._order, self._plain_order).reshape(-1)
        padding = xp.zeros(self._padded - self._size, dtype=x.dtype, device=x.device)
        return xp.concatenate([in_order, padding]).reshape(-1, BLOCK_LENGTH)

    def leave(self, blocks: Tensor) -> Tensor:
        elements = self._xp.broadcast_to(blocks, self.index.shape).reshape(-1)[: self._size]
        in_order = elements.reshape([self._shape[axis] for axis in self._order])
        return self._xp.moveaxis(in_order, self._plain_order, self._order)

    def block_max(self, blocks: Tensor) -> Tensor:
        counts = (self.index < self._size) & (blocks > 0)
        return self._xp.amax(self._xp.where(counts, blocks, 0), axis=1, keepdims=True)


class EagerLoop:
    def __init__(self, library: ArrayLibrary, each: Pass, precision: str) -> None:
        self._library, self._each, self._precision = library, each, precision
        self._evaluator = Evaluator(each.outputs, inputs=each.scalars)

    def run(
        self,
        sources: Mapping[str, Tensor],
        targets: Mapping[str, Tensor],
        scalars: Mapping[Symbol, Tensor],
        order: Sequence[int],
        keep_history: bool = False,
    ) -> dict[Array, Tensor]:
        """Loads from `sources` and stores into `targets`, both by key. Gives the pass's totals.

        `order` lists the tensor's axes from the widest stride to the narrowest.
        """
        if not keep_history and (totals := self._in_pieces(sources, targets, scalars, tuple(order))) is not None:
            return totals
        library, each, known = self._library, self._each, dict(scalars)
        loaded = {array: self._as_stored(array, sources[array.key]) for array in each.loads}
        views = {array: self._as_stored(array, targets[array.key]) for array in each.stores}
        ops, blocks = library.operations(self._precision), None
        if each.needs_index or each.has_blocks:
            like = next(view for array, view in (loaded | views).items() if array.varies is ELEMENT)
            blocks = _Blocks(library, like, order or (0,))
            ops, known[INDEX] = {**ops, "block_max": blocks.block_max}, library.cast(blocks.index, "int32")
        for array, stored in loaded.items():
            value = library.cast(stored, self._precision if array.is_real else "int32")
            if blocks:
                value = value.reshape(-1, 1) if array.varies is BLOCK else blocks.enter(value)
            # Autograd needs the old value after the store.
            known[array.load()] = value * 1 if keep_history else value
        sources_by_id = {id(known[array.load()]): known[array.load()] for array in loaded}

        totals, results = {}, self._evaluator(library, self._precision, known, ops)
        # A result may be an array that was loaded, and that another store is about to overwrite.
        results = [value * 1 if id(value) in sources_by_id else value for value in results]
        for array, symbol, value in zip((*each.stores, *each.totals), each.outputs, results, strict=True):
            if array.varies is BLOCK and symbol.varies:
                value = value.reshape(views[array].shape)
            elif blocks and symbol.varies:
                value = blocks.leave(value)
            if array in views:
                views[array][...] = value
            else:
                axes = summed_axes(each.domain, array.varies, value.ndim)
                totals[array] = library.add_along(value, None if array.varies is TENSOR else axes)
        return totals

    def _in_pieces(
        self,
        sources: Mapping[str, Tensor],
        targets: Mapping[str, Tensor],
        scalars: Mapping[Symbol, Tensor],
        order: tuple[int, ...],
    ) -> dict[Array, Tensor] | None:
        """None if it has not run."""
        each, prefix = self._each, "" if targets is sources else "new "
        stores = {array._replace(key=prefix + array.key): value for array, value in each.stores.items()}
        arrays = {array: sources[array.key] for array in each.loads}
        arrays |= {new: targets[array.key] for new, array in zip(stores, each.stores, strict=True)}
        shapes = {tuple(x.shape) for array, x in arrays.items() if array.varies is not BLOCK}
        if len(shapes) != 1 or each.axis_totals or math.prod(shape := shapes.pop()) <= _LARGEST_WHOLE:
            return None
        device, *others = set(map(self._library.device_of, arrays.values()))
        if others or not device:
            return None
        are_flat = all(device.is_flat(x, None if array.varies is BLOCK else order) for array, x in arrays.items())
        loop = BatchedLoop(device, Pass(each.domain, each.active, stores, each.totals), self._precision)
        columns = {array.key: [x] for array, x in arrays.items()}
        totals = loop.run(Cohort([Layout(shape, order)], are_flat), columns, scalars)
        return {array: total[0] for array, total in totals.items()}

    def _as_stored(self, array: Array, x: Tensor) -> Tensor:
        # NumPy turns 0-d results into scalars, which have no views.
        x = x if x.ndim else x.reshape(1)
        return self._library.bitcast(x, "int16") if array.dtype in HALVES else x
