"""Joins a rule and its storage into the programs that back ends run."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from steprule.rules import Recipe
from steprule.rules.step import trace_step
from steprule.storage.array import EPSILON, Array, Stores
from steprule.storage.halves import read_float
from steprule.storage.noise import INDEX, Noise
from steprule.storage.state import StateFormat
from steprule.storage.weights import WeightFormat
from steprule.trace import BLOCK, TENSOR, Symbol, leaf, lift, ordered, where

# What the caller decides for each run: the gradients' factor, whether to act, and whether a window of sums ends.
CONTROLS = SCALE, GO, DUE = tuple(leaf(("control", index)) for index in range(3))
STEP = Array("step", "float64", TENSOR)
GRAD_COUNT = Array("grad_count", "float64", TENSOR)


class Program:
    """What to do with one tensor. Its per-tensor part runs first, in float64, and its element part only if `active`.

    `arrays` gives the columns of the address table, and `settings` those of the settings table.
    `total`, if any, is summed over the elements.
    """

    def __init__(self, blueprint: "Blueprint", active: Symbol, stores: Stores, total: Symbol | None = None) -> None:
        self.precision, self.arrays, self.settings = blueprint.precision, blueprint.arrays, blueprint.settings
        self.active, self.total = active, total
        self.views = {blueprint.weight.visible: blueprint.view_axes} if blueprint.view_axes else {}
        self.counter_stores = {array: value for array, value in stores.items() if array.varies == TENSOR}
        self.stores = {array: value for array, value in stores.items() if array.varies != TENSOR}
        self.outputs = [*self.stores.values(), *([] if total is None else [total])]
        self.body, self.readers, self.scalars = element_part(self.outputs)
        self.head = ordered([active, *self.counter_stores.values(), *self.scalars])
        self.has_blocks = any(symbol.varies == BLOCK for symbol in self.body)
        # A window's sum is applied whether or not the last batch gave this tensor a gradient.
        self.needs_grad = not blueprint.accumulates or blueprint.grad_sum in stores
        self.needs_index = any(symbol is INDEX for symbol in self.body)
        # Symbols are interned, so equal keys mean equal code.
        symbols = (active, total, *stores.values())
        self.key = (
            self.precision,
            self.arrays,
            self.settings,
            blueprint.view_axes,
            tuple(stores),
            tuple(map(id, symbols)),
        )


def element_part(outputs: list[Symbol]) -> tuple[list[Symbol], Counter[Symbol], list[Symbol]]:
    """The nodes that vary within a tensor, how often each value is read there, and the per-tensor values read."""
    body = [symbol for symbol in ordered(outputs) if symbol.varies]
    readers = Counter([*(arg for symbol in body for arg in symbol.args), *outputs])
    return body, readers, [symbol for symbol in readers if not symbol.varies and symbol.op != "constant"]


def precision_for(weight_dtype: str) -> str:
    return "float64" if weight_dtype == "float64" else "float32"


def setting_columns(numbers: dict[str, int | None]) -> tuple[tuple[str, str, int], ...]:
    return tuple(("setting", name, index) for name, length in numbers.items() for index in range(length or 1))


@dataclass(frozen=True)
class Blueprint:
    """Everything that tensors must share to be stepped by one kernel."""

    recipe: Recipe
    weight_dtype: str
    grad_dtype: str
    state_dtype: str
    compact_remainder: bool = False
    accumulates: bool = False
    # The extent and stride of each axis, for a view that the CPU kernel must gather element by element.
    view_axes: tuple[tuple[int, int], ...] = ()

    @property
    def precision(self) -> str:
        return precision_for(self.weight_dtype)

    @property
    def settings(self) -> tuple[tuple[str, str, int], ...]:
        return setting_columns(self.recipe.rule.numbers)

    @property
    def grad(self) -> Array:
        return Array("grad", self.grad_dtype)

    @property
    def grad_sum(self) -> Array:
        return Array("grad_sum", self.precision)

    @cached_property
    def weight(self) -> WeightFormat:
        return WeightFormat(self.weight_dtype, self.compact_remainder)

    @cached_property
    def state(self) -> StateFormat:
        return StateFormat(self.recipe.rule.state, dict.fromkeys(self.recipe.slots, self.state_dtype))

    @cached_property
    def kept(self) -> tuple[Array, ...]:
        """The arrays that last from step to step."""
        counts = self.recipe.rule.keeps_step or any(symbol is STEP.load() for symbol in ordered(self._new.values()))
        return (
            *([STEP] if counts else []),
            *self.state.arrays,
            *([self.weight.remainder] if self.weight.remainder else []),
            *([self.grad_sum, GRAD_COUNT] if self.accumulates else []),
        )

    @property
    def hides_step(self) -> bool:
        """Whether the count says only that the buffers are new, which torch's SGD does not show in its state."""
        plain = self.state_dtype == self.precision and not self.compact_remainder and not self.accumulates
        return plain and not self.recipe.rule.keeps_step and STEP in self.kept

    @cached_property
    def arrays(self) -> tuple[Array, ...]:
        return (self.grad, self.weight.visible, *self.kept)

    @cached_property
    def update(self) -> Program:
        stores = {STEP: STEP.load() + 1} if STEP in self.kept else {}
        stores |= self._new
        for array, value in stores.items():
            if array.varies == TENSOR:
                stores[array] = where(self._active, value, array.load())
        if self.accumulates:
            stores[GRAD_COUNT] = where(DUE != 0, 0, GRAD_COUNT.load())
        return Program(self, self._active, stores)

    @cached_property
    def sum_of_squares(self) -> Program:
        unscaled = SCALE * self._gradient
        return Program(self, self._active, {}, total=unscaled * unscaled)

    @cached_property
    def accumulate(self) -> Program:
        count = GRAD_COUNT.load()
        total = where(count > 0, self.grad_sum.load(), 0) + SCALE * read_float(self.grad)
        return Program(self, GO != 0, {self.grad_sum: total, GRAD_COUNT: count + lift(GO != 0)})

    @property
    def _gradient(self) -> Symbol:
        return read_float(self.grad_sum if self.accumulates else self.grad)

    @property
    def _active(self) -> Symbol:
        return (GO != 0) & (GRAD_COUNT.load() > 0) if self.accumulates else GO != 0

    @cached_property
    def _new(self) -> Stores:
        t, p = STEP.load() + 1, self.weight.read()
        resolution = max(EPSILON[self.state_dtype], EPSILON[self.precision])
        step = trace_step(self.recipe, self.state.read, SCALE * self._gradient, p, t, resolution)
        noise = Noise(t)
        return self.state.write(step.state, noise) | self.weight.write((1 - step.shrink) * p - step.change, noise)
