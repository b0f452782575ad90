"""Prints the kernel of a sweep. Each program finds its job, and runs that piece of one of the loops."""

from collections.abc import Iterable, Iterator

from steprule.backends.triton import jobs
from steprule.backends.triton.heads import scalar_cell
from steprule.backends.triton.jobs import ACROSS, ALONG, ChunkLoop, Loop, SumLoop
from steprule.backends.triton.printer import Printer, indent
from steprule.backends.triton.schedule import Schedule, Sweep
from steprule.backends.triton.tiles import Tile, tiles_for
from steprule.graph.leaves import INDEX, Array
from steprule.graph.passes import Axis
from steprule.graph.shapes import BLOCK, ROW
from steprule.graph.symbols import Symbol, ordered
from steprule.program import Program
from steprule.storage.bits import HALVES, ITEM_BYTES
from steprule.storage.blocks import BLOCK_LENGTH
from steprule.table import count_of, length_of, stride_of

PARAMETERS = "table, scalars, shares, jobs"
# Inside a loop, places on an axis are 32-bit numbers.
LONGEST_AXIS = 2**31


def sweep_lines(program: Program, schedule: Schedule, sweep: Sweep) -> Iterator[str]:
    yield f"job = jobs + tl.program_id(0).to(tl.int64) * {len(jobs.JOB_COLUMNS)}"
    yield f"tensor = tl.load(job + {jobs.TENSOR_ROW}).to(tl.int64)"
    yield f"piece = tl.load(job + {jobs.PIECE}).to(tl.int64)"
    yield f"row = table + tensor * {program.table.width}"
    yield f"cells = scalars + tensor * {schedule.cells}"
    loops = [
        _Chunks(program, schedule, loop) if isinstance(loop, ChunkLoop) else _Sums(program, schedule, loop)
        for loop in jobs.loops_of(sweep)
    ]
    if len(loops) == 1:
        yield from loops[0].lines()
        return
    yield f"loop = tl.load(job + {jobs.LOOP})"
    for number, loop in enumerate(loops):
        yield f"if loop == {number}:"
        yield from indent(loop.lines())


class _LoopText:
    """What the two kinds of loop share."""

    def __init__(self, program: Program, schedule: Schedule, loop: Loop) -> None:
        self._program, self._schedule, self._each = program, schedule, loop.each
        self._terms = {array: loop.each.totals[array] for array in loop.totals}
        self._axes = list(dict.fromkeys(map(loop.each.axis_to, loop.each.broadcast)))

    def _preamble(self, facts: Iterable[str]) -> Iterator[str]:
        """Loads all that the loop needs of its tensor at once, because a program waits for each round of loads."""
        each = self._each
        needed: list[Array | str] = [*each.loads, *each.stores, *facts]
        needed += [*map(length_of, self._axes), *map(stride_of, self._axes)]
        for column in sorted(set(map(self._program.table.column, needed))):
            yield f"cell{column} = tl.load(row + {column})"
        for at, symbol in enumerate(each.scalars):
            pointer, _ = scalar_cell(self._program, self._schedule, each, at)
            yield f"scalar{at} = tl.load({pointer}){' != 0' if symbol.kind == 'bool' else ''}"
        yield f"active = tl.load(cells + {self._schedule.first_cell[each]}) != 0"

    def _cell(self, content: Array | str) -> str:
        return f"cell{self._program.table.column(content)}"

    def _length_and_stride(self, axis: Axis) -> tuple[str, str]:
        return self._cell(length_of(axis)), self._cell(stride_of(axis))

    def _shares(self, array: Array) -> str:
        totals = self._schedule.totals
        return _pointer(f"tl.load(shares + (tensor * {len(totals)} + {totals.index(array)}) * 2)", array)

    def _printer(self, prefix: str) -> Printer:
        scalars = {symbol: f"scalar{at}" for at, symbol in enumerate(self._each.scalars)}
        return Printer(prefix, self._program.precision, "[1, 1]", scalars, self._program.variant.keeps_subnormals)


