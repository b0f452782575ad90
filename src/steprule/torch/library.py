"""torch's operations, where they differ from NumPy's."""

from collections.abc import Callable

import torch

from steprule.backends.arrays.library import ArrayLibrary, Operations

Operand = torch.Tensor | float


class TorchLibrary(ArrayLibrary):
    def cast(self, x: Operand, dtype: str) -> torch.Tensor:
        return torch.as_tensor(x, dtype=getattr(torch, dtype), device=getattr(x, "device", None))

    def constant(self, number: float, dtype: str, like: torch.Tensor) -> torch.Tensor:
        return torch.full((), number, dtype=getattr(torch, dtype), device=like.device)

    def overrides(self) -> Operations:
        # Given a plain number, torch's pow takes short cuts that go wrong at -inf.
        return {name: self._on_tensors(getattr(torch, name)) for name in ("maximum", "minimum", "pow")}

    def _on_tensors(self, operation: Callable[..., torch.Tensor]) -> Callable[[Operand, Operand], torch.Tensor]:
        def call(a: Operand, b: Operand) -> torch.Tensor:
            like = a if isinstance(a, torch.Tensor) else b
            assert isinstance(like, torch.Tensor)
            return operation(*(torch.as_tensor(x, dtype=like.dtype, device=like.device) for x in (a, b)))

        return call


TORCH = TorchLibrary(torch)
