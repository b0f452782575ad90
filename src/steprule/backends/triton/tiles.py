"""How a kernel's loops cut a chunk into tiles, and how many bytes a thread moves at a time."""

from typing import NamedTuple

from steprule.graph.leaves import Array
from steprule.graph.passes import Pass
from steprule.graph.shapes import COLUMN, ELEMENT
from steprule.program import Program
from steprule.storage.bits import ITEM_BYTES
from steprule.storage.blocks import BLOCK_LENGTH

THREADS = 128
_WIDEST_ACCESS = 16
# Most layers' widths are multiples of this.
_NARROW_BLOCK = 32


class Tile(NamedTuple):
    """`wide` has the bytes in one access to an array, whose address must be a multiple of them.

    `within_rows`: each block lies in one row, so it has one value of each row array, and a run of each column array.
    """

    name: str
    blocks: int
    wide: dict[Array, int]
    masked: bool = False
    within_rows: bool = False
    width: int = BLOCK_LENGTH

    @property
    def length(self) -> int:
        return self.blocks * self.width


def tiles_for(program: Program, each: Pass) -> list[Tile]:
    """From the quickest to the one that takes anything."""
    arrays = [array for array in (*each.loads, *each.stores) if array.varies is each.domain]
    if each.has_blocks:
        # Each thread repeats its block's own arithmetic, so it takes many neighbours. 16 need twice the registers.
        neighbours = elements = 8
    else:
        # With the same neighbours in every array, threads pass nothing to each other and need no barrier.
        neighbours = _WIDEST_ACCESS // ITEM_BYTES[program.precision]
        elements = 2 * neighbours
    blocks = elements * THREADS // BLOCK_LENGTH
    wide = {array: min(neighbours * ITEM_BYTES[array.dtype], _WIDEST_ACCESS) for array in arrays}
    tiles = [Tile("aligned", blocks, wide)]
    if each.broadcast and each.domain is ELEMENT:
        columns = {array: _WIDEST_ACCESS for array in each.broadcast if array.varies is COLUMN}
        width = BLOCK_LENGTH if each.has_blocks else _NARROW_BLOCK
        tiles.insert(0, Tile("rows", elements * THREADS // width, wide | columns, within_rows=True, width=width))
    # Users' arrays may start anywhere: gradients in a DDP bucket, and weights in a flat buffer. Their
    # narrow accesses need more registers, so a thread takes fewer elements. It never takes as few as in the last
    # tile, because two tiles of one shape would share a layout, at the cost of barriers.
    for name, array in (("loose_grad", program.grad), ("loose_weight", program.weight.visible)):
        if array in wide and len(wide) > 1:
            wide = {other: size for other, size in wide.items() if other != array}
            tiles.append(Tile(name, max(neighbours, 4) * THREADS // BLOCK_LENGTH, wide))
    return [*tiles, Tile("rest", 2 * THREADS // BLOCK_LENGTH, {}, masked=True)]