class _Chunks(_LoopText):
    """A chunk, in tiles. Each kind of tile takes what it can, and leaves the rest to the next."""

    def lines(self) -> Iterator[str]:
        count = count_of(self._each.domain)
        yield from self._preamble([count])
        for at in range(len(self._terms)):
            yield f"total{at} = tl.zeros([], tl.float64)"
        yield "if active:"
        yield f"    first = piece * {jobs.CHUNK_LENGTH}"
        yield f"    length = tl.minimum({self._cell(count)} - first, {jobs.CHUNK_LENGTH}).to(tl.int32)"
        yield "    done = length * 0"
        for at, axis in enumerate(self._axes):
            yield from indent(self._start_on(axis, at))
        for tile in tiles_for(self._program, self._each):
            yield from indent(self._loop(tile))
        for at, array in enumerate(self._terms):
            yield f"tl.store({self._shares(array)} + piece, total{at})"

    def _start_on(self, axis: Axis, at: int) -> Iterator[str]:
        """Where the chunk starts in [outer, along, inner]. Only this needs divisions of 64 bits."""
        length, stride = self._length_and_stride(axis)
        yield f"line{at} = first // {stride}"
        yield f"outer{at} = line{at} // {length}"
        yield f"along{at} = (line{at} - outer{at} * {length}).to(tl.uint32)"
        yield f"inner{at} = (first - line{at} * {stride}).to(tl.uint32)"

    def _loop(self, tile: Tile) -> Iterator[str]:
        misfits = [f"({self._cell(array)} & {size - 1})" for array, size in tile.wide.items()]
        for axis in self._axes if tile.within_rows else ():
            length, stride = self._length_and_stride(axis)
            last = tile.width - 1
            misfits.append(f"({stride} - 1) | ({length} & {last})" if axis.coarse is ROW else f"({stride} & {last})")
        has_work = f"done + {0 if tile.masked else tile.length - 1} < length"
        yield f"if ({has_work}) & (({' | '.join(misfits) or 'done * 0'}) == 0):"
        yield f"    blocks = tl.arange(0, {tile.blocks})[:, None]"
        yield f"    in_block = tl.arange(0, {tile.width})[None, :]"
        yield f"    lanes = blocks * {tile.width} + in_block"
        for at in range(len(self._terms)):
            yield f"    terms{at} = tl.zeros([{tile.blocks}, {tile.width}], tl.{self._program.precision})"
        yield f"    while {has_work}:"
        yield from indent(indent(self._tile(tile)))
        for at in range(len(self._terms)):
            yield f"    total{at} += tl.sum(terms{at}).to(tl.float64)"

    def _tile(self, tile: Tile) -> Iterator[str]:
        stores, printer = self._each.stores, self._printer("x")

        def read(symbol: Symbol) -> str:
            if symbol is INDEX:
                return "first.to(tl.int32) + done + lanes"
            return _load(printer, symbol, *self._access(tile, symbol.detail))

        yield f"left = {'length - done' if tile.masked else tile.length}"
        yield "inside = lanes < left"
        for at, axis in enumerate(self._axes):
            length, stride = (f"{name}.to(tl.uint32)" for name in self._length_and_stride(axis))
            lanes = f"blocks * {tile.width}" if tile.within_rows else "lanes"
            yield f"offset{at} = inner{at} + (done + {lanes}).to(tl.uint32)"
            yield f"lines{at} = offset{at} // {stride}"
            yield f"place{at} = offset{at} - (lines{at} - (along{at} + lines{at}) // {length}) * {stride}"
        yield from printer.assign(_body_of([*stores.values(), *self._terms.values()]), read)
        if any(array.varies is BLOCK for array in stores):
            # Every warp must have read a block's old scales before any warp replaces them.
            yield "tl.debug_barrier()"
        for array, value in stores.items():
            pointers, mask = self._access(tile, array)
            yield f"tl.store({pointers}, {printer.name(value)}.to({_stored_type(array)}){mask})"
        for at, term in enumerate(self._terms.values()):
            yield f"terms{at} += tl.where(inside, {printer.name(term)}, 0.0)"
        yield f"done += {tile.length}"

    def _access(self, tile: Tile, array: Array) -> tuple[str, str]:
        """The pointers to an array's part of a tile, and the mask argument."""
        address, mask = self._cell(array), ", mask=inside" if tile.masked else ""
        if array in self._each.broadcast:
            axis = self._each.axis_to(array)
            at = self._axes.index(axis)
            start = f"{address} + outer{at} * {self._cell(stride_of(axis))} * {ITEM_BYTES[array.dtype]}"
            pointers = f"{_pointer(start, array)} + place{at}.to(tl.int64)"
            if array in tile.wide:
                pointers = f"tl.multiple_of({pointers}, [{tile.wide[array]}, {tile.wide[array]}]) + in_block"
            return pointers, mask
        first = f"((first + done) >> {BLOCK_LENGTH.bit_length() - 1})" if array.varies is BLOCK else "(first + done)"
        pointer = _pointer(f"{address} + {first} * {ITEM_BYTES[array.dtype]}", array)
        if array.varies is BLOCK:
            return f"{pointer} + blocks", mask and f", mask=blocks * {BLOCK_LENGTH} < left"
        if array in tile.wide:
            pointer = f"tl.multiple_of({pointer}, {tile.wide[array]})"
        return f"{pointer} + lanes", mask


