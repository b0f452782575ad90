"""How a rule's slots are held: as floats, as bfloat16, or as 8-bit blocks."""

from collections.abc import Mapping, Set

from steprule.graph.functions import maximum, minimum, sqrt, where
from steprule.graph.leaves import INDEX, Array, Stores
from steprule.graph.shapes import TENSOR
from steprule.graph.symbols import Symbol, ordered
from steprule.rules import Slot
from steprule.storage.bits import EPSILON, flush, from_bits, to_bits
from steprule.storage.blocks import OCTAVE, Linear, SignedLogarithmic, UnsignedLogarithmic, size_bits
from steprule.storage.halves import read_float, round_at_random
from steprule.storage.noise import Noise


class Floats:
    def __init__(self, array: Array, keeps_subnormals: bool) -> None:
        self._keeps_subnormals = keeps_subnormals
        self.arrays: tuple[Array, ...] = (array,)

    def read(self) -> Symbol:
        return read_float(self.arrays[0])

    def write(self, value: Symbol, noise: Noise) -> Stores:
        (array,) = self.arrays
        if not self._keeps_subnormals:
            value = flush(value, array.dtype if array.is_real else "float32")
        if array.is_real:
            return {array: value}
        # Rounding to nearest would freeze a moment that moves by less than half a bit each step.
        return {array: round_at_random(value, array.dtype, noise)}


Format = Floats | Linear | SignedLogarithmic | UnsignedLogarithmic


def slot_format(slot: Slot, dtype: str, precise: bool, keeps_subnormals: bool) -> Format:
    if slot.kind == "scalar":
        return Floats(Array(slot.key, "float64", TENSOR), keeps_subnormals)
    if dtype != "int8":
        wide_enough = "float32" if precise and dtype == "bfloat16" else dtype
        return Floats(Array(slot.key, wide_enough, slot.varies), keeps_subnormals)
    if slot.relative_to:
        return Linear(slot.key, fine=precise)
    if slot.kind == "signed":
        return SignedLogarithmic(slot.key)
    # A running maximum would keep every rounding upwards, and be rounded again until it had one.
    return UnsignedLogarithmic(slot.key, slot.kind == "square", fine=precise, nearest=bool(slot.maximum_of))


class StateFormat:
    """All the slots of one tensor. `dtypes` is by slot name.

    8-bit state holds a square as its root, and a first moment as its quotient by that root. The quotient is what the
    step is made of, so however the root is rounded, the step cannot blow up.

    A running maximum would record the peaks of another slot's rounding noise, and a difference of two slots may be
    smaller than that noise. So such slots get more bits. They are the `precise` ones, which by default follow from the
    slots that are present.
    """

    def __init__(
        self,
        slots: Mapping[str, Slot],
        dtypes: Mapping[str, str],
        precise: Set[str] | None = None,
        keeps_subnormals: bool = False,
    ) -> None:
        self.slots = slots
        self._cancelling = {each for name in dtypes if (other := slots[name].cancels) for each in (name, other)}
        if precise is None:
            precise = self._cancelling | {source for name in dtypes if (source := slots[name].maximum_of)}
        self.precise = precise
        self.formats = {
            name: slot_format(slots[name], dtype, name in precise, keeps_subnormals) for name, dtype in dtypes.items()
        }
        self.arrays = tuple(array for held in self.formats.values() for array in held.arrays)

    def resolution(self, dtype: str) -> float:
        """The relative rounding error of state of this dtype: of the slots that cancel, if there are any."""
        if not self._cancelling:
            return EPSILON[dtype]
        return EPSILON[dtype] / 256 if dtype == "int8" else min(EPSILON[dtype], EPSILON["float32"])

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
        coded = [name for name, held in self.formats.items() if not isinstance(held, Floats)]
        quotients = {name: reference for name in coded if (reference := self.slots[name].relative_to)}
        stored = {**values, **{name: self._root(name, _by_element(values[name])) for name in coded}}
        # A root that is made from its moment, as a variance is, cannot be left behind by it.
        centered = {name for name, reference in quotients.items() if _uses(values[reference], self.read(name))}
        for name, reference in quotients.items():
            root, old_root = stored[reference], self.formats[reference].read()
            if name not in centered and not _uses(root, old_root):
                # State that is being converted has no past to tell by, so it gets a loose bound.
                stored[reference] = _at_least(root, size_bits(values[name]) - 8 * OCTAVE)
            elif name not in centered and not self.slots[name].delicate_when:
                stored[reference] = _keep_up(root, old_root, values[name])
        for name, reference in quotients.items():
            root, held = stored[reference], self.formats[reference]
            if name in centered and isinstance(held, UnsignedLogarithmic):
                # Otherwise the root's rounding would shake the moment, and be counted as variance.
                root = held.rounded(root, noise)
            stored[name] = values[name] / root
        stores: Stores = {}
        for name, held in self.formats.items():
            stores |= held.write(stored[name], noise)
        return stores

    def _root(self, name: str, value: Symbol) -> Symbol:
        return sqrt(value) if self.slots[name].kind == "square" else value


def _by_element(value: Symbol) -> Symbol:
    """A block's scales are taken from its elements, even where a rule gives one number for them all."""
    return value if value.varies else where(INDEX == INDEX, value, 0)


def _uses(value: Symbol, source: Symbol) -> bool:
    return any(symbol is source for symbol in ordered([value]))


def _keep_up(root: Symbol, old_root: Symbol, moment: Symbol) -> Symbol:
    """The root, held back from falling far below the moment that it divides.

    Where the root decays faster, one element's quotient would grow without bound and take its block's scale along.
    A moment with `delicate_when` does not need this, because under such settings it is not stored as a quotient.
    """
    # It stops at half the moment, but is never raised: a fresh gradient may rightly give a larger quotient.
    return _at_least(root, minimum(to_bits(old_root), size_bits(moment) - OCTAVE))


def _at_least(root: Symbol, lowest_bits: Symbol) -> Symbol:
    return from_bits(maximum(size_bits(root), lowest_bits))
