"""Prints the kernel that runs some passes' heads for each tensor, and leaves their results in its row of `scalars`."""

from collections.abc import Iterator

from steprule.backends.triton.printer import Printer, add_up
from steprule.backends.triton.schedule import Schedule, numbers_read_by
from steprule.backends.triton.tiles import THREADS
from steprule.graph.leaves import Array, Control, Setting
from steprule.graph.passes import Pass
from steprule.graph.symbols import Symbol, ordered
from steprule.program import Program
from steprule.table import GROUP

PARAMETERS = "table, settings, settings_width, control0, control1, control2, scalars, shares, tensors"


class Heads:
    def __init__(self, program: Program, schedule: Schedule, passes: list[Pass]) -> None:
        self._program, self._schedule, self._passes = program, schedule, passes
        self._totals = [array for array in numbers_read_by(passes) if array in schedule.totals]
        # Adding up a tensor's shares takes all the threads of a program.
        self.tensors_at_once = 1 if self._totals else THREADS

    def lines(self) -> Iterator[str]:
        schedule, printer = self._schedule, Printer("x", "float64", "[1]", {})
        yield f"first = tl.program_id(0).to(tl.int64) * {self.tensors_at_once}"
        for array in self._totals:
            at = schedule.totals.index(array)
            place = f"shares + (first * {len(schedule.totals)} + {at}) * 2"
            yield f"shares{at} = tl.load({place}).to(tl.pointer_type(tl.float64))"
            yield f"count{at} = tl.load({place} + 1)"
            yield from add_up(f"total{at}", f"shares{at}", f"count{at}")
        yield f"tensor = first + tl.arange(0, {self.tensors_at_once})"
        yield f"row = table + tensor * {self._program.table.width}"
        yield f"cells = scalars + tensor * {schedule.cells}"
        yield "present = tensor < tensors"
        if self._program.needs_grad(self._passes[0]):
            yield "present = present & (tl.load(row, mask=present, other=0) != 0)"
        yield f"group = settings + {self._from_table(GROUP)} * settings_width"
        yield from printer.assign(ordered(symbol for each in self._passes for symbol in each.head), self._read)
        # Every warp must have read a counter before any warp advances it.
        yield "tl.debug_barrier()"
        for each in self._passes:
            for array, value in each.counters.items():
                yield f"tl.store({self._number(array)}, {printer.name(value)}, mask=present)"
            for at, symbol in enumerate(each.scalars):
                pointer, dtype = scalar_cell(self._program, schedule, each, at)
                yield f"tl.store({pointer}, {printer.name(symbol)}.to({dtype}), mask=present)"
            active = f"(present & {printer.name(each.active)}).to(tl.int64)"
            yield f"tl.store(cells + {schedule.first_cell[each]}, {active}, mask=tensor < tensors)"

    def _read(self, symbol: Symbol) -> str:
        match symbol.detail:
            case Array() as array if array in self._totals:
                return f"total{self._schedule.totals.index(array)}"
            case Array() as array:
                return f"tl.load({self._number(array)}, mask=present)"
            case Setting() as setting:
                return f"tl.load(group + {self._program.table.settings.index(setting)}, mask=present)"
            case Control(at):
                return f"tl.load(control{at} + tl.arange(0, 1))"
        return f"{self._from_table(symbol.detail)}.to({'tl.int32' if symbol.kind == 'int' else 'tl.float64'})"

    def _from_table(self, content: Array | str) -> str:
        return f"tl.load(row + {self._program.table.column(content)}, mask=present)"

    def _number(self, array: Array) -> str:
        return f"{self._from_table(array)}.to(tl.pointer_type(tl.float64))"


def scalar_cell(program: Program, schedule: Schedule, each: Pass, at: int) -> tuple[str, str]:
    """The pointer to one of a pass's scalars, and its dtype."""
    dtype = f"tl.{program.precision}" if each.scalars[at].kind == "real" else "tl.int32"
    return f"(cells + {schedule.first_cell[each] + 1 + at}).to(tl.pointer_type({dtype}))", dtype
