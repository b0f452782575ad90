"""Cuts tensors into pieces of bounded length. A large tensor gives several, and small ones share one."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from steprule.graph.shapes import Shape
from steprule.storage.blocks import BLOCK_LENGTH

# A tensor under this share of a bundle costs less to copy than to step with operations of its own.
_SMALL_SHARE = 4
# A slice for each axis.
Box = tuple[slice, ...]


class Layout(NamedTuple):
    """`order` lists the axes as the tensor's elements are counted, from the widest stride to the narrowest."""

    shape: Shape
    order: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def boxes(self, start: int, stop: int) -> Iterator[Box]:
        """A few boxes that hold those elements, one after another."""
        for box in _boxes([self.shape[axis] for axis in self.order], start, stop):
            yield tuple(box[self.order.index(axis)] for axis in range(len(box)))


def _boxes(shape: list[int], start: int, stop: int) -> Iterator[Box]:
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, inner)
        if within or stop - start < inner:
            length = min(inner - within, stop - start)
            yield from ((slice(row, row + 1), *box) for box in _boxes(shape[1:], within, within + length))
        else:
            length = (stop - start) // inner * inner
            yield slice(row, row + length // inner), *(slice(0, extent) for extent in shape[1:])
        start += length


class Part(NamedTuple):
    """Some elements of one tensor, which lie at `offset` in their piece. Both `start` and `offset` begin a block."""

    tensor: int
    start: int
    stop: int
    offset: int = 0

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def blocks(self) -> int:
        return -(-self.size // BLOCK_LENGTH)


class Piece(NamedTuple):
    """A span is one part, which is stepped where it lies. A bundle's parts are copied, each padded to whole blocks."""

    parts: list[Part]
    length: int
    is_span: bool


def cut(layouts: Sequence[Layout], longest_span: int, longest_bundle: int, has_blocks: bool) -> list[Piece]:
    """`longest_span` is 0 if the tensors cannot be stepped where they lie."""
    spans: list[Part] = []
    copied: list[Part] = []
    for tensor, layout in enumerate(layouts):
        size, spanned = layout.size, 0
        if longest_span and (size * _SMALL_SHARE > longest_bundle or len(layouts) == 1):
            spanned = size - size % BLOCK_LENGTH if has_blocks else size
            spans += _parts(tensor, layout, 0, spanned, longest_span)
        copied += _parts(tensor, layout, spanned, size, longest_bundle)
    return [*(Piece([part], part.size, is_span=True) for part in spans), *_bundles(copied, longest_bundle)]


def _parts(tensor: int, layout: Layout, start: int, stop: int, longest: int) -> list[Part]:
    if stop - start <= longest:
        return [Part(tensor, start, stop)] if start < stop else []
    # A part that ends with a row is one box.
    rows = accumulate((layout.shape[axis] for axis in reversed(layout.order)), mul, initial=1)
    unit = max(whole for row in rows if (whole := math.lcm(row, BLOCK_LENGTH)) <= longest)
    units = -(-(stop - start) // unit)
    count = -(-units // (longest // unit))
    length = -(-units // count) * unit
    return [Part(tensor, at, min(at + length, stop)) for at in range(start, stop, length)]


def _bundles(parts: list[Part], longest: int) -> Iterator[Piece]:
    together: list[Part] = []
    length = 0
    for part in parts:
        if length + part.blocks * BLOCK_LENGTH > longest:
            yield Piece(together, length, is_span=False)
            together, length = [], 0
        together.append(part._replace(offset=length))
        length += part.blocks * BLOCK_LENGTH
    if together:
        yield Piece(together, length, is_span=False)
