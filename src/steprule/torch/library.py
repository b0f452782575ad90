"""torch's operations, where they differ from NumPy's."""

from collections.abc import Callable
from functools import cache

import torch

from steprule.backends.arrays.device import Device
from steprule.backends.arrays.library import ArrayLibrary, Operations
from steprule.torch.device import SCALED_SUMS, TorchDevice

Operand = torch.Tensor | float


class TorchLibrary(ArrayLibrary):
    def device_of(self, x: torch.Tensor) -> Device | None:
        # Autograd refuses operations that write into a buffer.
        return None if self.is_wrapper(x) or torch.is_grad_enabled() else _device(x.device)

    def is_wrapper(self, x: torch.Tensor) -> bool:
        """What a view of such a subclass is, is up to the subclass. Lazy devices have no real views either."""
        has_own_operations = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        return has_own_operations or x.device.type not in ("cpu", "cuda", "mps", "xpu")

    def strides(self, x: torch.Tensor) -> tuple[int, ...]:
        return x.stride()

    def cast(self, x: Operand, dtype: str) -> torch.Tensor:
        return torch.as_tensor(x, dtype=getattr(torch, dtype), device=getattr(x, "device", None))

    def constant(self, number: float, dtype: str, like: torch.Tensor) -> torch.Tensor:
        return torch.full((), number, dtype=getattr(torch, dtype), device=like.device)

    def waits_for_launches(self, x: torch.Tensor) -> bool:
        return not x.is_cpu

    def add_product(
        self, keep: float, x: torch.Tensor, scale: float, left: torch.Tensor, right: torch.Tensor,
        room: torch.Tensor | None = None,
    ) -> torch.Tensor:  # fmt: skip
        if not scale:
            # In bfloat16, baddbmm would then ignore `keep` too.
            return torch.mul(x, keep, out=room)
        return torch.baddbmm(x, left, right, beta=keep, alpha=scale, out=room)

    def add_identity(self, x: torch.Tensor, scale: float, room: torch.Tensor | None = None) -> torch.Tensor:
        result = x.clone() if room is None else room.copy_(x)
        result.diagonal(dim1=-2, dim2=-1).add_(scale)
        return result

    def has_bfloat16(self, like: torch.Tensor) -> bool:
        if like.is_cuda and torch.version.hip:
            # Capabilities cannot tell: gfx906 and gfx90a are both (9, 0).
            architecture = torch.cuda.get_device_properties(like.device).gcnArchName
            return not architecture.startswith(("gfx8", "gfx900", "gfx906", "gfx10"))
        if like.is_cuda:
            return torch.cuda.get_device_capability(like.device) >= (8, 0)
        return like.is_cpu and _cpu_has_bfloat16()

    def overrides(self) -> Operations:
        # Given a plain number, torch's pow takes short cuts that go wrong at -inf.
        return {name: self._on_tensors(getattr(torch, name)) for name in ("maximum", "minimum", "pow")} | SCALED_SUMS

    def _on_tensors(self, operation: Callable[..., torch.Tensor]) -> Callable[[Operand, Operand], torch.Tensor]:
        def call(a: Operand, b: Operand) -> torch.Tensor:
            like = a if isinstance(a, torch.Tensor) else b
            assert isinstance(like, torch.Tensor)
            return operation(*(torch.as_tensor(x, dtype=like.dtype, device=like.device) for x in (a, b)))

        return call


@cache
def _device(device: torch.device) -> TorchDevice:
    return TorchDevice(TORCH, device)


@cache
def _cpu_has_bfloat16() -> bool:
    # oneDNN also says yes where it would only emulate the instructions, and no where it has been told to avoid them.
    features = torch.cpu.get_capabilities()
    has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


TORCH = TorchLibrary(torch)
