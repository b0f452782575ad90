"""Runs the loop of any pass on many tensors, in place and piece by piece.

Temporaries are bounded whatever a tensor's size, and the number of operations does not grow with that of small tensors.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from steprule.backends.arrays.arrangement import Arrangement
from steprule.backends.arrays.buffer import shared_buffer
from steprule.backends.arrays.device import Device, Tensor, Writer
from steprule.backends.arrays.fused import COUNT, FusedStep
from steprule.backends.arrays.pieces import Box, Layout
from steprule.backends.arrays.recipes import Recipes, Scalars
from steprule.backends.arrays.schedule import INDEX_SHIFT, Operand, Place, Schedule
from steprule.graph.leaves import Array
from steprule.graph.passes import Pass
from steprule.graph.shapes import BLOCK, summed_axes
from steprule.program import STEP
from steprule.storage.bits import HALVES
from steprule.storage.blocks import BLOCK_LENGTH

# Applies torch's operation of that name to lists of tensors: `for_each("add_", targets, others, alpha=2)`.
ForEach = Callable[..., list[Tensor]]
# The arrays of several tensors, by key.
Columns = Mapping[str, Sequence[Tensor]]
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_STEP = STEP.load()


@dataclass(frozen=True, eq=False)
class Cohort:
    """Tensors that are stepped together. Their views are kept for as long as this object is.

    If they `are_flat`, then each array of theirs `is_flat` in its layout's order.
    """

    layouts: Sequence[Layout]
    are_flat: bool


class BatchedLoop:
    """The arrays in `never_negative` hold squares or sizes. `fused` is part of this pass, if it is given."""

    def __init__(
        self,
        device: Device,
        each: Pass,
        precision: str,
        never_negative: Collection[Array] = (),
        fused: FusedStep | None = None,
    ) -> None:
        self._device, self._fused = device, fused
        self._recipes = Recipes(each, precision, never_negative, device)

    def run(self, cohort: Cohort, columns: Columns, known: Scalars) -> dict[Array, np.ndarray]:
        """Gives each of the `tensor_totals` for each tensor. Other totals go into their own arrays in `columns`."""
        device, fused = self._device, self._fused
        schedule = self._recipes.suited_to(known, fused).schedule
        if fused and cohort.are_flat and (call := schedule.only_call):
            # It needs no temporary, and so no pieces.
            fused.call(*[columns[arg.key] if isinstance(arg, Array) else _number(arg, known) for arg in call])
            return {}
        if fused and type(known.get(_STEP)) is np.ndarray and COUNT in set(fused.numbers):
            schedule = self._recipes.suited_to(known).schedule
        self._buffer = buffer = shared_buffer(device)
        arrangement = buffer.views.get(cohort, {}).get(schedule)
        if arrangement is None:
            arrangement = Arrangement(device, buffer, schedule, cohort.layouts, cohort.are_flat)
            buffer.views.setdefault(cohort, {})[schedule] = arrangement
        return _Run(device, schedule, arrangement, columns, fused).over_all_pieces(known)


def _number(operand: Operand, known: Scalars) -> Tensor:
    return operand.scalar.detail if operand.scalar.op == "constant" else known[operand.scalar]


class _Run:
    def __init__(
        self, device: Device, schedule: Schedule, arrangement: Arrangement, columns: Columns, fused: FusedStep | None
    ) -> None:
        self._device, self._schedule, self._arrangement = device, schedule, arrangement
        self._columns, self._fused = columns, fused

    def over_all_pieces(self, known: Scalars) -> dict[Array, np.ndarray]:
        arrangement, schedule, each = self._arrangement, self._schedule, self._schedule.each
        for array in each.axis_totals:
            for total in self._columns[array.key]:
                total[...] = 0
        if each.tensor_totals:
            shape = (len(each.tensor_totals), len(arrangement.owners))
            self._shares = self._device.upload(np.zeros(shape, schedule.precision))
        operands = {operand: self._operand(operand, known) for operand in schedule.operands}
        differing = [operand for operand in operands if operand.form == "column"]
        writers = [self._writer(step.op) for step in schedule.steps]
        for self._number, self._piece in enumerate(arrangement.pieces):
            frame = self._frame = {**operands, **arrangement.frame(self._piece)}
            for operand in differing:
                cells = operands[operand][arrangement.cells[self._number]]
                frame[operand] = cells if self._piece.is_span else cells[:, None]
            if self._piece.is_span:
                frame |= self._homes()
            for write, (op, args, out, array) in zip(writers, schedule.steps, strict=True):
                if write:
                    write(*[frame[arg] for arg in args], out=frame[out])
                else:
                    _OWN_STEPS[op](self, array, *args, *([out] if out else []))
        return self._tensor_totals() if each.tensor_totals else {}

    def _writer(self, op: str) -> Writer | None:
        return None if op in _OWN_STEPS else self._device.writer(op, self._schedule.precision)

    def _operand(self, operand: Operand, known: Scalars) -> Tensor:
        if operand.scalar is INDEX_SHIFT:
            return self._arrangement.index_shifts
        value = _number(operand, known)
        if operand.form == "number":
            return value
        if operand.form == "column":
            with np.errstate(over="ignore"):
                values = np.broadcast_to(value, len(self._arrangement.layouts)).astype(operand.dtype)
            return self._device.upload(values[self._arrangement.owners])
        if operand.dtype == "float32" and abs(value) > _LARGEST_FLOAT32:
            value *= math.inf
        return self._device.operand(value, operand.dtype, operand.op, operand.position)

    def _span(self, array: Array, x: Tensor) -> Tensor:
        (part,), is_block = self._piece.parts, array.varies is BLOCK
        shape = self._arrangement.shape(self._piece, is_block)
        return self._device.span(x, part.start // BLOCK_LENGTH if is_block else part.start, shape)

    def _homes(self) -> dict[Place, Tensor]:
        tensor, homes = self._piece.parts[0].tensor, {}
        for place, array in self._schedule.homes.items():
            span = self._span(array, self._columns[array.key][tensor])
            homes[place] = span if place.dtype == array.dtype else self._device.library.bitcast(span, place.dtype)
        return homes

    def _pairs(self, array: Array, place: Place) -> tuple[list[Tensor], list[Tensor]]:
        """Views of a register, and the views of the array that they stand for."""
        column, register = self._columns[array.key], self._frame[place]
        if self._piece.is_span and array.varies in (self._schedule.each.domain, BLOCK):
            views, found = [register], [self._span(array, column[self._piece.parts[0].tensor])]
        else:
            tensors, boxes, views = self._arrangement.slots(self._number, place, register, array, column)
            found = [_inside(column[at], box) if box else column[at] for at, box in zip(tensors, boxes, strict=True)]
        if array.dtype in HALVES and place.dtype == "int32":
            found = [self._device.library.bitcast(x, "int16") for x in found]
        return views, found

    def load(self, array: Array, place: Place) -> None:
        if not (self._piece.is_span and place.register.name == array):
            self._device.copy(*self._pairs(array, place))

    def store(self, array: Array, place: Place) -> None:
        if not (self._piece.is_span and place.register.name == array):
            self._device.copy(*reversed(self._pairs(array, place)))

    def fused(self, unused: None, *args: Place | Operand) -> None:
        assert self._fused
        self._fused.call(*[[self._frame[arg]] if isinstance(arg, Place) else self._frame[arg] for arg in args])

    def block_max(self, unused: None, place: Place, out: Place) -> None:
        self._device.writer("block_max", self._schedule.precision)(self._unpadded(place), out=self._frame[out])

    def total(self, array: Array, place: Place) -> None:
        each, library = self._schedule.each, self._device.library
        if array in each.axis_totals:
            for terms, total in zip(*self._pairs(array, place), strict=True):
                total += library.add_along(terms, summed_axes(each.domain, array.varies, terms.ndim))
            return
        shares = self._shares[each.tensor_totals.index(array), self._arrangement.cells[self._number]]
        add_up = self._device.writer("sum" if self._piece.is_span else "block_sum", self._schedule.precision)
        add_up(self._unpadded(place), out=shares)

    def _unpadded(self, place: Place) -> Tensor:
        """With zeros in the padding, which holds whatever was there before."""
        if (padding := self._arrangement.padding(self._number)) is not None:
            self._device.clear(self._frame[place], padding)
        return self._frame[place]

    def _tensor_totals(self) -> dict[Array, np.ndarray]:
        """This is the run's one wait for the device. The shares are added in float64, which the device may lack."""
        owners, count = self._arrangement.owners, len(self._arrangement.layouts)
        shares = zip(self._schedule.each.tensor_totals, self._device.download(self._shares), strict=True)
        return {array: np.bincount(owners, some, count).astype(np.float64) for array, some in shares}


_OWN_STEPS: dict[str, Callable[..., None]] = {
    step.__name__: step for step in (_Run.load, _Run.store, _Run.fused, _Run.block_max, _Run.total)
}


def _inside(x: Tensor, box: Box) -> Tensor:
    """An axis of one is broadcast, and so serves every box."""
    return x[tuple(slice(None) if extent == 1 else cut for extent, cut in zip(x.shape, box, strict=True))]
