"""Prints a pass as Triton kernels, with the same division of work as on the CPU.

Totals use no atomic operation: each is added up by one program, in a fixed order.
"""

from collections.abc import Iterable, Iterator

from steprule.backends.chunks import COLUMNS, START, STOP, TABLE_ROW
from steprule.backends.triton.printer import Printer, indent, module_text
from steprule.backends.triton.tiles import Tile, tiles_for
from steprule.graph.leaves import INDEX, Array, Control, Setting
from steprule.graph.passes import Axis, Pass
from steprule.graph.shapes import BLOCK, Varies
from steprule.graph.symbols import Symbol, ordered
from steprule.program import Program
from steprule.storage.bits import HALVES, ITEM_BYTES
from steprule.storage.blocks import BLOCK_LENGTH
from steprule.table import GROUP, length_of, stride_of

TENSORS_PER_PROGRAM = 128
# A program that adds along an axis has this many totals, and takes this many terms of each at a time.
AXIS_TOTALS, _AXIS_TERMS = 32, 64
_SHARES_AT_ONCE = 256


class TritonSource:
    """The kernels of one pass. Those that it has no work for are left out.

    prepare: runs the head for each tensor, and leaves its scalars, and then `active`, in its row of `scalars`.
    sweep: runs the loop over one chunk, and leaves the chunk's share of each tensor total in `totals`.
    finish: adds one tensor's shares up into its scratch arrays.
    add_up_ROW and its like: run the loop for some of a tensor's rows, columns or matrices, and store their totals.
    """

    def __init__(self, program: Program, each: Pass) -> None:
        self._program, self._each, self._layout = program, each, program.table
        self._scratch_totals = [array for array in program.table.scratch_totals(each) if array in each.tensor_totals]
        self.sweeps = bool(each.stores or each.tensor_totals)
        self.finishes = bool(self._scratch_totals)
        self.axis_kernels = {array.varies: f"add_up_{array.varies.name}" for array in each.axis_totals}

    def text(self) -> str:
        kernels = {
            "prepare(table, settings, settings_width, control0, control1, control2, scalars, tensors)": self._prepare()
        }
        if self.sweeps:
            kernels["sweep(table, scalars, chunks, totals)"] = self._sweep()
        if self.finishes:
            kernels["finish(table, first_chunks, totals)"] = self._finish()
        for varies, name in self.axis_kernels.items():
            kernels[f"{name}(table, scalars, chunks)"] = self._add_up(varies)
        return module_text(kernels)

    def _prepare(self) -> Iterator[str]:
        each, printer = self._each, Printer("x", "float64", "[1]", {})

        def from_table(content: Array | str) -> str:
            return f"tl.load(row + {self._layout.column(content)}, mask=present)"

        def number(array: Array) -> str:
            return f"{from_table(array)}.to(tl.pointer_type(tl.float64))"

        def read(symbol: Symbol) -> str:
            match symbol.detail:
                case Array() as array:
                    return f"tl.load({number(array)}, mask=present)"
                case Setting() as setting:
                    return f"tl.load(group + {self._layout.settings.index(setting)}, mask=present)"
                case Control(at):
                    return f"tl.load(control{at} + tl.arange(0, 1))"
            return f"{from_table(symbol.detail)}.to({'tl.int32' if symbol.kind == 'int' else 'tl.float64'})"

        yield f"tensor = tl.program_id(0).to(tl.int64) * {TENSORS_PER_PROGRAM} + tl.arange(0, {TENSORS_PER_PROGRAM})"
        yield from self._find_rows()
        yield "present = tensor < tensors"
        if self._program.needs_grad(each):
            yield "present = present & (tl.load(row, mask=present, other=0) != 0)"
        yield f"group = settings + {from_table(GROUP)} * settings_width"
        yield from printer.assign(each.head, read)
        for array, value in each.counters.items():
            yield f"tl.store({number(array)}, {printer.name(value)}, mask=present)"
        for column, symbol in enumerate(each.scalars):
            pointer, dtype = self._scalar_cell(column)
            yield f"tl.store({pointer}, {printer.name(symbol)}.to({dtype}), mask=present)"
        active = f"(present & {printer.name(each.active)}).to(tl.int64)"
        yield f"tl.store(cells + {len(each.scalars)}, {active}, mask=tensor < tensors)"

    def _sweep(self) -> Iterator[str]:
        count = len(self._each.tensor_totals)
        yield from self._find_chunk()
        for at in range(count):
            yield f"total{at} = tl.zeros([], tl.float64)"
        yield from self._if_active(self._sweep_chunk())
        for at in range(count):
            yield f"tl.store(totals + tl.program_id(0) * {count} + {at}, total{at})"

    def _sweep_chunk(self) -> Iterator[str]:
        """Each loop takes what it can of the chunk, and leaves the rest to the next."""
        for tile in tiles_for(self._program, self._each):
            off_boundary = [f"({self._address(array)} & {size - 1})" for array, size in tile.wide.items()]
            has_work = f"first + {0 if tile.masked else tile.length - 1} < stop"
            yield f"if ({has_work}) & (({' | '.join(off_boundary) or 'first * 0'}) == 0):"
            yield from indent(self._loop(tile, has_work))

    def _loop(self, tile: Tile, has_work: str) -> Iterator[str]:
        totals, x = range(len(self._each.tensor_totals)), tile.name
        yield f"{x}_blocks = tl.arange(0, {tile.blocks})[:, None]"
        yield f"{x}_lanes = {x}_blocks * {BLOCK_LENGTH} + tl.arange(0, {BLOCK_LENGTH})[None, :]"
        for at in totals:
            yield f"{x}_total{at} = tl.zeros([{tile.blocks}, {BLOCK_LENGTH}], tl.{self._program.precision})"
        yield f"while {has_work}:"
        yield from indent(self._tile(tile))
        for at in totals:
            yield f"total{at} += tl.sum({x}_total{at}).to(tl.float64)"

    def _tile(self, tile: Tile) -> Iterator[str]:
        each, printer = self._each, self._body_printer(tile.name)
        lanes = f"{tile.name}_lanes"

        def read(symbol: Symbol) -> str:
            if symbol is INDEX:
                return f"first.to(tl.int32) + {lanes}"
            return _load(printer, symbol, *self._access(tile, symbol.detail))

        terms = [each.totals[array] for array in each.tensor_totals]
        yield f"left = {'(stop - first).to(tl.int32)' if tile.masked else tile.length}"
        yield f"inside = {lanes} < left"
        yield from printer.assign(_body_of([*each.stores.values(), *terms]), read)
        if any(array.varies is BLOCK for array in each.stores):
            # Every warp must have read a block's old scales before any warp replaces them.
            yield "tl.debug_barrier()"
        for array, value in each.stores.items():
            pointers, mask = self._access(tile, array)
            yield f"tl.store({pointers}, {printer.name(value)}.to({_stored_type(array)}){mask})"
        for at, term in enumerate(terms):
            yield f"{tile.name}_total{at} += tl.where(inside, {printer.name(term)}, 0.0)"
        yield f"first += {tile.length}"

    def _access(self, tile: Tile, array: Array) -> tuple[str, str]:
        """The pointers to an array's part of a tile, and the mask argument."""
        blocks, lanes = f"{tile.name}_blocks", f"{tile.name}_lanes"
        if array in self._each.broadcast:
            return self._pointers_at(array, f"(first + {lanes})"), ", mask=inside"
        first = f"first // {BLOCK_LENGTH}" if array.varies is BLOCK else "first"
        pointer = _pointer(f"{self._address(array)} + {first} * {ITEM_BYTES[array.dtype]}", array)
        if array.varies is BLOCK:
            return f"{pointer} + {blocks}", f", mask={blocks} * {BLOCK_LENGTH} < left" if tile.masked else ""
        if array in tile.wide:
            pointer = f"tl.multiple_of({pointer}, {tile.wide[array]})"
        return f"{pointer} + {lanes}", ", mask=inside" if tile.masked else ""

    def _finish(self) -> Iterator[str]:
        totals = self._each.tensor_totals
        yield "tensor = tl.program_id(0).to(tl.int64)"
        yield "stop = tl.load(first_chunks + tensor + 1)"
        for array in self._scratch_totals:
            yield "first = tl.load(first_chunks + tensor)"
            yield f"total = tl.zeros([{_SHARES_AT_ONCE}], tl.float64)"
            yield "while first < stop:"
            yield f"    chunk = first + tl.arange(0, {_SHARES_AT_ONCE})"
            yield f"    total += tl.load(totals + chunk * {len(totals)} + {totals.index(array)}, chunk < stop, 0.0)"
            yield f"    first += {_SHARES_AT_ONCE}"
            address = f"tl.load(table + tensor * {self._layout.width} + {self._layout.column(array)})"
            yield f"tl.store({_pointer(address, array)}, tl.sum(total))"

    def _add_up(self, varies: Varies) -> Iterator[str]:
        yield from self._find_chunk()
        yield from self._if_active(self._add_up_chunk(varies))

    def _add_up_chunk(self, varies: Varies) -> Iterator[str]:
        """The chunk counts totals, not terms."""
        each, printer = self._each, self._body_printer("x")
        terms = {array: each.totals[array] for array in each.axis_totals if array.varies is varies}
        length, stride = self._axis_names(Axis(each.domain, varies))

        def read(symbol: Symbol) -> str:
            if symbol is INDEX:
                return "index.to(tl.int32)"
            return _load(printer, symbol, self._pointers_at(symbol.detail, "index"), ", mask=inside")

        yield f"which = first + tl.arange(0, {AXIS_TOTALS})[:, None]"
        yield f"outer = which // {stride}"
        yield f"start = which + outer * ({length} - 1) * {stride}"
        for at in range(len(terms)):
            yield f"total{at} = tl.zeros([{AXIS_TOTALS}, {_AXIS_TERMS}], {printer.real})"
        yield "done = first * 0"
        yield f"while done < {length}:"
        yield f"    along = done + tl.arange(0, {_AXIS_TERMS})[None, :]"
        yield f"    index = start + along * {stride}"
        yield f"    inside = (which < stop) & (along < {length})"
        yield from indent(printer.assign(_body_of(terms.values()), read))
        for at, term in enumerate(terms.values()):
            yield f"    total{at} += tl.where(inside, {printer.name(term)}, 0.0)"
        yield f"    done += {_AXIS_TERMS}"
        for at, array in enumerate(terms):
            pointers = f"{_pointer(self._address(array), array)} + which"
            yield f"tl.store({pointers}, tl.sum(total{at}, axis=1, keep_dims=True), mask=which < stop)"

    def _find_rows(self) -> Iterator[str]:
        yield f"row = table + tensor * {self._layout.width}"
        yield f"cells = scalars + tensor * {len(self._each.scalars) + 1}"

    def _find_chunk(self) -> Iterator[str]:
        yield f"chunk = chunks + tl.program_id(0).to(tl.int64) * {len(COLUMNS)}"
        yield f"tensor = tl.load(chunk + {TABLE_ROW})"
        yield from self._find_rows()

    def _if_active(self, body: Iterable[str]) -> Iterator[str]:
        """`body` finds the chunk's ends, and the tensor's scalars and what it needs of its row, already loaded."""
        each = self._each
        lines = [f"first = tl.load(chunk + {START})", f"stop = tl.load(chunk + {STOP})"]
        axes = [each.axis_to(array) for array in (*each.broadcast, *each.axis_totals)]
        needed: list[Array | str] = [*each.loads, *each.stores, *each.axis_totals]
        needed += [*map(length_of, axes), *map(stride_of, axes)]
        for column in sorted(set(map(self._layout.column, needed))):
            lines.append(f"cell{column} = tl.load(row + {column})")
        for column, symbol in enumerate(each.scalars):
            as_bool = " != 0" if symbol.kind == "bool" else ""
            lines.append(f"scalar{column} = tl.load({self._scalar_cell(column)[0]}){as_bool}")
        yield f"if tl.load(cells + {len(each.scalars)}) != 0:"
        yield from indent([*lines, *body])

    def _body_printer(self, prefix: str) -> Printer:
        scalars = {symbol: f"scalar{column}" for column, symbol in enumerate(self._each.scalars)}
        return Printer(prefix, self._program.precision, "[1, 1]", scalars, self._program.variant.keeps_subnormals)

    def _scalar_cell(self, column: int) -> tuple[str, str]:
        dtype = f"tl.{self._program.precision}" if self._each.scalars[column].kind == "real" else "tl.int32"
        return f"(cells + {column}).to(tl.pointer_type({dtype}))", dtype

    def _address(self, array: Array) -> str:
        return f"cell{self._layout.column(array)}"

    def _axis_names(self, axis: Axis) -> tuple[str, str]:
        return f"cell{self._layout.column(length_of(axis))}", f"cell{self._layout.column(stride_of(axis))}"

    def _pointers_at(self, array: Array, index: str) -> str:
        """To the array's value for each of any turns of the loop."""
        if array.varies is BLOCK:
            index = f"{index} // {BLOCK_LENGTH}"
        elif array in self._each.broadcast:
            length, stride = self._axis_names(self._each.axis_to(array))
            # Its place is [outer, along, inner], and this drops `along` without a third division.
            line = f"({index} // {stride})"
            index = f"{index} - ({line} - {line} // {length}) * {stride}"
        return f"{_pointer(self._address(array), array)} + ({index})"


def _body_of(outputs: Iterable[Symbol]) -> list[Symbol]:
    return [symbol for symbol in ordered(outputs) if symbol.varies]


def _stored_type(array: Array) -> str:
    return "tl.int16" if array.dtype in HALVES else f"tl.{array.dtype}"


def _pointer(address: str, array: Array) -> str:
    return f"({address}).to(tl.pointer_type({_stored_type(array)}))"


def _load(printer: Printer, symbol: Symbol, pointers: str, mask: str) -> str:
    other = ", other=0" if mask else ""
    return f"tl.load({pointers}{mask}{other}).to({printer.real if symbol.kind == 'real' else 'tl.int32'})"
