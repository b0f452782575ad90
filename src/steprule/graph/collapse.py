"""Simplifies a graph for a tensor whose matrices are 1 by 1, such as the kernel of a pointwise convolution.

Each of its rows, columns and matrices is one element. So it needs no sums over them, and no scratch of its own size.
"""

from steprule.graph.leaves import Array, Stores
from steprule.graph.shapes import COLUMN, ELEMENT, MATRIX, ROW
from steprule.graph.symbols import Symbol, node, ordered

_ONE_ELEMENT = (MATRIX, ROW, COLUMN)


def collapsed_array(array: Array) -> Array:
    return Array(array.key, array.dtype, ELEMENT) if array.varies in _ONE_ELEMENT else array


def collapsed(stores: Stores) -> Stores:
    """For a graph whose only reduction is `total`."""
    new: dict[Symbol, Symbol] = {}
    for symbol in ordered(stores.values()):
        args = tuple(new[arg] for arg in symbol.args)
        if symbol.varies not in _ONE_ELEMENT:
            new[symbol] = node(symbol.op, args, symbol.kind, symbol.varies, symbol.detail)
        elif symbol.op == "total":
            new[symbol] = args[0]
        elif symbol.op == "leaf":
            new[symbol] = collapsed_array(symbol.detail).load()
        else:
            new[symbol] = node(symbol.op, args, symbol.kind, ELEMENT, symbol.detail)
    return {collapsed_array(array): new[value] for array, value in stores.items()}
