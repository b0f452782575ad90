"""Prints a program as two Triton kernels, with the same division of work as on the CPU."""

from collections.abc import Callable, Iterator

from steprule.kernels.chunks import COLUMNS, START, STOP
from steprule.kernels.program import Program
from steprule.storage.array import ITEM_BYTES, Array
from steprule.storage.blocks import BLOCK_LENGTH
from steprule.storage.noise import INDEX, POSITION
from steprule.trace import BLOCK, ELEMENT, Symbol

ROWS_PER_PROGRAM = 128
# With four warps, each thread has 16 elements, so even an 8-bit array moves 16 bytes at a time.
TILE_BLOCKS = 16
TILE_LENGTH = TILE_BLOCKS * BLOCK_LENGTH

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in {**_SIGNS, "lt": "<", "le": "<=", "eq": "==", "ne": "!="}.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "sqrt", "exp", "log")},
    **{op: f"tl.{op}({{0}}, {{1}}, propagate_nan=tl.PropagateNan.ALL)" for op in ("maximum", "minimum")},
    "neg": "-{0}",
    # Triton's interpreter has no pow. An exponent that is not a small whole number needs a base of zero or more.
    "pow": "tl.where({1} == 0, 1.0, tl.exp({1} * tl.log({0})))",
    "where": "tl.where({0}, {1}, {2})",
    "ratio": "tl.where({1} == 0, 0.0, {0} / {1})",
    "flush": "tl.where(tl.abs({0}) < {1}, 0.0, {0})",
    "to_int": "{0}.to(tl.int32)",
    "to_real": "{0}.to({real})",
    "to_bits": "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True).to({real})",
    "block_max": "tl.max(tl.where(inside, {0}, 0), axis=1, keep_dims=True)",
}


def triton_source(program: Program) -> str:
    lines = ["import triton", "import triton.language as tl"]
    for header, body in (
        ("prepare(table, settings, controls, scalars, rows)", _prepare(program)),
        ("sweep(table, scalars, chunks, totals)", _sweep(program)),
    ):
        lines += ["", "", "@triton.jit", f"def {header}:", *_indent(body)]
    return "\n".join(lines) + "\n"


