"""Lays a schedule's registers out in a buffer, for each piece of a cohort."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from steprule.backends.arrays.buffer import MOST_BYTES, Buffer
from steprule.backends.arrays.device import Device, Tensor
from steprule.backends.arrays.pieces import Box, Cohort, Layout, Limits, Part, Piece, cut
from steprule.backends.arrays.scalars import taker
from steprule.backends.arrays.schedule import Register, Schedule
from steprule.graph.leaves import Array
from steprule.graph.shapes import BLOCK, Shape, shape_of
from steprule.storage.bits import ITEM_BYTES
from steprule.storage.blocks import BLOCK_LENGTH

# Registers start at multiples of this many bytes. The gap also keeps them off each other's cache sets.
_GAP = 512


class Slots(NamedTuple):
    """Views of a register, what takes the tensor of each from a column, and its box unless they are all whole."""

    views: list[Tensor]
    take: Callable[[list[Tensor]], Sequence[Tensor]]
    boxes: Sequence[Box | None]


class Arrangement:
    """The pieces of a cohort, and the views through which a schedule steps them. It holds none of the tensors.

    Scalars that differ, and totals, take a number for each span and for each block of a bundle: its *cells*.
    """

    def __init__(self, device: Device, buffer: Buffer, schedule: Schedule, cohort: Cohort) -> None:
        self._device, self._schedule = device, schedule
        self._layouts = [Layout(shape_of(schedule.each.domain, shape), order) for shape, order in cohort.layouts]
        self.pieces = cut(self._layouts, self._limits(cohort.are_flat), schedule.each.has_blocks)
        kinds = {(piece.shape, piece.is_span) for piece in self.pieces}
        buffer.reserve(max((sum(self._sizes(*kind).values()) for kind in kinds), default=0))
        self._memory = buffer.memory
        frames = {kind: self._frame(*kind) for kind in kinds}
        # For each piece, a view for each of the schedule's places, or None for a span's home.
        self.frames = [frames[piece.shape, piece.is_span] for piece in self.pieces]

        counts = [[1 if piece.is_span else part.blocks for part in piece.parts] for piece in self.pieces]
        self.cells = [slice(*ends) for ends in pairwise(accumulate(map(sum, counts), initial=0))]
        self._cell_counts = [count for some in counts for count in some]
        self._slots: dict[tuple[int, int, str], Slots] = {}
        self._paddings: dict[int, Tensor | None] = {}

    def _limits(self, are_flat: bool) -> Limits:
        schedule, bundle = self._schedule, self._longest(is_span=False)
        if not are_flat:
            return Limits(0, bundle, 0)
        # In a bundle, a tensor saves the fixed cost of each step, and pays for copies to and from the homes.
        copies = sum(array.varies is not BLOCK for array in (*schedule.loaded_homes, *schedule.stored_homes))
        small = self._device.cost_of_a_call * len(schedule.steps) // max(copies, 1)
        return Limits(self._longest(is_span=True), bundle, min(small, bundle // 2))

    def _longest(self, is_span: bool) -> int:
        share = sum(1 / BLOCK_LENGTH if register.is_block else 1 for register in self._registers(is_span))
        fits = int(MOST_BYTES / ITEM_BYTES[self._schedule.precision] / max(share, 1))
        return max(min(fits, self._device.longest_piece) // BLOCK_LENGTH, 1) * BLOCK_LENGTH

    def _registers(self, is_span: bool) -> list[Register]:
        used = dict.fromkeys(place.register for place in self._schedule.places)
        return [register for register in used if not is_span or isinstance(register.name, int)]

    def _sizes(self, shape: Shape, is_span: bool) -> dict[Register, int]:
        """In bytes."""
        item = ITEM_BYTES[self._schedule.precision]
        counts = {each: shape[0] if each.is_block else math.prod(shape) for each in self._registers(is_span)}
        return {register: (count * item // _GAP + 2) * _GAP for register, count in counts.items()}

    def _frame(self, shape: Shape, is_span: bool) -> list[Tensor]:
        sizes = self._sizes(shape, is_span)
        ends = dict(zip(sizes, pairwise(accumulate(sizes.values(), initial=0)), strict=True))

        def view(register: Register, dtype: str) -> Tensor:
            own = (shape[0], 1) if register.is_block else shape
            typed = self._device.library.bitcast(self._memory[slice(*ends[register])], dtype)
            return typed[: math.prod(own)].reshape(own)

        return [view(*place) if place.register in sizes else None for place in self._schedule.places]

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

    def slots(self, number: int, place: int, array: Array, column: Sequence[Tensor]) -> Slots:
        """Where the parts of an array lie, in the piece and the place that have these indices."""
        key = (number, place, array.key if array.varies is BLOCK else "")
        if key in self._slots:
            return self._slots[key]
        piece, flat = self.pieces[number], self.frames[number][place].reshape(-1)
        found: list[tuple[int, Box | None, Tensor]] = []
        for part in piece.parts:
            layout = self._layouts[part.tensor]
            if array.varies is BLOCK:
                shape = tuple(column[part.tensor].shape)
                layout, part = Layout(shape, tuple(range(len(shape)))), part.in_blocks()
            found += self._boxed(flat, layout, part)
        tensors, boxes, views = zip(*found, strict=True)
        return self._slots.setdefault(key, Slots(list(views), taker(tensors), boxes if any(boxes) else ()))

    def _boxed(self, flat: Tensor, layout: Layout, part: Part) -> Iterator[tuple[int, Box | None, Tensor]]:
        offset, order, in_order = part.offset, layout.order, tuple(range(len(layout.order)))
        for box in [None] if part.size == layout.size else layout.boxes(part.start, part.stop):
            shape = layout.shape if box is None else [cut.stop - cut.start for cut in box]
            view = flat[offset : (offset := offset + math.prod(shape))].reshape([shape[axis] for axis in order])
            yield (
                part.tensor,
                box,
                view if order == in_order else self._device.library.xp.moveaxis(view, in_order, order),
            )

    def padding(self, number: int) -> Tensor | None:
        """The places in that piece that hold no element."""
        if number not in self._paddings:
            piece: Piece = self.pieces[number]
            ends = ((part.offset + part.size, part.offset + part.blocks * BLOCK_LENGTH) for part in piece.parts)
            places = () if piece.is_span else np.concatenate([np.arange(*each) for each in ends])
            self._paddings[number] = self._device.upload(np.asarray(places)) if len(places) else None
        return self._paddings[number]
