"""What a graph reads: arrays, settings, the engine's decisions, and facts about the tensor."""

from typing import NamedTuple

from steprule.graph.shapes import ACROSS, DOWN, ELEMENT, LEADING, Varies
from steprule.graph.symbols import Symbol, leaf


class Array(NamedTuple):
    """An array of one tensor's: its weight, its gradient, a piece of its state, or scratch memory between passes."""

    key: str
    dtype: str
    varies: Varies = ELEMENT

    @property
    def is_real(self) -> bool:
        """16-bit floats are loaded as integers, so that every back end converts them alike."""
        return self.dtype in ("float32", "float64")

    def load(self) -> Symbol:
        return leaf(self, self.varies, "real" if self.is_real else "int")


# The new value of each array.
Stores = dict[Array, Symbol]


class Setting(NamedTuple):
    """A number of the tensor's group. `part` counts within a tuple such as `betas`."""

    name: str
    part: int = 0

    def load(self) -> Symbol:
        return leaf(self)


class Control(NamedTuple):
    """A number that the engine decides during a step, for all tensors alike."""

    number: int

    def load(self) -> Symbol:
        return leaf(self)


# An element's place in memory order, and the tensor's place in the optimizer.
INDEX = leaf("index", ELEMENT, "int")
POSITION = leaf("position", kind="int")
# The address of the tensor's gradient, or 0 if it has none.
GRAD_ADDRESS = leaf("gradient address")
# By direction. They are the whole tensor's, even where this process holds only a shard.
EXTENTS = {LEADING: leaf("matrices"), DOWN: leaf("rows"), ACROSS: leaf("columns")}
