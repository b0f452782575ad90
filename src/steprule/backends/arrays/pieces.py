"""Cuts tensors into pieces of bounded length. A large tensor gives several, and small ones share one."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from steprule.graph.shapes import Shape
from steprule.storage.blocks import BLOCK_LENGTH

# A slice for each axis.
Box = tuple[slice, ...]


class Layout(NamedTuple):
    """`order` lists the axes as the tensor's elements are counted, from the widest stride to the narrowest."""

    shape: Shape
    order: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_in_c_order(self) -> bool:
        order = [axis for axis in self.order if self.shape[axis] > 1]
        return order == sorted(order)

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


@dataclass(frozen=True, eq=False)
class Cohort:
    """Tensors that are stepped together. If they `are_flat`, then each array of theirs `is_flat` in its layout's order.

    The views that they need are kept for as long as this object is.
    """

    layouts: Sequence[Layout]
    are_flat: bool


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

    def in_blocks(self) -> "Part":
        """The same part of an array that has a number for each block."""
        start = self.start // BLOCK_LENGTH
        return Part(self.tensor, start, start + self.blocks, self.offset // BLOCK_LENGTH)


class Piece(NamedTuple):
    """A span is one part, which is stepped where it lies. A bundle's parts are copied, each padded to whole blocks.

    `shape` is that of its values. A span that `is_whole` has its tensor's, and so needs no view.
    """

    parts: list[Part]
    shape: Shape
    is_span: bool = False
    is_whole: bool = False


class Limits(NamedTuple):
    """The most elements in a span (0 if there can be none), in a bundle, and in a tensor that counts as small."""

    span: int
    bundle: int
    small: int


def cut(layouts: Sequence[Layout], limits: Limits, has_blocks: bool) -> list[Piece]:
    spans: list[Piece] = []
    copied: list[Part] = []
    small = limits.small if sum(layout.size <= limits.small for layout in layouts) > 1 else 0
    for tensor, layout in enumerate(layouts):
        size, spanned = layout.size, 0
        if limits.span and size > small:
            spanned = size - size % BLOCK_LENGTH if has_blocks else size
            spans += [_span(part, layout, has_blocks) for part in _parts(tensor, layout, 0, spanned, limits.span)]
        copied += _parts(tensor, layout, spanned, size, limits.bundle)
    return [*spans, *_bundles(copied, limits.bundle)]


def _span(part: Part, layout: Layout, has_blocks: bool) -> Piece:
    if has_blocks:
        return Piece([part], (part.blocks, BLOCK_LENGTH), is_span=True)
    is_whole = part.size == layout.size > 1 and layout.is_in_c_order
    return Piece([part], layout.shape if is_whole else (part.size,), is_span=True, is_whole=is_whole)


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
            yield Piece(together, (length // BLOCK_LENGTH, BLOCK_LENGTH))
            together, length = [], 0
        together.append(part._replace(offset=length))
        length += part.blocks * BLOCK_LENGTH
    if together:
        yield Piece(together, (length // BLOCK_LENGTH, BLOCK_LENGTH))
