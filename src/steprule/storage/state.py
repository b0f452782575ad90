"""How a rule's slots are held: as floats, as bfloat16, or as 8-bit blocks."""

from collections.abc import Mapping

from steprule.rules import Slot
from steprule.storage.array import SMALLEST_NORMAL, Array, Stores, flush
from steprule.storage.blocks import Linear, Logarithmic
from steprule.storage.halves import pack, read_float
from steprule.storage.noise import Noise
from steprule.trace import TENSOR, Symbol, ratio, sqrt


class Floats:
    def __init__(self, array: Array) -> None:
        self.arrays: tuple[Array, ...] = (array,)

    def read(self) -> Symbol:
        return read_float(self.arrays[0])

    def write(self, value: Symbol, noise: Noise) -> Stores:
        (array,) = self.arrays
        if array.dtype in SMALLEST_NORMAL:
            return {array: flush(value, array.dtype)}
        # Rounding to nearest would freeze a moment that moves by less than half a bit each step.
        return {array: (pack(flush(value), array.dtype) + noise.bits(16)) >> 16}


def slot_format(slot: Slot, dtype: str) -> Floats | Linear | Logarithmic:
    if slot.kind == "scalar":
        return Floats(Array(slot.key, "float64", TENSOR))
    if dtype != "int8":
        return Floats(Array(slot.key, dtype))
    return Linear(slot.key) if slot.relative_to else Logarithmic(slot.key, signed=slot.kind == "signed")


class StateFormat:
    """All the slots of one tensor. `dtypes` is by slot name.

    8-bit state holds a square as its root, and a first moment as its quotient by that root. The quotient is what the
    step is made of, so however the root is rounded, the step cannot blow up.
    """

    def __init__(self, slots: Mapping[str, Slot], dtypes: Mapping[str, str]) -> None:
        self.slots = slots
        self.formats = {name: slot_format(slots[name], dtype) for name, dtype in dtypes.items()}
        self.arrays = tuple(array for held in self.formats.values() for array in held.arrays)

    def read(self, name: str) -> Symbol:
        held, slot = self.formats[name], self.slots[name]
        value = held.read()
        if isinstance(held, Floats):
            return value
        if slot.relative_to:
            reference = self.formats[slot.relative_to]
            if isinstance(reference, Floats):
                return value * self._root(slot.relative_to, reference.read())
            return value * reference.read()
        return value * value if slot.kind == "square" else value

    def write(self, values: Mapping[str, Symbol], noise: Noise) -> Stores:
        stores: Stores = {}
        for name, held in self.formats.items():
            value, reference = values[name], self.slots[name].relative_to
            if not isinstance(held, Floats):
                value = ratio(value, self._root(reference, values[reference])) if reference else self._root(name, value)
            stores |= held.write(value, noise)
        return stores

    def _root(self, name: str, value: Symbol) -> Symbol:
        return sqrt(value) if self.slots[name].kind == "square" else value
