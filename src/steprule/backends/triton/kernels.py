"""Loads printed kernels, and launches them."""

import hashlib
import linecache
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch

from steprule.backends.triton.device import GpuDevice
from steprule.backends.triton.tiles import THREADS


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


def options_for(lanes: int) -> dict[str, int]:
    """`lanes` is the width of a warp. Triton's default for fused multiply-add depends on its version."""
    return {"num_warps": max(THREADS // lanes, 1), "enable_fp_fusion": True}


class Launch:
    """A kernel with a number of programs, on the current device. Its arguments must keep their types."""

    def __init__(self, kernel: Any, programs: int, gpu: GpuDevice) -> None:
        self._kernel, self._programs, self._gpu = kernel, programs, gpu
        self._run: Callable[..., None] | None = None

    def __call__(self, *arguments: torch.Tensor | int) -> None:
        if self._run is None:
            self._run = self._compiled(arguments)
        self._run(*arguments)

    def _compiled(self, arguments: Sequence[torch.Tensor | int]) -> Callable[..., None]:
        """Triton's own way to launch looks the kernel up each time, which takes longer than the launch."""
        import triton

        options, programs = options_for(self._gpu.lanes), self._programs
        compiled = self._kernel.warmup(*arguments, grid=(programs,), **options)
        if compiled is None:
            # Triton's interpreter compiles nothing.
            return partial(self._kernel[(programs,)], **options)
        run, stream_of, device = compiled.run, triton.runtime.driver.active.get_current_stream, self._gpu.device.index
        # The last three are for a profiler's hooks.
        fixed = (compiled.function, compiled.packed_metadata, None, None, None)
        return lambda *arguments: run(programs, 1, 1, stream_of(device), *fixed, *arguments)