def _indent(lines: Iterator[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _stored_type(array: Array) -> str:
    return "tl.int16" if array.dtype in ("bfloat16", "float16") else f"tl.{array.dtype}"


class _Printer:
    def __init__(self, prefix: str, real: str, shape: str, names: dict[Symbol, str] | None = None) -> None:
        self.prefix, self.real, self.shape, self.names = prefix, real, shape, dict(names or {})

    def name(self, symbol: Symbol) -> str:
        if symbol.op != "constant":
            return self.names[symbol]
        # A bare literal would be rounded to float32.
        dtype = {"real": self.real, "int": "tl.int32", "bool": "tl.int1"}[symbol.kind]
        literal = f'float("{symbol.detail}")' if symbol.kind == "real" else symbol.detail
        return f"tl.full({self.shape}, {literal}, {dtype})"

    def assign(self, symbols: list[Symbol], read: Callable[[Symbol], str]) -> Iterator[str]:
        for symbol in symbols:
            if symbol.op == "leaf":
                text = read(symbol)
            elif symbol.op != "constant":
                text = _FORMS[symbol.op].format(*map(self.name, symbol.args), real=self.real)
            else:
                continue
            self.names[symbol] = f"{self.prefix}{len(self.names)}"
            yield f"{self.names[symbol]} = {text}"


def _scalar_cell(program: Program, column: int) -> tuple[str, str]:
    dtype = f"tl.{program.precision}" if program.scalars[column].kind == "real" else "tl.int32"
    return f"(cells + {column}).to(tl.pointer_type({dtype}))", dtype


def _prepare(program: Program) -> Iterator[str]:
    printer, width = _Printer("x", "tl.float64", "[1]"), len(program.arrays)

    def counter(array: Array) -> str:
        return f"tl.load(addresses + {program.arrays.index(array)}, mask=present).to(tl.pointer_type(tl.float64))"

    def read(symbol: Symbol) -> str:
        if symbol is POSITION:
            return f"tl.load(addresses + {width}, mask=present).to(tl.int32)"
        if isinstance(symbol.detail, Array):
            return f"tl.load({counter(symbol.detail)}, mask=present)"
        if symbol.detail[0] == "control":
            return f"tl.load(controls + {symbol.detail[1]} + tl.arange(0, 1))"
        return f"tl.load(group + {program.settings.index(symbol.detail)}, mask=present)"

    yield f"row = tl.program_id(0).to(tl.int64) * {ROWS_PER_PROGRAM} + tl.arange(0, {ROWS_PER_PROGRAM})"
    yield f"addresses = table + row * {width + 2}"
    yield f"cells = scalars + row * {len(program.scalars) + 1}"
    yield "present = row < rows"
    if program.needs_grad:
        yield "present = present & (tl.load(addresses, mask=present, other=0) != 0)"
    yield f"group = settings + tl.load(addresses + {width + 1}, mask=present) * {len(program.settings)}"
    yield from printer.assign(program.head, read)
    for array, value in program.counter_stores.items():
        yield f"tl.store({counter(array)}, {printer.name(value)}, mask=present)"
    for column, symbol in enumerate(program.scalars):
        pointer, dtype = _scalar_cell(program, column)
        yield f"tl.store({pointer}, {printer.name(symbol)}.to({dtype}), mask=present)"
    active = f"(present & {printer.name(program.active)}).to(tl.int64)"
    yield f"tl.store(cells + {len(program.scalars)}, {active}, mask=row < rows)"


def _sweep(program: Program) -> Iterator[str]:
    yield f"chunk = chunks + tl.program_id(0).to(tl.int64) * {len(COLUMNS)}"
    yield "row = tl.load(chunk)"
    yield f"cells = scalars + row * {len(program.scalars) + 1}"
    if program.total is not None:
        yield f"total = tl.zeros([{TILE_BLOCKS}, {BLOCK_LENGTH}], tl.{program.precision})"
    yield f"if tl.load(cells + {len(program.scalars)}) != 0:"
    yield from _indent(_active_chunk(program))
    if program.total is not None:
        yield "tl.store(totals + tl.program_id(0), tl.sum(total).to(tl.float64))"


def _active_chunk(program: Program) -> Iterator[str]:
    loaded = [symbol.detail for symbol in program.body if isinstance(symbol.detail, Array)]
    columns = {array: program.arrays.index(array) for array in (*loaded, *program.stores)}
    yield f"first = tl.load(chunk + {START})"
    yield f"stop = tl.load(chunk + {STOP})"
    yield f"blocks = tl.arange(0, {TILE_BLOCKS})[:, None]"
    yield f"lanes = blocks * {BLOCK_LENGTH} + tl.arange(0, {BLOCK_LENGTH})[None, :]"
    for column in columns.values():
        yield f"address{column} = tl.load(table + row * {len(program.arrays) + 2} + {column})"
    for column, symbol in enumerate(program.scalars):
        yield f"scalar{column} = tl.load({_scalar_cell(program, column)[0]}){' != 0' * (symbol.kind == 'bool')}"
    wide = " | ".join(f"address{column}" for array, column in columns.items() if array.varies == ELEMENT)
    yield f"wide_stop = tl.where((({wide}) & 15) == 0, stop - {TILE_LENGTH - 1}, first)"
    for masked, end in ((False, "wide_stop"), (True, "stop")):
        yield f"while first < {end}:"
        yield from _indent(_tile(program, columns, masked))


def _tile(program: Program, columns: dict[Array, int], masked: bool) -> Iterator[str]:
    scalars = {symbol: f"scalar{column}" for column, symbol in enumerate(program.scalars)}
    printer = _Printer("y" if masked else "x", f"tl.{program.precision}", "[1, 1]", scalars)

    def access(array: Array) -> tuple[str, str]:
        first = f"first // {BLOCK_LENGTH}" if array.varies == BLOCK else "first"
        address = f"address{columns[array]} + {first} * {ITEM_BYTES[array.dtype]}"
        pointer = f"({address}).to(tl.pointer_type({_stored_type(array)}))"
        if array.varies == BLOCK:
            return f"{pointer} + blocks", f", mask=blocks * {BLOCK_LENGTH} < stop - first" * masked
        return (f"{pointer} + lanes", ", mask=inside") if masked else (f"tl.multiple_of({pointer}, 16) + lanes", "")

    def read(symbol: Symbol) -> str:
        if symbol is INDEX:
            return "first.to(tl.int32) + lanes"
        pointer, mask = access(symbol.detail)
        dtype = printer.real if symbol.kind == "real" else "tl.int32"
        return f"tl.load({pointer}{mask}{', other=0' * masked}).to({dtype})"

    yield f"inside = lanes < {'stop - first' if masked else TILE_LENGTH}"
    yield from printer.assign(program.body, read)
    if program.has_blocks:
        # Every warp must have read a block's old scales before any warp replaces them.
        yield "tl.debug_barrier()"
    for array, value in program.stores.items():
        pointer, mask = access(array)
        yield f"tl.store({pointer}, {printer.name(value)}.to({_stored_type(array)}){mask})"
    if program.total is not None:
        yield f"total += {printer.name(program.total)}"
    yield f"first += {TILE_LENGTH}"
