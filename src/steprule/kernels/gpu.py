"""Launches a program's Triton kernels over a table of GPU tensors, without ever waiting for the device."""

import hashlib
import linecache
import sys
from collections.abc import Iterable
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import numpy as np
import torch

from steprule.kernels.chunks import Table, cut
from steprule.kernels.program import Program
from steprule.kernels.triton_source import ROWS_PER_PROGRAM, TILE_LENGTH, triton_source

CHUNK_LENGTH = 4 * TILE_LENGTH


def load_kernels(program: Program) -> ModuleType:
    """A module with `prepare` and `sweep`, named by its content, so that Triton's disk cache cannot go stale."""
    source = triton_source(program)
    name = f"steprule_kernel_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    if name not in sys.modules:
        module, filename = ModuleType(name), f"{name}.py"
        # Triton reads a kernel's source through linecache, so no file is needed.
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


class _Mirror:
    """A device copy of a small host table, sent only when it has changed."""

    def __init__(self, like: np.ndarray, device: torch.device) -> None:
        self.buffer = torch.empty_like(torch.from_numpy(like), device=device)
        self._sent = b""
        # A CUDA graph sends these again on each replay, so from then on the buffer's content is unknown.
        self._replayed: list[torch.Tensor] = []

    def send(self, table: np.ndarray, capturing: bool, on_device: Iterable[tuple[Any, Any]] = ()) -> torch.Tensor:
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


class GpuLauncher:
    """The GPU's counterpart of CpuLauncher. `graph_owners` keeps alive whatever a CUDA graph has recorded."""

    def __init__(self, table: Table, sizes: Table, device: torch.device, graph_owners: set[Any]) -> None:
        self.table, self._device, self._graph_owners = table, device, graph_owners
        chunks = cut(sizes, CHUNK_LENGTH)
        self._chunks = _Mirror(chunks, device).send(chunks, capturing=False)
        self._totals = torch.zeros(len(chunks), dtype=torch.float64, device=device)
        self._table, self._controls = _Mirror(table, device), _Mirror(np.zeros(3), device)
        self._settings: _Mirror | None = None
        self._loaded: dict[Program, tuple[ModuleType, torch.Tensor]] = {}

    def run(self, program: Program, settings: Any, controls: tuple[Any, Any, Any]) -> Any:
        rows, is_cuda = len(self.table), self._device.type == "cuda"
        if program not in self._loaded:
            scalars = torch.empty((rows, len(program.scalars) + 1), dtype=torch.int64, device=self._device)
            self._loaded[program] = load_kernels(program), scalars
        kernels, scalars = self._loaded[program]
        self._settings = self._settings or _Mirror(settings.table, self._device)
        on_device = [(at, value) for at, value in enumerate(controls) if isinstance(value, torch.Tensor)]
        on_host = np.array([np.nan if isinstance(value, torch.Tensor) else value for value in controls], np.float64)
        with torch.cuda.device(self._device) if is_cuda else nullcontext():
            capturing = is_cuda and torch.cuda.is_current_stream_capturing()
            if capturing:
                self._graph_owners.add(self)
            table = self._table.send(self.table, capturing)
            kernels.prepare[(-(-rows // ROWS_PER_PROGRAM),)](
                table,
                self._settings.send(settings.table, capturing, settings.on_device.items()),
                self._controls.send(on_host, capturing, on_device),
                scalars,
                rows,
            )
            if len(self._chunks):
                kernels.sweep[(len(self._chunks),)](table, scalars, self._chunks, self._totals)
            return None if program.total is None else self._totals.sum()
