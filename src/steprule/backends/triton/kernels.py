"""Loads printed kernels, and launches them."""

import hashlib
import linecache
import sys
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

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


@cache
def _lanes_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).warp_size if torch.version.hip else 32


class Launch:
    """A kernel with a number of programs. Its arguments must keep their types from call to call."""

    def __init__(self, kernel: Any, programs: int, device: torch.device) -> None:
        self._kernel, self._grid, self._device = kernel, (programs, 1, 1), device
        self._compiled: Callable[..., None] | None = None

    def __call__(self, *arguments: torch.Tensor | int) -> None:
        if self._compiled:
            self._compiled(*arguments)
            return
        # Triton takes longer to look a kernel up than to launch it. Its interpreter gives nothing to keep.
        compiled = self._kernel[self._grid](*arguments, **options_for(_lanes_of(self._device)))
        self._compiled = None if compiled is None else compiled[self._grid]
