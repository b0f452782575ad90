"""Launches a pass's Triton kernels over a table of GPU tensors, without ever waiting for the device."""

import hashlib
import linecache
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from types import ModuleType

import numpy as np
import torch

from steprule.backends.chunks import TABLE_ROW, Table, cut
from steprule.backends.launcher import Controls, SettingsTable
from steprule.backends.triton.source import AXIS_TOTALS, TENSORS_PER_PROGRAM, TILE_LENGTH, TritonSource
from steprule.graph.passes import Pass
from steprule.program import Program
from steprule.table import count_of

CHUNK_LENGTH = 4 * TILE_LENGTH


def load_kernels(source: TritonSource) -> ModuleType:
    """The module is named by its content, so that Triton's disk cache cannot go stale."""
    text = source.text()
    name = f"steprule_kernel_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    if name not in sys.modules:
        module, filename = ModuleType(name), f"{name}.py"
        # Triton reads a kernel's source through linecache, so no file is needed.
        linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
        exec(compile(text, filename, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


class _Mirror:
    """A device copy of a small host table, sent only when it has changed."""

    def __init__(self, like: np.ndarray, device: torch.device) -> None:
        self.buffer = torch.empty_like(torch.from_numpy(like), device=device)
        self._sent = b""
        # A CUDA graph sends these again on each replay, so from then on the buffer's content is unknown.
        self._replayed: list[torch.Tensor] = []

    def send(
        self, table: np.ndarray, capturing: bool, on_device: Iterable[tuple[int | tuple[int, int], torch.Tensor]] = ()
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


class _LoadedPass:
    """A pass's kernels, and the device memory that they use beside the table."""

    def __init__(self, program: Program, each: Pass, table: Table, device: torch.device) -> None:
        self._source = TritonSource(program, each)
        self._kernels = load_kernels(self._source)
        chunks = cut(table[:, program.table.column(count_of(each.domain))], CHUNK_LENGTH)
        self._chunks = _to_device(chunks, device)
        self._first_chunks = _to_device(np.searchsorted(chunks[:, TABLE_ROW], np.arange(len(table) + 1)), device)
        self._axis_chunks = {
            name: _to_device(cut(table[:, program.table.column(count_of(varies))], AXIS_TOTALS), device)
            for varies, name in self._source.axis_kernels.items()
        }
        self._scalars = torch.empty((len(table), len(each.scalars) + 1), dtype=torch.int64, device=device)
        self.totals = torch.zeros((len(chunks), len(each.tensor_totals) or 1), dtype=torch.float64, device=device)

    def launch(self, table: torch.Tensor, settings: torch.Tensor, controls: torch.Tensor) -> None:
        kernels, tensors = self._kernels, len(table)
        programs = -(-tensors // TENSORS_PER_PROGRAM)
        kernels.prepare[(programs,)](table, settings, settings.shape[1], controls, self._scalars, tensors)
        if self._source.sweeps and len(self._chunks):
            kernels.sweep[(len(self._chunks),)](table, self._scalars, self._chunks, self.totals)
        if self._source.finishes:
            kernels.finish[(tensors,)](table, self._first_chunks, self.totals)
        for name, chunks in self._axis_chunks.items():
            if len(chunks):
                getattr(kernels, name)[(len(chunks),)](table, self._scalars, chunks)


class TritonLauncher:
    """`graph_owners` keeps alive whatever a CUDA graph has recorded, such as the `scratch` that the table points to."""

    def __init__(
        self, program: Program, table: Table, scratch: object, device: torch.device, graph_owners: set[object]
    ) -> None:
        self._program, self._table, self._device = program, table, device
        self._scratch, self._graph_owners = scratch, graph_owners
        self._table_mirror, self._controls_mirror = _Mirror(table, device), _Mirror(np.zeros(len(Controls())), device)
        self._settings_mirror: _Mirror | None = None
        self._loaded: dict[Pass, _LoadedPass] = {}

    def run(self, each: Pass, settings: SettingsTable, controls: Controls) -> None:
        if each not in self._loaded:
            self._loaded[each] = _LoadedPass(self._program, each, self._table, self._device)
        self._settings_mirror = self._settings_mirror or _Mirror(settings.table, self._device)
        on_device = [(at, value) for at, value in enumerate(controls) if isinstance(value, torch.Tensor)]
        on_host = np.array([np.nan if isinstance(value, torch.Tensor) else value for value in controls], np.float64)
        is_cuda = self._device.type == "cuda"
        with torch.cuda.device(self._device) if is_cuda else nullcontext():
            capturing = is_cuda and torch.cuda.is_current_stream_capturing()
            if capturing:
                self._graph_owners.add(self)
            self._loaded[each].launch(
                self._table_mirror.send(self._table, capturing),
                self._settings_mirror.send(settings.table, capturing, settings.on_device.items()),
                self._controls_mirror.send(on_host, capturing, on_device),
            )

    def totals(self, each: Pass) -> tuple[torch.Tensor, ...]:
        return self._loaded[each].totals.sum(dim=0).unbind()
