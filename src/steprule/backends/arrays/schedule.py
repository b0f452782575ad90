"""Turns a pass into steps that each write into a register. A register is used again once its value is dead."""

from collections import Counter
from collections.abc import Set
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

from steprule.backends.arrays.rewriting import SCALED
from steprule.graph.leaves import INDEX, Array
from steprule.graph.passes import Pass
from steprule.graph.shapes import BLOCK
from steprule.graph.symbols import Symbol, leaf

# What turns an element's place in its piece into its place in its tensor.
INDEX_SHIFT = leaf("index shift", kind="int")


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
    """A scalar, as a Python number, in the form that `op` takes at `position`, or as a column if it differs."""

    scalar: Symbol
    form: Literal["number", "operand", "column"]
    dtype: str = ""
    op: str = ""
    position: int = 0


class Step(NamedTuple):
    """Beside the library's operations, there are `load`, `store` and `total`, which name an `array`, and `fused`."""

    op: str
    args: tuple[Place | Operand, ...]
    out: Place | None
    array: Array | None = None


class Schedule:
    """`differing` are the scalars that have a value for each tensor."""

    def __init__(self, each: Pass, precision: str, differing: Set[Symbol]) -> None:
        self.each, self.precision, self._differing = each, precision, differing
        self.steps: list[Step] = []
        self._places: dict[Symbol, Place] = {}
        # How many more times the value in each register will be read.
        self._reads: Counter[Register] = Counter()
        self._wanted = self._wanted_homes()
        for symbol in each.body:
            self._compute(symbol)
        self._finish()
        used = {arg: None for step in self.steps for arg in (*step.args, step.out)}
        self.places = [place for place in used if isinstance(place, Place)]
        self.operands = [operand for operand in used if isinstance(operand, Operand)]
        self.homes = {place: name for place in self.places if isinstance(name := place.register.name, Array)}

    @cached_property
    def only_call(self) -> list[Array | Operand] | None:
        """The arguments of the fused step, if there is nothing else to do."""
        work = [step for step in self.steps if step.op not in ("load", "store")]
        if [step.op for step in work] != ["fused"] or len(self.homes) < len(self.places):
            return None
        return [self.homes[arg] if isinstance(arg, Place) else arg for arg in work[0].args]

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
            self.steps.append(Step("load", (), place, symbol.detail))
        elif symbol is INDEX:
            place = self._free_place(symbol, [])
            self.steps += [
                Step("arange", (), place),
                Step("add", (place, Operand(INDEX_SHIFT, "column", dtype)), place),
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
            return Operand(arg, "number")
        if arg in self._differing:
            return Operand(arg, "column", self._dtype(arg))
        return Operand(arg, "operand", self._dtype(arg), op, at)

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
        registers = (Register(number, is_block) for number in count())
        return Place(next(each for each in registers if not self._reads[each] and each not in barred), dtype)

    def _awaits_load(self, home: Place) -> bool:
        array = home.register.name
        return isinstance(array, Array) and array in self.each.loads and array.load() not in self._places

    def _finish(self) -> None:
        """Arrays without a home are written last, when every old value has been read."""
        stores = []
        for array, value in self.each.stores.items():
            source = self._argument("copy", (value,), 0)
            is_own = isinstance(source, Place) and (
                isinstance(source.register.name, int) or source == self._home(array)
            )
            if not is_own:
                # It is a scalar, or lies in a home that another store may be about to overwrite.
                place = self._free_place(leaf(array, array.varies, value.kind), [])
                self._reads[place.register] += 1
                self.steps.append(Step("copy", (source,), place))
                source = place
            stores.append(Step("store", (source,), None, array))
        self.steps += [Step("total", (self._places[value],), None, array) for array, value in self.each.totals.items()]
        self.steps += stores
