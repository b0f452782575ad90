"""Triton's kernels for the engine. None touches live data on a device before it has passed a check there."""

import warnings
from functools import cache

import torch
from torch import Tensor

from steprule.backends.chunks import Table
from steprule.backends.launcher import Calculator, Launcher
from steprule.backends.triton.launcher import TritonCalculator, TritonLauncher, is_capturing
from steprule.engine.host import Host
from steprule.program import Program
from steprule.torch.arrays import local
from steprule.torch.self_check import self_check
from steprule.torch.shards import in_several_processes

_NOT_WHILE_CAPTURING = "the parameters, state or settings have changed: take a step before you capture a CUDA graph"
# What each check found, by its program, its device and whether it clipped.
_findings: dict[tuple[Program, torch.device, bool], str | None] = {}


class TritonGpu:
    """It trusts the kernels, which only their check may do."""

    def __init__(self) -> None:
        self._graph_owners: set[object] = set()
        self._calculators: dict[torch.device, Calculator] = {}

    def fault(self, program: Program, like: Tensor, clips: bool) -> str | None:
        return None

    def launcher(self, program: Program, table: Table, scratch: object, like: Tensor) -> Launcher:
        if is_capturing():
            raise RuntimeError(_NOT_WHILE_CAPTURING)
        return TritonLauncher(program, table, scratch, like.device, self._graph_owners)

    def calculator(self, like: Tensor) -> Calculator:
        device = local(like).device
        return self._calculators.setdefault(device, TritonCalculator(device))


class CheckedGpu(TritonGpu):
    def __init__(self, host: Host) -> None:
        super().__init__()
        self._host = host

    def fault(self, program: Program, like: Tensor, clips: bool) -> str | None:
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

    def launcher(self, program: Program, table: Table, scratch: object, like: Tensor) -> Launcher:
        # The floats that a user writes over 8-bit state get a program of their own, after the route has been chosen.
        if (program, like.device, True) not in _findings and (fault := self.fault(program, like, clips=False)):
            raise RuntimeError(fault)
        return super().launcher(program, table, scratch, like)


@cache
def _warn_once(fault: str) -> None:
    advice = "The slower array path takes their place. STEPRULE_TRITON=0 chooses it without this warning"
    warnings.warn(f"{fault}. {advice}", RuntimeWarning, stacklevel=2)
