"""Triton's kernels for the engine. None touches live data on a device before it has passed a check there."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from steprule.backends.chunks import Table
from steprule.backends.launcher import Calculator, Launcher
from steprule.backends.triton.calculation import TritonCalculator
from steprule.backends.triton.device import GpuDevice
from steprule.backends.triton.graphs import is_capturing
from steprule.backends.triton.launcher import TritonLauncher
from steprule.backends.triton.loops import LONGEST_AXIS
from steprule.engine.host import Host
from steprule.program import Program
from steprule.torch.arrays import local
from steprule.torch.self_check import self_check
from steprule.torch.shards import in_several_processes, is_dtensor

_NOT_WHILE_CAPTURING = "the parameters, state or settings have changed: take a step before you capture a CUDA graph"
# What each check found, by its program, its device and whether it clipped.
_findings: dict[tuple[Program, torch.device, bool], str | None] = {}


class TritonGpu:
    """It trusts the kernels, which only their check may do."""

    def __init__(self) -> None:
        self._devices: dict[torch.device, GpuDevice] = {}
        self._calculators: dict[torch.device, Calculator] = {}

    def fault(self, program: Program, like: Tensor, clips: bool) -> str | None:
        return None

    def launcher(self, program: Program, table: Table, written: Callable[[], object], like: Tensor) -> Launcher:
        # Split tensors need one more kernel, which the check must try too.
        return TritonLauncher(program, table, written, self._device_of(like), is_split=True)

    def calculator(self, like: Tensor) -> Calculator:
        gpu = self._device_of(like)
        return self._calculators.setdefault(gpu.device, TritonCalculator(gpu))

    def _device_of(self, like: Tensor) -> GpuDevice:
        device = local(like).device
        return self._devices.setdefault(device, GpuDevice(device))


class CheckedGpu(TritonGpu):
    def __init__(self, host: Host) -> None:
        super().__init__()
        self._host = host

    def fault(self, program: Program, like: Tensor, clips: bool) -> str | None:
        if program.uses_axes and max((0, *like.shape[-2:], *like.stride()[-2:])) >= LONGEST_AXIS:
            return "its rows or columns are too long for the kernels"
        key = (program, like.device, clips)
        if key not in _findings:
            if is_capturing():
                raise RuntimeError(_NOT_WHILE_CAPTURING)
            _findings[key] = self_check(self._host._replace(gpu=TritonGpu()), *key)
        if _findings[key] is None:
            return None
        fault = f"the Triton kernels failed their check on {like.device}: {_findings[key]}"
        if in_several_processes():
            raise RuntimeError(f"{fault}. Replicas must take the same path: set STEPRULE_TRITON=0 in every process")
        _warn_once(fault)
        return fault

    def launcher(self, program: Program, table: Table, written: Callable[[], object], like: Tensor) -> Launcher:
        if is_capturing():
            raise RuntimeError(_NOT_WHILE_CAPTURING)
        shard = local(like)
        # The floats that a user writes over 8-bit state get a program of their own, after the route has been chosen.
        if (program, shard.device, True) not in _findings and (fault := self.fault(program, shard, clips=False)):
            raise RuntimeError(fault)
        return TritonLauncher(program, table, written, self._device_of(like), is_split=is_dtensor(like))


@cache
def _warn_once(fault: str) -> None:
    advice = "The slower array path takes their place. STEPRULE_TRITON=0 chooses it without this warning"
    warnings.warn(f"{fault}. {advice}", RuntimeWarning, stacklevel=2)
