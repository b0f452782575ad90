"""Turns a pass into steps that each write into a register. A register is used again once its value is dead."""

from collections import Counter
from collections.abc import Sequence, Set
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

from steprule.backends.arrays.rewriting import SCALED
from steprule.graph.leaves import INDEX, Array
from steprule.graph.passes import Pass
from steprule.graph.shapes import BLOCK
from steprule.graph.symbols import Symbol


class Register(NamedTuple):
    """Room for a number for each element or block of a piece.

    One that is named by an array is that array's *home*: in a span, it is the array's own memory.
    """

    name: int | Array
    is_block: bool


class Place(NamedTuple):
    register: Register
    dtype: str


class Operand(NamedTuple):
    """The scalar with this index: as a Python number, as `op` takes it at `position`, or as a column if it differs."""

    scalar: int
    form: Literal["number", "operand", "column"]
    dtype: str = ""
    op: str = ""
    position: int = 0


# What turns an element's place in its piece into its place in its tensor.
_INDEX_SHIFT = Operand(-1, "column", "int32", "arange")


class Step(NamedTuple):
    """Beside the library's operations, there are `load`, `store` and `total`, which name an `array`, and `fused`."""

    op: str
    args: tuple[Place | Operand, ...]
    out: Place | None
    array: Array | None = None


class Schedule:
    """`scalars` are those that the pass reads, of which the `differing` ones have a value for each tensor."""

    def __init__(self, each: Pass, precision: str, scalars: Sequence[Symbol], differing: Set[Symbol]) -> None:
        self.each, self.precision, self._differing = each, precision, differing
        self._scalars = {scalar: at for at, scalar in enumerate(scalars)}
        self.steps: list[Step] = []
        # These move only in a bundle, before and after the steps.
        self.loaded_homes: dict[Array, Place] = {}
        self.stored_homes: dict[Array, Place] = {}
        self._places: dict[Symbol, Place] = {}
        # How many more times the value in each register will be read.
        self._reads: Counter[Register] = Counter()
        self._wanted = self._wanted_homes()
        for symbol in each.body:
            self._compute(symbol)
        self._finish()
        in_steps = (arg for step in self.steps for arg in (*step.args, step.out))
        used = dict.fromkeys((*self.loaded_homes.values(), *self.stored_homes.values(), *in_steps))
        self.places = [place for place in used if isinstance(place, Place)]
        self.operands = [operand for operand in used if isinstance(operand, Operand)]
        self.homes = {place: name for place in self.places if isinstance(name := place.register.name, Array)}

    @cached_property
    def only_call(self) -> list[str | int] | None:
        """If the fused step is all there is to do, its arguments: the keys of arrays, and the indices of scalars."""
        if [step.op for step in self.steps] != ["fused"]:
            return None
        return [self.homes[arg].key if isinstance(arg, Place) else arg.scalar for arg in self.steps[0].args]

    def _home(self, array: Array) -> Place | None:
        """An array that needs no conversion and no broadcasting has one."""
        if array.dtype == self.precision and array not in self.each.broadcast:
            return Place(Register(array, array.varies is BLOCK), array.dtype)
        return None

    def _wanted_homes(self) -> dict[Symbol, Place]:
        """The values that are best formed in a home: what is stored there, and the sums that lead up to it."""
        wanted = {}
        for array, value in self.each.stores.items():
            home = self._home(array)
            while home and value.args and value.varies is array.varies and value.kind == "real":
                wanted[value], value = home, value.args[0]
                if self.each.readers[value] > 1:
                    break
        return wanted

    def _dtype(self, symbol: Symbol) -> str:
        return {"real": self.precision, "int": "int32", "bool": "bool"}[symbol.kind]

    def _compute(self, symbol: Symbol) -> None:
        op, dtype = symbol.op, self._dtype(symbol)
        args = tuple(self._argument(op, symbol.args, at) for at in range(len(symbol.args)))
        read = [arg for arg in args if isinstance(arg, Place)]
        self._reads.subtract(place.register for place in read)
        if op in ("fused", "updated") or (op in ("to_bits", "from_bits") and self.precision == "float32"):
            # These make no new array.
            place = Place(read[0].register, dtype)
            if op == "fused":
                self.steps.append(Step(op, args, None))
        elif isinstance(symbol.detail, Array):
            place = self._home(symbol.detail) or self._free_place(symbol, [])
            if isinstance(place.register.name, Array):
                self.loaded_homes[symbol.detail] = place
            else:
                self.steps.append(Step("load", (), place, symbol.detail))
        elif symbol is INDEX:
            place = self._free_place(symbol, [])
            self.steps += [
                Step("arange", (), place),
                Step("add", (place, _INDEX_SHIFT), place),
            ]
        else:
            place = self._free_place(symbol, read)
            self.steps.append(Step(op, args, place))
        self._places[symbol] = place
        self._reads[place.register] += self.each.readers[symbol]

    def _argument(self, op: str, args: tuple[Symbol, ...], at: int) -> Place | Operand:
        arg = args[at]
        if arg.varies:
            return self._places[arg]
        if op == "fused" or (op in SCALED.values() and at == len(args) - 1):
            return Operand(self._scalars[arg], "number")
        if arg in self._differing:
            return Operand(self._scalars[arg], "column", self._dtype(arg))
        return Operand(self._scalars[arg], "operand", self._dtype(arg), op, at)

    def _free_place(self, symbol: Symbol, read: list[Place]) -> Place:
        dtype, is_block = self._dtype(symbol), symbol.varies is BLOCK
        # An operation cannot write over an argument of another dtype.
        barred = {place.register for place in read if place.dtype != dtype}
        home = self._wanted.get(symbol)
        if home and not self._awaits_load(home) and not self._reads[home.register] and home.register not in barred:
            return home
        # Writing over an argument keeps the fewest arrays in the cache.
        own = [register for register, _ in read if isinstance(register.name, int) and register.is_block == is_block]
        for register in own:
            if not self._reads[register] and register not in barred:
                return Place(register, dtype)
        return Place(self._unused_register(is_block, barred), dtype)

    def _unused_register(self, is_block: bool, barred: Set[Register] = frozenset()) -> Register:
        registers = (Register(number, is_block) for number in count())
        return next(register for register in registers if not self._reads[register] and register not in barred)

    def _awaits_load(self, home: Place) -> bool:
        array = home.register.name
        return isinstance(array, Array) and array in self.each.loads and array.load() not in self._places

    def _finish(self) -> None:
        """What has not been formed in its home is written last, when every old value has been read."""
        last = []
        for array, value in self.each.stores.items():
            source, home = self._argument("copy", (value,), 0), self._home(array)
            if home:
                self.stored_homes[array] = home
            if source == home:
                continue
            source = self._in_buffer(source, array.varies is BLOCK)
            last.append(Step("copy", (source,), home) if home else Step("store", (source,), None, array))
        for array, value in self.each.totals.items():
            last.append(Step("total", (self._in_buffer(self._places[value], is_block=False),), None, array))
        self.steps += last

    def _in_buffer(self, source: Place | Operand, is_block: bool) -> Place:
        """A scalar is copied, and so is what lies in a home, which a store may be about to overwrite."""
        if isinstance(source, Place) and isinstance(source.register.name, int):
            return source
        place = Place(self._unused_register(is_block), source.dtype)
        self._reads[place.register] += 1
        self.steps.append(Step("copy", (source,), place))
        return place
