"""Joins a rule and its storage into a program: the stages of passes that step one tensor.

This is the only place where a step is assembled.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from steprule.graph.calls import MatrixFunction, find_call, with_result
from steprule.graph.collapse import collapsed, collapsed_array
from steprule.graph.functions import maximum, minimum, where
from steprule.graph.leaves import GRAD_ADDRESS, Array, Control, Setting, Stores
from steprule.graph.passes import Pass, Stage, cut
from steprule.graph.reductions import as_totals, squares
from steprule.graph.shapes import ELEMENT, TENSOR
from steprule.graph.symbols import Symbol, Value, lift, ordered, unspread
from steprule.rules import Variant
from steprule.storage.average import AVERAGE_COUNT, AVERAGE_DECAY, AverageFormat
from steprule.storage.bits import EPSILON, precision_for
from steprule.storage.halves import nearest_float, read_float
from steprule.storage.noise import Noise
from steprule.storage.shortcuts import with_shortcuts
from steprule.storage.state import StateFormat
from steprule.storage.weights import WeightFormat
from steprule.table import TableLayout

# The gradients' factor, whether to act at all, and whether a window of accumulated gradients ends with this step.
CONTROLS = SCALE, GO, WINDOW_ENDS = tuple(Control(number).load() for number in range(3))

STEP = Array("step", "float64", TENSOR)
GRAD_COUNT = Array("grad_count", "float64", TENSOR)
# Clipping adds these up over all tensors.
GRAD_SQUARES = (Array("plain squares", "float64", TENSOR), Array("shrunk squares", "float64", TENSOR))


class Update(NamedTuple):
    """One tensor's new `weight` and `state`, by slot name, before they are encoded. `delta` is the weight's move."""

    weight: Symbol
    delta: Symbol
    state: dict[str, Symbol]


def trace_update(
    variant: Variant,
    weight: WeightFormat,
    state: StateFormat,
    g: Symbol,
    t: Symbol,
    resolution: Value,
    counts: bool = False,
) -> Update:
    """The rule's own update, with what every rule has around it: clipping by value, `maximize` and weight decay.

    `counts` says that `t` can tell the first step, in which the weight stands in for a slot that starts as its copy.
    """
    h, p, shrink = variant.hyperparameters(resolution), weight.read(), lift(0)

    def read(name: str) -> Symbol:
        # Other weights may have been loaded since the copy was made.
        is_copy = counts and variant.rule.state[name].kind == "copy"
        return where(t > 1, state.read(name), p) if is_copy else state.read(name)

    if h.max_grad_value is not None:
        g = minimum(maximum(g, -h.max_grad_value), h.max_grad_value)
    if h.maximize:
        g = -g
    if not variant.rule.applies_decay:
        if h.decoupled_weight_decay:
            shrink = lift(h.lr * h.weight_decay)
        else:
            g = g + h.weight_decay * p
    change, new_state = variant.trace(read, g, p, t, resolution)
    # This is not `p + delta`, in which an infinite weight would turn into NaN.
    return Update((1 - shrink) * p - change, _negated(unspread(change + shrink * p)), new_state)


def copies_weight(variant: Variant) -> bool:
    """Whether some slot starts as the weight."""
    return any(variant.rule.state[name].kind == "copy" for name in variant.switched_on)


def _negated(value: Symbol) -> Symbol:
    """Where it can, without another operation on the elements."""
    if value.op == "mul" and not value.args[0].varies:
        return -value.args[0] * value.args[1]
    return value.args[0] if value.op == "neg" else -value


class MatrixCall(NamedTuple):
    """`function` is applied to `array` in place, after the pass that stores it."""

    function: MatrixFunction
    array: Array


@dataclass(frozen=True)
class Program:
    """Everything that tensors must share to be stepped by the same kernels, and the passes that follow from it.

    A step runs `accumulation` if it accumulates, then `measurement` if it clips, and then the `update` stages.
    """

    variant: Variant
    weight_dtype: str
    grad_dtype: str
    state_dtype: str
    compact_remainder: bool = False
    accumulates: bool = False
    # Whether the device multiplies bfloat16 matrices in hardware.
    has_bfloat16: bool = False
    # Whether the last two axes have the length 1.
    is_collapsed: bool = False
    # Of the weight's moving average, or None if none is kept.
    average_dtype: str | None = None
    stochastic_weight: bool = False
    # Set on a program that stands in for one with compact state, whose rounding noise needs the count.
    keeps_counting: bool = False

    @cached_property
    def precision(self) -> str:
        """The dtype of the arithmetic on elements."""
        return precision_for(self.weight_dtype)

    @property
    def grad(self) -> Array:
        return Array("grad", self.grad_dtype)

    @property
    def grad_sum(self) -> Array:
        return Array("grad_sum", self.precision)

    @cached_property
    def weight(self) -> WeightFormat:
        return WeightFormat(self.weight_dtype, self.compact_remainder, self.stochastic_weight)

    @cached_property
    def state(self) -> StateFormat:
        dtypes = {name: self.dtype_of(name) for name in self.variant.slots}
        return StateFormat(self.variant.rule.state, dtypes, keeps_subnormals=self.variant.keeps_subnormals)

    def dtype_of(self, name: str) -> str:
        """How a slot is held, whether or not it is switched on."""
        slot = self.variant.rule.state[name]
        if not slot.may_be_compact or name in self.variant.slow:
            return self.precision
        is_delicate = not self.variant.delicate.isdisjoint((name, slot.relative_to))
        return "bfloat16" if is_delicate and self.state_dtype == "int8" else self.state_dtype

    @cached_property
    def average(self) -> AverageFormat | None:
        return AverageFormat(self.average_dtype) if self.average_dtype else None

    @cached_property
    def kept(self) -> tuple[Array, ...]:
        """The arrays that last from step to step, in the optimizer's state."""
        kept = [collapsed_array(array) if self.is_collapsed else array for array in self.state.arrays]
        if self.variant.keeps_step or self.keeps_counting or STEP.load() in self._nodes:
            kept.insert(0, STEP)
        if self.weight.remainder:
            kept.append(self.weight.remainder)
        if self.accumulates:
            kept += [self.grad_sum, GRAD_COUNT]
        if self.average:
            kept += [*self.average.arrays, AVERAGE_COUNT]
        return tuple(kept)

    @cached_property
    def scratch(self) -> tuple[Array, ...]:
        """The arrays that carry values from one stage of the update to a later one."""
        early = (array for stage in self.update[:-1] for each in stage for array in (*each.stores, *each.totals))
        return (*early, *([self.matrix_call.array] if self.matrix_call else []))

    @cached_property
    def matrix_call(self) -> MatrixCall | None:
        call = find_call(self._encoded.values())
        if call is None:
            return None
        narrow = self.has_bfloat16 and call.detail.allows_bfloat16 and self.precision == "float32"
        return MatrixCall(call.detail, Array("matrix", "bfloat16" if narrow else self.precision))

    @cached_property
    def hides_step(self) -> bool:
        """Whether the count is kept out of the user's state, where torch's SGD has none.

        SGD needs it only because dampening spares the first step. The planner can tell that step by the lack of a
        buffer, so it makes a private count, of 0 or 1, with each plan.
        """
        rounds_at_random = self.state_dtype != self.precision or self.compact_remainder or self.stochastic_weight
        plain = not (rounds_at_random or self.accumulates or self.average or copies_weight(self.variant))
        return plain and not self.variant.keeps_step and STEP in self.kept

    @property
    def has_seed(self) -> bool:
        """Whether the weight itself is rounded at random, so that each run needs noise of its own."""
        return self.stochastic_weight or (self.compact_remainder and not self.weight.visible.is_real)

    @cached_property
    def never_negative(self) -> set[Array]:
        """The arrays of plain state that hold squares or sizes."""
        slots = (self.variant.rule.state[name] for name in self.variant.slots)
        return {Array(slot.key, self.precision) for slot in slots if slot.kind in ("square", "magnitude")}

    @cached_property
    def uses_axes(self) -> bool:
        """Whether anything has a value for each row, column or matrix."""
        return self.table.domains != (ELEMENT,)

    @cached_property
    def is_elementwise(self) -> bool:
        """Whether an element's update needs nothing from the rest of its tensor, not even its size."""
        return not (self.scratch or self.uses_axes or self.table.extents)

    @cached_property
    def table(self) -> TableLayout:
        arrays = (self.grad, self.weight.visible, *self.kept, *self.scratch)
        passes = [each for stage in self.update for each in stage]
        return TableLayout.for_passes(arrays, (*self.variant.rule.number_leaves, AVERAGE_DECAY), passes)

    def needs_grad(self, each: Pass) -> bool:
        """A window's sum is applied whether or not its last batch gave this tensor a gradient."""
        if self.average and each is self.idle_averaging:
            return False
        return not self.accumulates or each is self.accumulation

    @cached_property
    def accumulation(self) -> Pass:
        count = GRAD_COUNT.load()
        total = where(count > 0, self.grad_sum.load(), 0) + SCALE * read_float(self.grad)
        return Pass(ELEMENT, GO != 0, {self.grad_sum: total, GRAD_COUNT: count + lift(GO != 0)}, {})

    @cached_property
    def measurement(self) -> Pass:
        totals = dict(zip(GRAD_SQUARES, squares(self._gradient, self.precision), strict=True))
        return Pass(ELEMENT, self._active, {}, totals)

    @cached_property
    def idle_averaging(self) -> Pass:
        """Advances the average of a tensor that the `update` leaves out. It must run before a window is emptied."""
        assert self.average
        gradients = GRAD_COUNT.load() if self.accumulates else GRAD_ADDRESS
        active = (GO != 0) & (gradients == 0)
        counter = {AVERAGE_COUNT: AVERAGE_COUNT.load() + lift(active)}
        return Pass(ELEMENT, active, self.average.advance(self.weight.read()) | counter, {})

    @cached_property
    def update(self) -> list[Stage]:
        stores = {STEP: STEP.load() + 1} if STEP in self.kept else {}
        stores |= self._encoded
        for array, value in stores.items():
            if array.varies is TENSOR:
                stores[array] = where(self._active, value, array.load())
        if self.accumulates:
            stores[GRAD_COUNT] = where(WINDOW_ENDS != 0, 0, GRAD_COUNT.load())
        call, call_input = find_call(stores.values()), {}
        if call is not None and self.matrix_call:
            array = self.matrix_call.array
            call_input[array] = nearest_float(call.args[0], array)
            stores = dict(zip(stores, with_result(stores.values(), call, read_float(array)), strict=True))
        return cut(stores, self._active, self.precision, call_input)

    @property
    def _gradient(self) -> Symbol:
        return read_float(self.grad_sum if self.accumulates else self.grad)

    @property
    def _active(self) -> Symbol:
        return (GO != 0) & (GRAD_COUNT.load() > 0) if self.accumulates else GO != 0

    @cached_property
    def _encoded(self) -> Stores:
        t = STEP.load() + 1
        resolution = max(self.state.resolution(self.state_dtype), EPSILON[self.precision])
        update = trace_update(self.variant, self.weight, self.state, SCALE * self._gradient, t, resolution, counts=True)
        noise = Noise(t)
        stores = self.state.write(update.state, noise) | self.weight.write(update.weight, noise)
        if self.average:
            stores |= self.average.advance(update.weight) | {AVERAGE_COUNT: AVERAGE_COUNT.load() + 1}
        values = list(stores.values())
        if self.state_dtype == "int8" and self.precision == "float32" and not self.variant.keeps_subnormals:
            values = with_shortcuts(values, {Setting("eps", 0).load()} if self.variant.has_positive_eps else set())
        stores = dict(zip(stores, as_totals(values, self.precision), strict=True))
        return collapsed(stores) if self.is_collapsed else stores

    @cached_property
    def _nodes(self) -> set[Symbol]:
        return set(ordered(self._encoded.values()))
