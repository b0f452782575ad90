"""Runs a program's passes as Triton kernels on GPU tensors, without ever waiting for the device."""

from collections.abc import Callable
from functools import cache
from itertools import repeat
from types import ModuleType

import torch

from steprule.backends.chunks import Table
from steprule.backends.launcher import Controls, SettingsTable
from steprule.backends.triton import heads, loops
from steprule.backends.triton.device import GpuDevice
from steprule.backends.triton.jobs import jobs_of
from steprule.backends.triton.kernels import Launch, load_kernels
from steprule.backends.triton.printer import module_text
from steprule.backends.triton.schedule import Schedule, Sweep
from steprule.backends.triton.shares import Shares, add_shares_text
from steprule.backends.triton.uploads import Argument, Mirror, to_device
from steprule.graph.passes import Pass
from steprule.program import Program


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

    def __init__(self, program: Program, schedule: Schedule, table: Table, gpu: GpuDevice, is_split: bool) -> None:
        self.gpu, device = gpu, gpu.device
        self.shares = shares = Shares(schedule, program.table, table, device, is_split)
        self.written_shares, self.read_shares = to_device(shares.written, device), to_device(shares.read, device)
        self.controls = [Argument(device) for _ in Controls()]
        self.scalars = torch.empty((len(table), schedule.cells), dtype=torch.int64, device=device)


class _LoadedSweep:
    def __init__(
        self, program: Program, schedule: Schedule, sweep: Sweep, table: Table, memory: _ScheduleMemory
    ) -> None:
        kernels, gpu = load_kernels(sweep_text(program, schedule, sweep)), memory.gpu
        self.memory = memory
        self.prepare: Launch | None = None
        if sweep.heads:
            at_once = heads.Heads(program, schedule, sweep.heads).tensors_at_once
            self.prepare = Launch(kernels.prepare, -(-len(table) // at_once), gpu)
        jobs = jobs_of(sweep, program.table, table)
        self._sweep = Launch(kernels.sweep, len(jobs), gpu) if len(jobs) else None
        self._jobs = to_device(jobs, gpu.device)
        self._additions = [
            (Launch(_add_shares_kernels(dtype).add_shares, len(rows), gpu), to_device(rows, gpu.device))
            for dtype, rows in memory.shares.jobs_after(sweep).items()
            if len(rows)
        ]

    def run_loops(self, table: torch.Tensor) -> None:
        if self._sweep:
            self._sweep(table, self.memory.scalars, self.memory.written_shares, self._jobs)
        for add_shares, rows in self._additions:
            add_shares(rows)


class TritonLauncher:
    """It loads all the program's passes at once, because that cannot be done while a CUDA graph is being captured.

    `written` gives the arrays that the table points to just now. If they are split, other processes hold other parts.
    """

    def __init__(
        self, program: Program, table: Table, written: Callable[[], object], gpu: GpuDevice, is_split: bool
    ) -> None:
        self._table, self._written, self._gpu = Mirror(table, gpu.device), written, gpu
        # By their first pass. The others of a sweep have run by the time that they are asked for.
        self._sweeps: dict[Pass, _LoadedSweep] = {}
        for schedule in schedules_of(program):
            memory = _ScheduleMemory(program, schedule, table, gpu, is_split)
            for sweep in schedule.sweeps:
                self._sweeps[sweep.passes[0]] = _LoadedSweep(program, schedule, sweep, table, memory)

    def run(self, each: Pass, settings: SettingsTable, controls: Controls) -> None:
        sweep = self._sweeps.get(each)
        if sweep is None:
            return
        with self._gpu.made_current():
            if sweep.prepare:
                self._run_heads(sweep.prepare, sweep.memory, settings, controls)
            sweep.run_loops(self._table.buffer)

    def _run_heads(self, prepare: Launch, memory: _ScheduleMemory, settings: SettingsTable, controls: Controls) -> None:
        recording = self._gpu.graphs.recording()
        if recording is not None:
            recording += (self._sweeps, self._written())
        table, numbers = self._table.send(recording), self._gpu.settings.send(settings, recording)
        pointers = map(Argument.holding, memory.controls, controls, repeat(recording))
        width, tensors = settings.table.shape[1], len(self._table.table)
        prepare(table, numbers, width, *pointers, memory.scalars, memory.read_shares, tensors)

    def totals(self, each: Pass) -> list[torch.Tensor]:
        return [self._sweeps[each].memory.shares.buffers[array] for array in each.tensor_totals]
