"""Runs a program's passes as Triton kernels on GPU tensors, without ever waiting for the device."""

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from weakref import WeakKeyDictionary

import torch

from steprule.backends.chunks import Table
from steprule.backends.launcher import Controls, SettingsTable
from steprule.backends.triton import heads, loops
from steprule.backends.triton.graphs import is_capturing, keep_for_graph
from steprule.backends.triton.jobs import jobs_of
from steprule.backends.triton.kernels import Launch, load_kernels
from steprule.backends.triton.printer import module_text
from steprule.backends.triton.schedule import Schedule, Sweep
from steprule.backends.triton.shares import Shares, add_shares_text
from steprule.backends.triton.uploads import Argument, Mirror, to_device
from steprule.graph.passes import Pass
from steprule.program import Program

# All the launchers of an optimizer share a device's copy of its settings.
_settings_mirrors: WeakKeyDictionary[SettingsTable, dict[object, Mirror]] = WeakKeyDictionary()


def schedules_of(program: Program) -> list[Schedule]:
    """One for each series of passes that the engine runs from start to end."""
    alone = [program.measurement]
    if program.accumulates:
        alone.append(program.accumulation)
    if program.average:
        alone.append(program.idle_averaging)
    update = Schedule(program.update, program.matrix_call.array if program.matrix_call else None)
    return [update, *(Schedule([[each]]) for each in alone)]


def sweep_text(program: Program, schedule: Schedule, sweep: Sweep) -> str:
    kernels = {f"sweep({loops.PARAMETERS})": loops.sweep_lines(program, schedule, sweep)}
    if sweep.heads:
        kernels[f"prepare({heads.PARAMETERS})"] = heads.Heads(program, schedule, sweep.heads).lines()
    return module_text(kernels)


@cache
def _add_shares_kernels(dtype: str) -> ModuleType:
    return load_kernels(add_shares_text(dtype))


class _ScheduleMemory:
    """What a schedule's kernels use beside the table."""

    def __init__(self, schedule: Schedule, shares: Shares, tensors: int, device: torch.device) -> None:
        self.shares, self.controls = shares, [Argument(device) for _ in Controls()]
        self.scalars = torch.empty((tensors, schedule.cells), dtype=torch.int64, device=device)
        self.written_shares, self.read_shares = to_device(shares.written, device), to_device(shares.read, device)


class _LoadedSweep:
    def __init__(
        self, program: Program, schedule: Schedule, sweep: Sweep, table: Table, memory: _ScheduleMemory
    ) -> None:
        kernels, device = load_kernels(sweep_text(program, schedule, sweep)), memory.scalars.device
        self.memory = memory
        self.prepare: Launch | None = None
        if sweep.heads:
            at_once = heads.Heads(program, schedule, sweep.heads).tensors_at_once
            self.prepare = Launch(kernels.prepare, -(-len(table) // at_once), device)
        jobs = jobs_of(sweep, program.table, table)
        self._sweep = Launch(kernels.sweep, len(jobs), device) if len(jobs) else None
        self._jobs = to_device(jobs, device)
        self._additions = [
            (Launch(_add_shares_kernels(dtype).add_shares, len(rows), device), to_device(rows, device))
            for dtype, rows in memory.shares.jobs_after(sweep).items()
            if len(rows)
        ]

    def run_loops(self, table: torch.Tensor) -> None:
        if self._sweep:
            self._sweep(table, self.memory.scalars, self.memory.written_shares, self._jobs)
        for add_shares, jobs in self._additions:
            add_shares(jobs)


class TritonLauncher:
    """It loads all the program's passes at once, because that cannot be done while a CUDA graph is being captured.

    `arrays` gives what the table points to just now. `is_split` says that other processes hold parts of the tensors.
    """

    def __init__(
        self, program: Program, table: Table, arrays: Callable[[], object], device: torch.device, is_split: bool
    ) -> None:
        self._table, self._arrays, self._device = table, arrays, device
        self._on_device = torch.cuda.device(device if device.type == "cuda" else -1)
        self._table_mirror = Mirror(table, device)
        # By their first pass. The others of a sweep have run by the time that they are asked for.
        self._sweeps: dict[Pass, _LoadedSweep] = {}
        for schedule in schedules_of(program):
            shares = Shares(schedule, program.table, table, device, is_split)
            memory = _ScheduleMemory(schedule, shares, len(table), device)
            for sweep in schedule.sweeps:
                self._sweeps[sweep.passes[0]] = _LoadedSweep(program, schedule, sweep, table, memory)

    def run(self, each: Pass, settings: SettingsTable, controls: Controls) -> None:
        sweep = self._sweeps.get(each)
        if sweep is None:
            return
        with self._on_device:
            if sweep.prepare:
                sweep.prepare(*self._head_arguments(sweep.memory, settings, controls))
            sweep.run_loops(self._table_mirror.buffer)

    def _head_arguments(
        self, memory: _ScheduleMemory, settings: SettingsTable, controls: Controls
    ) -> Sequence[torch.Tensor | int]:
        capturing = is_capturing()
        if capturing:
            keep_for_graph(self._sweeps, self._arrays())
        table = self._table_mirror.send(self._table, capturing)
        numbers = self._settings_mirror(settings).send(settings.table, capturing, settings.on_device)
        pointers = [cell.holding(value, capturing) for cell, value in zip(memory.controls, controls, strict=True)]
        return table, numbers, settings.table.shape[1], *pointers, memory.scalars, memory.read_shares, len(self._table)

    def _settings_mirror(self, settings: SettingsTable) -> Mirror:
        mirrors, key = _settings_mirrors.setdefault(settings, {}), (self._device, settings.table.shape)
        if key not in mirrors:
            mirrors[key] = Mirror(settings.table, self._device)
        return mirrors[key]

    def totals(self, each: Pass) -> list[torch.Tensor]:
        return [self._sweeps[each].memory.shares.buffers[array] for array in each.tensor_totals]
