"""Launches Triton kernels on GPU tensors, without ever waiting for the device."""

import hashlib
import linecache
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import numpy as np
import torch

from steprule.backends.chunks import TABLE_ROW, Table, cut
from steprule.backends.launcher import Calculation, Controls, Scalar, SettingsTable
from steprule.backends.triton.calculation import calculation_text, parameters_of
from steprule.backends.triton.source import AXIS_TOTALS, TENSORS_PER_PROGRAM, TritonSource
from steprule.graph.passes import Pass
from steprule.program import Program
from steprule.table import count_of

CHUNK_LENGTH = 8192
# For every launch. Triton's default for fused multiply-add depends on its version.
OPTIONS = {"enable_fp_fusion": True}


def load_kernels(text: str) -> ModuleType:
    """The module is named by its content, so that Triton's disk cache cannot go stale."""
    name = f"steprule_kernel_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    if name not in sys.modules:
        module, filename = ModuleType(name), f"{name}.py"
        # Triton reads a kernel's source through linecache, so no file is needed.
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        exec(compile(text, filename, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


def is_capturing() -> bool:
    """Whether a CUDA graph is recording what is launched."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def _launching_on(device: torch.device) -> Iterator[bool]:
    """Gives whether a CUDA graph is being captured."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        yield is_capturing()


class _Mirror:
    """A device copy of a small host table, sent only when it has changed."""

    def __init__(self, like: np.ndarray, device: torch.device) -> None:
        self.buffer = torch.empty_like(torch.from_numpy(like), device=device)
        self._sent = b""
        # A CUDA graph sends these again on each replay, so from then on the buffer's content is unknown.
        self._replayed: list[torch.Tensor] = []

    def send(
        self, table: np.ndarray, capturing: bool, on_device: Iterable[tuple[tuple[int, int], torch.Tensor]] = ()
    ) -> torch.Tensor:
        """`on_device` gives the cells whose values are device tensors."""
        content = table.tobytes()
        if content != self._sent or capturing or self._replayed:
            # The device reads this copy later, when the host table may have moved on.
            staged = torch.empty(table.shape, dtype=self.buffer.dtype, device="cpu", pin_memory=self.buffer.is_cuda)
            staged.numpy()[...] = table
            self.buffer.copy_(staged, non_blocking=True)
            self._sent = content
            if capturing:
                self._replayed.append(staged)
        for cell, value in on_device:
            self.buffer[cell].copy_(value.reshape(()), non_blocking=True)
        return self.buffer


def _to_device(table: Table, device: torch.device) -> torch.Tensor:
    return _Mirror(table, device).send(table, capturing=False)


class _Argument:
    """A number that a kernel takes by pointer. It is sent only if it lies elsewhere, and has changed."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float64) -> None:
        self._cell = torch.empty((), dtype=dtype, device=device)
        self._holds: float | None = None
        # Once a CUDA graph writes the cell, what it holds is unknown.
        self._is_replayed = False

    def holding(self, value: Scalar, capturing: bool) -> torch.Tensor:
        """`value` may be an array of shares."""
        cell = self._cell
        self._is_replayed |= capturing
        if isinstance(value, torch.Tensor):
            if value.device == cell.device and value.dtype == cell.dtype:
                return value
            self._holds = None
            return cell.copy_(value.sum() if value.ndim else value)
        if value != self._holds or self._is_replayed:
            self._holds = value
            cell.fill_(value)
        return cell


class _LoadedPass:
    """A pass's kernels, and the device memory that they use beside the table."""

    def __init__(self, program: Program, each: Pass, table: Table, device: torch.device) -> None:
        self._source = TritonSource(program, each)
        self._kernels = load_kernels(self._source.text())
        chunks = cut(table[:, program.table.column(count_of(each.domain))], CHUNK_LENGTH)
        self._chunks = _to_device(chunks, device)
        self._first_chunks = _to_device(np.searchsorted(chunks[:, TABLE_ROW], np.arange(len(table) + 1)), device)
        self._axis_chunks = {
            name: _to_device(cut(table[:, program.table.column(count_of(varies))], AXIS_TOTALS), device)
            for varies, name in self._source.axis_kernels.items()
        }
        self._controls = [_Argument(device) for _ in Controls()]
        self._scalars = torch.empty((len(table), len(each.scalars) + 1), dtype=torch.int64, device=device)
        self._totals = torch.zeros((len(chunks), len(each.tensor_totals) or 1), dtype=torch.float64, device=device)
        self.shares = self._totals.unbind(dim=1)

    def launch(self, table: torch.Tensor, settings: torch.Tensor, controls: Controls, capturing: bool) -> None:
        kernels, tensors, scalars = self._kernels, len(table), self._scalars
        pointers = [cell.holding(value, capturing) for cell, value in zip(self._controls, controls, strict=True)]
        programs = -(-tensors // TENSORS_PER_PROGRAM)
        kernels.prepare[(programs,)](table, settings, settings.shape[1], *pointers, scalars, tensors, **OPTIONS)
        if self._source.sweeps and len(self._chunks):
            kernels.sweep[(len(self._chunks),)](table, scalars, self._chunks, self._totals, **OPTIONS)
        if self._source.finishes:
            kernels.finish[(tensors,)](table, self._first_chunks, self._totals, **OPTIONS)
        for name, chunks in self._axis_chunks.items():
            if len(chunks):
                getattr(kernels, name)[(len(chunks),)](table, scalars, chunks, **OPTIONS)


class TritonLauncher:
    """It loads all the program's passes at once, because that cannot be done while a CUDA graph is being captured.

    `graph_owners` keeps alive whatever a graph has recorded, such as the `scratch` that the table points to.
    """

    def __init__(
        self, program: Program, table: Table, scratch: object, device: torch.device, graph_owners: set[object]
    ) -> None:
        self._table, self._device, self._scratch, self._graph_owners = table, device, scratch, graph_owners
        self._table_mirror = _Mirror(table, device)
        self._settings_mirror: _Mirror | None = None
        passes = [program.measurement, *(each for stage in program.update for each in stage)]
        if program.accumulates:
            passes.append(program.accumulation)
        if program.average:
            passes.append(program.idle_averaging)
        self._loaded = {each: _LoadedPass(program, each, table, device) for each in passes}

    def run(self, each: Pass, settings: SettingsTable, controls: Controls) -> None:
        self._settings_mirror = self._settings_mirror or _Mirror(settings.table, self._device)
        with _launching_on(self._device) as capturing:
            if capturing:
                self._graph_owners.add(self)
            table = self._table_mirror.send(self._table, capturing)
            numbers = self._settings_mirror.send(settings.table, capturing, settings.on_device.items())
            self._loaded[each].launch(table, numbers, controls, capturing)

    def totals(self, each: Pass) -> tuple[torch.Tensor, ...]:
        return self._loaded[each].shares


class _LoadedCalculation:
    def __init__(self, calculation: Calculation, device: torch.device) -> None:
        self._kernel, self._sums = _calculation_kernels(calculation).calculate, calculation.sums
        self._arguments = {
            name: _Argument(device, torch.float32 if name in calculation.singles else torch.float64)
            for name in parameters_of(calculation)
        }
        self.results = torch.empty(calculation.results, dtype=torch.float64, device=device).unbind()

    def launch(self, arguments: Sequence[Scalar], results: Sequence[torch.Tensor], capturing: bool) -> None:
        passed: list[torch.Tensor | int] = []
        for (name, cell), value in zip(self._arguments.items(), arguments, strict=True):
            pointer = cell.holding(value, capturing)
            passed.append(pointer)
            if name in self._sums:
                passed += [pointer.numel(), pointer.stride(0) if pointer.ndim else 0]
        self._kernel[(1,)](*passed, *results, **OPTIONS)


@cache
def _calculation_kernels(calculation: Calculation) -> ModuleType:
    return load_kernels(calculation_text(calculation))


class TritonCalculator:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._loaded: dict[Calculation, _LoadedCalculation] = {}

    def number(self, value: Scalar) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.to(self._device, torch.float64)
        return torch.full((), value, dtype=torch.float64, device=self._device)

    def run(self, calculation: Calculation, lasting: Sequence[Scalar], others: Sequence[Scalar]) -> Sequence[Scalar]:
        if calculation not in self._loaded:
            self._loaded[calculation] = _LoadedCalculation(calculation, self._device)
        loaded, kept = self._loaded[calculation], list(map(self.number, lasting))
        results = [*kept, *loaded.results[len(kept) :]]
        with _launching_on(self._device) as capturing:
            loaded.launch([*kept, *others], results, capturing)
        return results
