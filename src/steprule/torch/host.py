"""torch as the engine's host, and its choice of a back end for each tensor."""

import os
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from steprule.engine.host import Host, Path
from steprule.engine.planning.probe import Probe
from steprule.engine.planning.python_probe import PythonProbe
from steprule.torch.arrays import PLAIN_TYPES, TorchArrays, TorchGradients, TorchStateKeeping
from steprule.torch.gpu import CheckedGpu
from steprule.torch.probe import native_probe
from steprule.torch.shards import TorchProcesses


def torch_host(processes: TorchProcesses | None = None) -> Host:
    arrays = TorchArrays()
    host = Host(arrays, TorchGradients(), TorchStateKeeping(), TorchDevices(arrays), processes or TorchProcesses())
    return host._replace(gpu=CheckedGpu(host))


@cache
def device_route(device: torch.device) -> tuple[Path, str]:
    if device.type == "cpu":
        return "cpu", "dense CPU tensors"
    if device.type != "cuda":
        return "array", f"there is no kernel for {device.type}"
    if os.environ.get("STEPRULE_TRITON") == "0":
        return "array", "STEPRULE_TRITON=0 turns Triton off"
    if find_spec("triton") is None:
        return "array", "Triton is not installed"
    if not torch.version.hip and torch.cuda.get_device_capability(device) < (7, 0):
        return "array", "Triton needs an NVIDIA GPU of sm_70 or later"
    return "gpu", "dense CUDA tensors"


class TorchDevices:
    cpu_threads = staticmethod(torch.get_num_threads)

    def __init__(self, arrays: TorchArrays) -> None:
        self._arrays = arrays

    def route(self, param: Tensor, settings: Mapping[str, object]) -> tuple[Path, str]:
        local = self._arrays.local(param)
        if settings.get("differentiable"):
            return "array", "differentiable=True"
        if type(local) not in PLAIN_TYPES:
            return "array", f"the tensor subclass {type(local).__name__}"
        path, reason = device_route(local.device)
        return (path, reason) if path == "array" or self._arrays.is_plain(local) else ("array", "a lazy view")

    def probe(self) -> Probe:
        return native_probe() or PythonProbe(self._arrays)

    def is_on_device(self, value: object) -> bool:
        return isinstance(value, Tensor) and not value.is_cpu

    def announce_write(self, params: list[Tensor]) -> None:
        torch.autograd.graph.increment_version(params)
