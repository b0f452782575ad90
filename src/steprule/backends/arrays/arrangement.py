"""Lays a schedule's registers out in a buffer, for each piece of some tensors."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from steprule.backends.arrays.buffer import MOST_BYTES, Buffer
from steprule.backends.arrays.device import Device, Tensor
from steprule.backends.arrays.pieces import Box, Layout, Part, Piece, cut
from steprule.backends.arrays.schedule import Place, Register, Schedule
from steprule.graph.leaves import Array
from steprule.graph.shapes import BLOCK, Shape, shape_of
from steprule.storage.bits import ITEM_BYTES
from steprule.storage.blocks import BLOCK_LENGTH

# Registers start at multiples of this many bytes. The gap also keeps them off each other's cache sets.
_GAP = 512
# A part's tensor, a box of that or None for all of it, and a register's view in the shape of the box.
Slots = tuple[list[int], list[Box | None], list[Tensor]]


class Arrangement:
    """The pieces of some tensors, and the views through which a schedule steps them. It holds none of the tensors.

    Scalars that differ, and totals, take a number for each span and for each block of a bundle: its *cells*.
    """

    def __init__(
        self, device: Device, buffer: Buffer, schedule: Schedule, layouts: Sequence[Layout], are_flat: bool
    ) -> None:
        self._device, self._schedule = device, schedule
        self.layouts = [Layout(shape_of(schedule.each.domain, shape), order) for shape, order in layouts]
        longest_span = self._longest(is_span=True) if are_flat else 0
        self.pieces = cut(self.layouts, longest_span, self._longest(is_span=False), schedule.each.has_blocks)
        buffer.reserve(max((sum(self._sizes(*piece[1:]).values()) for piece in self.pieces), default=0))
        self._memory = buffer.memory

        counts = [[1 if piece.is_span else part.blocks for part in piece.parts] for piece in self.pieces]
        self.cells = [slice(*ends) for ends in pairwise(accumulate(map(sum, counts), initial=0))]
        self._cell_counts = [count for some in counts for count in some]
        self._frames: dict[tuple[int, bool], dict[Place, Tensor]] = {}
        self._slots: dict[tuple[int, Place, Array | None], Slots] = {}
        self._paddings: dict[int, Tensor | None] = {}

    def _registers(self, is_span: bool) -> list[Register]:
        used = dict.fromkeys(place.register for place in self._schedule.places)
        return [register for register in used if not is_span or isinstance(register.name, int)]

    def _sizes(self, length: int, is_span: bool) -> dict[Register, int]:
        """In bytes."""
        item = ITEM_BYTES[self._schedule.precision]
        counts = {each: length // BLOCK_LENGTH if each.is_block else length for each in self._registers(is_span)}
        return {register: (count * item // _GAP + 2) * _GAP for register, count in counts.items()}

    def _longest(self, is_span: bool) -> int:
        share = sum(1 / BLOCK_LENGTH if register.is_block else 1 for register in self._registers(is_span))
        fits = int(MOST_BYTES / ITEM_BYTES[self._schedule.precision] / max(share, 1))
        return max(min(fits, self._device.longest_piece) // BLOCK_LENGTH, 1) * BLOCK_LENGTH

    def _parts(self) -> Iterator[Part]:
        return (part for piece in self.pieces for part in piece.parts)

    @cached_property
    def owners(self) -> np.ndarray:
        """The tensor of each cell."""
        return np.array([part.tensor for part in self._parts()], np.intp).repeat(self._cell_counts)

    @cached_property
    def index_shifts(self) -> Tensor:
        """For each cell. An index wraps at 32 bits, as in the kernels."""
        shifts = np.array([part.start - part.offset for part in self._parts()], np.int64).repeat(self._cell_counts)
        return self._device.upload(shifts.astype(np.int32))

    def shape(self, piece: Piece, is_block: bool) -> Shape:
        """Of a register."""
        if piece.is_span and not self._schedule.each.has_blocks:
            return (piece.length,)
        return piece.length // BLOCK_LENGTH, 1 if is_block else BLOCK_LENGTH

    def frame(self, piece: Piece) -> dict[Place, Tensor]:
        """A view for each place, except a span's homes."""
        key = (piece.length, piece.is_span)
        if key not in self._frames:
            sizes = self._sizes(*key)
            starts = dict(zip(sizes, accumulate(sizes.values(), initial=0), strict=False))
            self._frames[key] = {
                place: self._view(starts[place.register], sizes[place.register], place, piece)
                for place in self._schedule.places
                if place.register in sizes
            }
        return self._frames[key]

    def _view(self, start: int, size: int, place: Place, piece: Piece) -> Tensor:
        shape = self.shape(piece, place.register.is_block)
        typed = self._device.library.bitcast(self._memory[start : start + size], place.dtype)
        return typed[: math.prod(shape)].reshape(shape)

    def slots(self, number: int, place: Place, register: Tensor, array: Array, column: Sequence[Tensor]) -> Slots:
        """Where the parts of an array lie in a register of the piece with this number."""
        piece, key = self.pieces[number], (number, place, array if array.varies is BLOCK else None)
        if key in self._slots:
            return self._slots[key]
        flat, found = register.reshape(-1), []
        for part in piece.parts:
            if array.varies is BLOCK:
                shape = tuple(column[part.tensor].shape)
                layout, start = Layout(shape, tuple(range(len(shape)))), part.start // BLOCK_LENGTH
                found += self._boxed(
                    flat, layout, Part(part.tensor, start, start + part.blocks, part.offset // BLOCK_LENGTH)
                )
            else:
                found += self._boxed(flat, self.layouts[part.tensor], part)
        tensors, boxes, views = map(list, zip(*found, strict=True))
        # A span's register may be a tensor's own memory, and a model may have very many spans.
        return (tensors, boxes, views) if piece.is_span else self._slots.setdefault(key, (tensors, boxes, views))

    def _boxed(self, flat: Tensor, layout: Layout, part: Part) -> Iterator[tuple[int, Box | None, Tensor]]:
        offset, (_, order) = part.offset, layout
        for box in [None] if part.size == layout.size else layout.boxes(part.start, part.stop):
            shape = layout.shape if box is None else [cut.stop - cut.start for cut in box]
            view = flat[offset : (offset := offset + math.prod(shape))].reshape([shape[axis] for axis in order])
            in_order = tuple(range(len(order)))
            yield (
                part.tensor,
                box,
                view if order == in_order else self._device.library.xp.moveaxis(view, in_order, order),
            )

    def padding(self, number: int) -> Tensor | None:
        """The places in that piece that hold no element."""
        if number not in self._paddings:
            piece = self.pieces[number]
            ends = ((part.offset + part.size, part.offset + part.blocks * BLOCK_LENGTH) for part in piece.parts)
            places = () if piece.is_span else np.concatenate([np.arange(*each) for each in ends])
            self._paddings[number] = self._device.upload(np.asarray(places)) if len(places) else None
        return self._paddings[number]
