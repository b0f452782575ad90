"""One optimizer's use of one GPU."""

from contextlib import AbstractContextManager, nullcontext

import torch

from steprule.backends.triton.graphs import GraphMemory
from steprule.backends.triton.uploads import SettingsMirror

_AS_IT_IS = nullcontext()


class GpuDevice:
    """In Triton's interpreter it is the CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index if device.type == "cuda" else None
        self.settings, self.graphs = SettingsMirror(device), GraphMemory()
        self.lanes = torch.cuda.get_device_properties(device).warp_size if torch.version.hip else 32

    def made_current(self) -> AbstractContextManager[object]:
        is_current = self._index is None or self._index == torch.cuda.current_device()
        return _AS_IT_IS if is_current else torch.cuda.device(self._index)
