"""Sends small tables and numbers to a device, without waiting for it, and only when they have changed."""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from steprule.backends.launcher import Scalar, SettingsTable
from steprule.backends.triton.graphs import Recording

# CUDA takes this much from ordinary memory at once, and does not wait for the device. ROCm makes no such promise.
_MOST_UNPINNED_BYTES = 0 if torch.version.hip else 2**16


class Mirror:
    """A device copy of a small host table."""

    def __init__(self, table: np.ndarray, device: torch.device) -> None:
        self.table, self._source = table, torch.from_numpy(table)
        self.buffer = torch.empty_like(self._source, device=device)
        self._sent: bytes | None = None
        # Once a CUDA graph writes the buffer, what it holds is unknown.
        self._is_replayed = False

    def send(self, recording: Recording = None) -> torch.Tensor:
        content = self.table.tobytes()
        if content == self._sent and recording is None and not self._is_replayed:
            return self.buffer
        source = self._source
        if recording is not None or len(content) > _MOST_UNPINNED_BYTES:
            # The device reads this copy later, when the host table may have moved on.
            source = torch.empty_like(source, pin_memory=self.buffer.is_cuda).copy_(source)
        if recording is not None:
            self._is_replayed = True
            recording += (self.buffer, source)
        self.buffer.copy_(source, non_blocking=True)
        self._sent = content
        return self.buffer


def to_device(table: np.ndarray, device: torch.device) -> torch.Tensor:
    return Mirror(table, device).send()


class SettingsMirror:
    """A device's copy of an optimizer's settings, which all of its launchers there share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # With `step_in_backward`, each parameter has settings of its own.
        self._mirrors: WeakKeyDictionary[SettingsTable, Mirror] = WeakKeyDictionary()

    def send(self, settings: SettingsTable, recording: Recording) -> torch.Tensor:
        mirror = self._mirrors.get(settings)
        if mirror is None or mirror.table is not settings.table:
            mirror = self._mirrors[settings] = Mirror(settings.table, self._device)
        buffer = mirror.send(recording)
        for cell, value in settings.on_device.items():
            buffer[cell].copy_(value.reshape(()), non_blocking=True)
            if recording is not None:
                recording.append(value)
        return buffer


class Argument:
    """A number that a kernel takes by pointer."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float64) -> None:
        self._cell = torch.empty((), dtype=dtype, device=device)
        self._holds: float | None = None
        self._is_replayed = False

    def holding(self, value: Scalar, recording: Recording) -> torch.Tensor:
        """`value` may be an array of shares."""
        cell = self._cell
        if recording is not None:
            self._is_replayed = True
            recording += (cell, value)
        if not isinstance(value, int | float):
            if value.device == cell.device and value.dtype == cell.dtype:
                return value
            self._holds = None
            return cell.copy_(value.sum() if value.ndim else value)
        if value != self._holds or self._is_replayed:
            self._holds = value
            cell.fill_(value)
        return cell
