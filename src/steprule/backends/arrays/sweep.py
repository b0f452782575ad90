"""Follows a schedule on each piece of a cohort."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

import numpy as np

from steprule.backends.arrays.arrangement import Arrangement
from steprule.backends.arrays.buffer import Buffer
from steprule.backends.arrays.device import Device, Tensor, Writer
from steprule.backends.arrays.fused import FusedStep
from steprule.backends.arrays.pieces import Box, Cohort, Piece
from steprule.backends.arrays.scalars import Scalar, taker
from steprule.backends.arrays.schedule import Operand, Place, Schedule, Step
from steprule.graph.leaves import Array
from steprule.graph.shapes import BLOCK, summed_axes
from steprule.storage.bits import HALVES
from steprule.storage.blocks import BLOCK_LENGTH

# The arrays of several tensors, by key.
Columns = Mapping[str, list[Tensor]]
# A function, what takes its arguments from the frame, and where in the frame its `out` is.
_Call = tuple[Writer, Callable[[list[Tensor]], Sequence[Tensor]], int]
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
# Its place in a frame.
_RUN = -1


class _Move(NamedTuple):
    """An array, the index of the place that it is copied to or from, and whether that holds its bits."""

    array: Array
    place: int
    as_bits: bool


class Sweep:
    """It lasts from step to step, and holds none of the tensors.

    A piece's *frame* is a list: a view for each of the schedule's places, then its operands, and then the run itself.
    """

    def __init__(
        self, device: Device, buffer: Buffer, schedule: Schedule, cohort: Cohort, fused: FusedStep | None
    ) -> None:
        self.device, self.schedule, self.fused = device, schedule, fused
        self.are_flat, self.count = cohort.are_flat, len(cohort.layouts)
        self.arrangement = Arrangement(device, buffer, schedule, cohort)
        self._in_frame = {content: at for at, content in enumerate((*schedule.places, *schedule.operands))}
        self._homes = [(self._in_frame[place], array, place.dtype) for place, array in schedule.homes.items()]
        self._loaded, self._stored = (
            [self._move(*each) for each in homes.items()] for homes in (schedule.loaded_homes, schedule.stored_homes)
        )
        self._differing = [self._in_frame[operand] for operand in schedule.operands if operand.form == "column"]
        self._calls = list(map(self._call, schedule.steps))
        # Few numbers change between steps, and converting one costs as much as a small operation.
        self._last_operands: list[tuple[Scalar | None, Tensor]] = [(None, None)] * len(schedule.operands)

    def _move(self, array: Array, place: Place | Operand) -> _Move:
        return _Move(array, self._in_frame[place], as_bits=array.dtype in HALVES and place.dtype == "int32")

    def _call(self, step: Step) -> _Call:
        args, out = [self._in_frame[arg] for arg in step.args], self._in_frame[step.out] if step.out else _RUN
        if step.array:
            method, move = getattr(_Run, step.op), self._move(step.array, step.out or step.args[0])
            return lambda out: method(out, move), taker([]), _RUN
        if step.op == "fused":
            assert self.fused
            return partial(_call_fused, self.fused, [isinstance(arg, Place) for arg in step.args]), taker(args), _RUN
        if step.op == "block_max":
            return _Run.block_max, taker([_RUN, *args]), out
        return self.device.writer(step.op, self.schedule.precision), taker(args), out

    def run(self, columns: Columns, scalars: Sequence[Scalar]) -> dict[Array, np.ndarray]:
        arrangement, run = self.arrangement, _Run(self, columns)
        common = [*self._operands(scalars), run]
        for number, piece in enumerate(arrangement.pieces):
            frame = arrangement.frames[number] + common
            run.number, run.piece = number, piece
            for at in self._differing:
                cells = frame[at][arrangement.cells[number]]
                frame[at] = cells if piece.is_span else cells[:, None]
            if piece.is_span:
                for at, array, dtype in self._homes:
                    span = run.span(array)
                    frame[at] = span if dtype == array.dtype else self.device.library.bitcast(span, dtype)
            else:
                run.load(*self._loaded)
            for write, arguments, out in self._calls:
                write(*arguments(frame), out=frame[out])
            if not piece.is_span:
                run.store(*self._stored)
        return run.tensor_totals()

    def _operands(self, scalars: Sequence[Scalar]) -> list[Tensor]:
        operands, last = [], self._last_operands
        for at, operand in enumerate(self.schedule.operands):
            if operand.form == "number":
                operands.append(scalars[operand.scalar])
            elif operand.form == "column":
                operands.append(self._column(operand, scalars))
            else:
                if last[at][0] != (value := scalars[operand.scalar]):
                    last[at] = value, self._converted(operand, value)
                operands.append(last[at][1])
        return operands

    def _column(self, operand: Operand, scalars: Sequence[Scalar]) -> Tensor:
        if operand.op == "arange":
            return self.arrangement.index_shifts
        with np.errstate(over="ignore"):
            values = np.asarray(scalars[operand.scalar]).astype(operand.dtype)
        return self.device.upload(np.broadcast_to(values, self.count)[self.arrangement.owners])

    def _converted(self, operand: Operand, value: Scalar) -> Tensor:
        assert not isinstance(value, np.ndarray)
        if operand.dtype == "float32" and abs(value) > _LARGEST_FLOAT32:
            # torch refuses a finite number that overflows.
            value *= math.inf
        return self.device.operand(value, operand.dtype, operand.op, operand.position)


class _Run:
    """The steps that need to know about the tensors, or about the piece at hand."""

    number: int
    piece: Piece

    def __init__(self, sweep: Sweep, columns: Columns) -> None:
        self._sweep, self._columns = sweep, columns
        self._device, self._arrangement, self._each = sweep.device, sweep.arrangement, sweep.schedule.each
        for array in self._each.axis_totals:
            for total in columns[array.key]:
                total[...] = 0
        if self._each.tensor_totals:
            shape = (len(self._each.tensor_totals), len(self._arrangement.owners))
            self._shares = self._device.upload(np.zeros(shape, sweep.schedule.precision))

    def span(self, array: Array) -> Tensor:
        ((tensor, start, _, _),), shape, _, is_whole = self.piece
        x = self._columns[array.key][tensor]
        if array.varies is BLOCK:
            return self._device.span(x, start // BLOCK_LENGTH, (shape[0], 1))
        return x if is_whole else self._device.span(x, start, shape)

    def _pairs(self, moves: Sequence[_Move]) -> tuple[list[Tensor], list[Tensor]]:
        """Views of registers, and the views of arrays that they stand for."""
        views: list[Tensor] = []
        found: list[Tensor] = []
        for array, place, as_bits in moves:
            if self.piece.is_span and array.varies in (self._each.domain, BLOCK):
                own, parts = [self._arrangement.frames[self.number][place]], [self.span(array)]
            else:
                column = self._columns[array.key]
                own, take, boxes = self._arrangement.slots(self.number, place, array, column)
                parts = list(map(_inside, take(column), boxes) if boxes else take(column))
            views += own
            found += map(self._device.library.bitcast, parts, repeat("int16")) if as_bits else parts
        return views, found

    def load(self, *moves: _Move) -> None:
        self._device.copy(*self._pairs(moves), self._sweep.are_flat)

    def store(self, *moves: _Move) -> None:
        views, found = self._pairs(moves)
        self._device.copy(found, views, self._sweep.are_flat)

    def block_max(self, register: Tensor, out: Tensor) -> None:
        self._reduce("block_max", register, out)

    def total(self, move: _Move) -> None:
        each, array = self._each, move.array
        if array in each.axis_totals:
            for terms, total in zip(*self._pairs([move]), strict=True):
                total += self._device.library.add_along(terms, summed_axes(each.domain, array.varies, terms.ndim))
        else:
            shares = self._shares[each.tensor_totals.index(array), self._arrangement.cells[self.number]]
            self._reduce(
                "sum" if self.piece.is_span else "block_sum", self._arrangement.frames[self.number][move.place], shares
            )

    def _reduce(self, op: str, register: Tensor, out: Tensor) -> None:
        # The padding holds whatever was there before.
        if (padding := self._arrangement.padding(self.number)) is not None:
            self._device.clear(register, padding)
        self._device.writer(op, self._sweep.schedule.precision)(register, out=out)

    def tensor_totals(self) -> dict[Array, np.ndarray]:
        """This is the run's one wait for the device. The shares are added in float64, which the device may lack."""
        if not self._each.tensor_totals:
            return {}
        owners, count = self._arrangement.owners, self._sweep.count
        shares = zip(self._each.tensor_totals, self._device.download(self._shares), strict=True)
        return {array: np.bincount(owners, some, count).astype(np.float64) for array, some in shares}


def _call_fused(fused: FusedStep, are_arrays: list[bool], *args: Tensor, out: object) -> None:
    fused.call(*[[arg] if is_array else arg for arg, is_array in zip(args, are_arrays, strict=True)])


def _inside(x: Tensor, box: Box | None) -> Tensor:
    """An axis of one is broadcast, and so serves every box."""
    if box is None:
        return x
    return x[tuple(slice(None) if extent == 1 else cut for extent, cut in zip(x.shape, box, strict=True))]
