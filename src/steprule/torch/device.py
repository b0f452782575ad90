"""A torch device, as stepping in pieces needs it."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from steprule.backends.arrays.device import Device, Writer
from steprule.backends.arrays.fused import FusedStep
from steprule.backends.arrays.library import ArrayLibrary
from steprule.graph.operations import COMPARISONS, Number
from steprule.graph.shapes import Shape
from steprule.program import Program
from steprule.torch.fused_steps import find_fused_step


def _copy(x: Tensor, out: Tensor) -> None:
    out.copy_(x)


SCALED_SUMS: dict[str, Callable[..., Tensor]] = {
    "add_scaled": lambda x, a, scale, **out: torch.add(x, a, alpha=scale, **out),
    "add_product": lambda x, a, b, scale, **out: torch.addcmul(x, a, b, value=scale, **out),
    "add_quotient": lambda x, a, b, scale, **out: torch.addcdiv(x, a, b, value=scale, **out),
}
_WRITERS: dict[str, Writer] = {
    **{op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "neg", "pow", "abs", "sqrt", "exp", "log")},
    **{op: getattr(torch, op) for op in ("where", *COMPARISONS)},
    **{op: getattr(torch, f"bitwise_{op}") for op in ("and", "or", "xor")},
    **dict.fromkeys(("copy", "to_int", "to_real"), _copy),
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "quick_div": torch.div,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    **SCALED_SUMS,
    "quiet_nan": lambda x, out: torch.nan_to_num(x, math.nan, math.inf, -math.inf, out=out),
    "arange": lambda out: torch.arange(out.numel(), out=out.view(-1), device=out.device),
    "sum": lambda x, out: torch.sum(x.view(-1), 0, keepdim=True, out=out),
    "block_sum": lambda x, out: torch.sum(x, 1, out=out),
    "block_max": lambda x, out: torch.amax(x, 1, keepdim=True, out=out).clamp_min_(0),
}
# In their second place. `pow` is not among them, as it then takes short cuts that go wrong at -inf.
_TAKE_NUMBERS = {"add", "sub", "mul", "div", "and", "or", "xor", "shl", "shr", "maximum", "minimum", *COMPARISONS}


def acts_plainly(kind: type[Tensor]) -> bool:
    """Whether a class leaves operations alone, as Parameter and most of its subclasses do."""
    return kind is Tensor or kind.__torch_function__ is torch.nn.Parameter.__torch_function__


class TorchDevice(Device):
    widens = True

    def __init__(self, library: ArrayLibrary, device: torch.device) -> None:
        super().__init__(library)
        self._device, self._is_cpu = device, device.type == "cpu"
        self.avoids_where = self._is_cpu
        self.longest_piece, self.cost_of_a_call = (2**19, 2**13) if self._is_cpu else (2**24, 2**19)

    def queue(self) -> Hashable:
        return torch.accelerator.current_stream(self._device) if self._device.type in ("cuda", "xpu") else None

    def is_flat(self, x: Tensor, order: Sequence[int] | None) -> bool:
        if not acts_plainly(type(x)) or x.is_neg() or x._is_zerotensor():
            return False
        return (x.permute(tuple(order)) if order and list(order) != sorted(order) else x).is_contiguous()

    def span(self, x: Tensor, start: int, shape: Shape) -> Tensor:
        return x.as_strided(shape, (*shape[1:], 1), x.storage_offset() + start)

    def zero_bytes(self, count: int) -> Tensor:
        # It outlasts the step, and the next one may not be in inference mode.
        with torch.inference_mode(False):
            return torch.zeros(count, dtype=torch.uint8, device=self._device)

    def upload(self, values: np.ndarray) -> Tensor:
        if self._device.type == "cuda":
            # Only a copy from pinned memory does not wait.
            return torch.from_numpy(values).pin_memory().to(self._device, non_blocking=True)
        return torch.from_numpy(values).to(self._device)

    def download(self, x: Tensor) -> np.ndarray:
        return x.cpu().numpy()

    def copy(self, targets: list[Tensor], sources: list[Tensor], are_flat: bool) -> None:
        # Of the others, some are subclasses that may know nothing of the foreach operations.
        if are_flat and len(targets) > 1:
            torch._foreach_copy_(targets, sources)
        else:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)

    def set_numbers(self, targets: list[Tensor], values: np.ndarray) -> None:
        torch._foreach_copy_(targets, torch.from_numpy(values).unbind())

    def clear(self, x: Tensor, indices: Tensor) -> None:
        x.view(-1).index_fill_(0, indices, 0)

    def operand(self, number: Number, dtype: str, op: str, position: int) -> Tensor | Number:
        """On a CPU, torch would convert a number anew for each piece. Elsewhere, an array would cost a launch."""
        if not self._is_cpu and op in _TAKE_NUMBERS and position == 1 and dtype != "bool":
            return number
        return torch.scalar_tensor(number, dtype=getattr(torch, dtype), device=self._device)

    def _writers(self) -> dict[str, Writer]:
        return _WRITERS

    def fused_step(self, program: Program) -> FusedStep | None:
        return find_fused_step(program, self._device)
