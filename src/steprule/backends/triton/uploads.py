"""Sends small tables and numbers to a device, without waiting for it, and only when they have changed."""

from collections.abc import Mapping

import numpy as np
import torch

from steprule.backends.launcher import Scalar
from steprule.backends.triton.graphs import keep_for_graph


class Mirror:
    """A device copy of a small host table."""

    def __init__(self, like: np.ndarray, device: torch.device) -> None:
        self.buffer = torch.empty_like(torch.from_numpy(like), device=device)
        self._sent = b""
        # Once a CUDA graph writes the buffer, what it holds is unknown.
        self._is_replayed = False

    def send(
        self, table: np.ndarray, capturing: bool, on_device: Mapping[tuple[int, int], torch.Tensor] = {}
    ) -> torch.Tensor:
        """`on_device` gives the cells whose values are device tensors."""
        content = table.tobytes()
        self._is_replayed |= capturing
        if content != self._sent or self._is_replayed:
            # The device reads this copy later, when the host table may have moved on.
            staged = torch.empty(table.shape, dtype=self.buffer.dtype, device="cpu", pin_memory=self.buffer.is_cuda)
            staged.numpy()[...] = table
            self.buffer.copy_(staged, non_blocking=True)
            self._sent = content
            if capturing:
                keep_for_graph(self.buffer, staged, *on_device.values())
        for cell, value in on_device.items():
            self.buffer[cell].copy_(value.reshape(()), non_blocking=True)
        return self.buffer


def to_device(table: np.ndarray, device: torch.device) -> torch.Tensor:
    return Mirror(table, device).send(table, capturing=False)


class Argument:
    """A number that a kernel takes by pointer."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float64) -> None:
        self._cell = torch.empty((), dtype=dtype, device=device)
        self._holds: float | None = None
        self._is_replayed = False

    def holding(self, value: Scalar, capturing: bool) -> torch.Tensor:
        """`value` may be an array of shares."""
        cell = self._cell
        if capturing:
            self._is_replayed = True
            keep_for_graph(cell, value)
        if isinstance(value, torch.Tensor):
            if value.device == cell.device and value.dtype == cell.dtype:
                return value
            self._holds = None
            return cell.copy_(value.sum() if value.ndim else value)
        if value != self._holds or self._is_replayed:
            self._holds = value
            cell.fill_(value)
        return cell