class _Sums(_LoopText):
    """One part of the terms of some totals. Threads lie along a tile's last axis."""

    def __init__(self, program: Program, schedule: Schedule, loop: SumLoop) -> None:
        super().__init__(program, schedule, loop)
        self._axis, self._shape = loop.axis, loop.shape

    def lines(self) -> Iterator[str]:
        yield from self._preamble([count_of(self._axis.coarse), length_of(self._axis), stride_of(self._axis)])
        yield "if active:"
        yield from indent(self._loop())

    def _loop(self) -> Iterator[str]:
        shape, count, printer = self._shape, self._cell(count_of(self._axis.coarse)), self._printer("x")
        length, stride = self._length_and_stride(self._axis)
        if shape is ALONG:
            stride, tile, summed, of_totals, of_terms = "1", [shape.totals, shape.terms], 1, "[:, None]", "[None, :]"
        else:
            tile, summed, of_totals, of_terms = [shape.terms, shape.totals], 0, "[None, :]", "[:, None]"
        yield f"part = tl.load(job + {jobs.PART}).to(tl.int64)"
        places = f"tl.arange(0, {shape.totals}){of_totals}"
        if shape is ACROSS:
            yield f"pieces = tl.cdiv({stride}, {shape.totals})"
            yield "outer = piece // pieces"
            yield f"which = outer * {stride} + (piece - outer * pieces) * {shape.totals} + {places}"
            yield f"wanted = which < (outer + 1) * {stride}"
        else:
            yield f"which = piece * {shape.totals} + {places}"
            yield f"outer = which // tl.maximum({stride}, 1)"
            yield f"wanted = which < {count}"
        yield f"start = which + outer * ({length} - 1) * {stride}"
        # A move along this axis is a fixed move in an array that lacks another axis, and none in one that lacks this.
        for at, axis in enumerate(self._axes):
            yield f"place{at} = {self._place_of('start', axis)}"
            yield f"move{at} = {self._place_of(stride, axis)}"
        for at in range(len(self._terms)):
            yield f"terms{at} = tl.zeros({tile}, {printer.real})"
        yield f"done = part * {shape.part}"
        yield f"stop = tl.minimum(done + {shape.part}, {length})"
        yield "while done < stop:"
        yield f"    along = done + tl.arange(0, {shape.terms}){of_terms}"
        yield f"    index = start + along * {stride}"
        yield "    inside = wanted & (along < stop)"
        yield from indent(printer.assign(_body_of(self._terms.values()), lambda symbol: self._read(printer, symbol)))
        for at, term in enumerate(self._terms.values()):
            yield f"    terms{at} += tl.where(inside, {printer.name(term)}, 0.0)"
        yield f"    done += {shape.terms}"
        for at, array in enumerate(self._terms):
            total = f"tl.sum(terms{at}, axis={summed}, keep_dims=True)"
            yield f"tl.store({self._shares(array)} + part * {count} + which, {total}, mask=wanted)"

    def _place_of(self, index: str, axis: Axis) -> str:
        """An index is [outer, along, inner] on the axis, and this drops `along`."""
        length, stride = (f"tl.maximum({name}, 1)" for name in self._length_and_stride(axis))
        return f"{index} - ({index} // {stride} - {index} // {stride} // {length}) * {stride}"

    def _read(self, printer: Printer, symbol: Symbol) -> str:
        if symbol is INDEX:
            return "index.to(tl.int32)"
        array, index = symbol.detail, "index"
        if array.varies is BLOCK:
            index = f"(index >> {BLOCK_LENGTH.bit_length() - 1})"
        elif array in self._each.broadcast:
            at = self._axes.index(self._each.axis_to(array))
            index = f"(place{at} + along * move{at})"
        return _load(printer, symbol, f"{_pointer(self._cell(array), array)} + {index}", ", mask=inside")


def _body_of(outputs: Iterable[Symbol]) -> list[Symbol]:
    return [symbol for symbol in ordered(outputs) if symbol.varies]


def _stored_type(array: Array) -> str:
    return "tl.int16" if array.dtype in HALVES else f"tl.{array.dtype}"


def _pointer(address: str, array: Array) -> str:
    return f"({address}).to(tl.pointer_type({_stored_type(array)}))"


def _load(printer: Printer, symbol: Symbol, pointers: str, mask: str) -> str:
    other = ", other=0" if mask else ""
    return f"tl.load({pointers}{mask}{other}).to({printer.real if symbol.kind == 'real' else 'tl.int32'})"
