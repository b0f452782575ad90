"""Tensors, gradients and state, as the engine needs to see them."""

from collections.abc import Hashable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from steprule.backends.arrays.library import ArrayLibrary
from steprule.engine.geometry import Geometry, geometry
from steprule.engine.host import Path
from steprule.graph.shapes import ELEMENT, Shape, Varies
from steprule.torch import shards
from steprule.torch.library import TORCH

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}


def local(array: Tensor) -> Tensor:
    if type(array) not in PLAIN_TYPES:
        if not isinstance(array, Tensor):
            return array
        if shards.is_dtensor(array):
            array = shards.shard(array)
    return torch.view_as_real(array) if array.is_complex() else array


def densified(tensor: Tensor) -> Tensor:
    if tensor.is_sparse and 0 in tensor._values().stride():
        # torch's own conversion would drop these values.
        values = tensor._values().clone(memory_format=torch.contiguous_format)
        tensor = torch.sparse_coo_tensor(tensor._indices(), values, tensor.shape, check_invariants=False)
    return tensor.to_dense()


@cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have none."""
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


class HostNumber(Tensor):
    """A counter or scalar slot of a weight whose device has no float64. It stays behind when a trainer moves state."""

    # What is computed from it is an ordinary tensor.
    __torch_function__ = torch.nn.Parameter.__torch_function__

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone().as_subclass(HostNumber)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        target = torch.empty((), dtype=torch.float32, device="cpu").to(*args, **kwargs)
        return super().to(*args, **kwargs) if has_float64(target.device) else self


class TorchArrays:
    library: ArrayLibrary = TORCH
    local = staticmethod(local)

    def is_array(self, value: object) -> bool:
        return isinstance(value, Tensor)

    def awaits_shape(self, param: Tensor) -> bool:
        return torch.nn.parameter.is_lazy(param)

    def is_frozen(self, param: Tensor) -> bool:
        return isinstance(param, torch.nn.Parameter) and not param.requires_grad and param.grad is None

    def wrap(self, local: Tensor, param: Tensor, varies: Varies) -> Tensor:
        if param.is_complex() and varies is ELEMENT and local.dtype == param.dtype.to_real():
            local = torch.view_as_complex(local)
        return shards.like_parameter(local, param, varies) if shards.is_dtensor(param) else local

    def geometry(self, local: Tensor) -> Geometry:
        if local.layout != torch.strided:
            raise ValueError(f"it must be a dense tensor, not {local.layout}")
        return geometry(local.shape, local.stride())

    def dtype(self, local: Tensor) -> str:
        return _DTYPE_NAMES[local.dtype]

    def address(self, local: Tensor) -> int:
        return local.data_ptr()

    def place(self, local: Tensor) -> int | None:
        if TORCH.is_wrapper(local) or not _has_memory(local):
            return None
        if local.is_cpu or local.is_cuda:
            return local.data_ptr()
        # On Apple's GPUs, a pointer only names a buffer. So each buffer gets 64 GB of the scale.
        buffer = local.untyped_storage().data_ptr() // 16 % 2**26
        return buffer * 2**36 + int(local.storage_offset()) * local.itemsize

    def is_plain(self, local: Tensor) -> bool:
        return (
            type(local) in PLAIN_TYPES
            and local.layout == torch.strided
            and not local.is_neg()
            and (local.is_cpu or local.is_cuda)
            and (not local.numel() or _has_memory(local))
        )

    def has_values(self, local: Tensor) -> bool:
        return not local.is_meta

    def memory_fault(self, local: Tensor, written: bool) -> str | None:
        if type(local) not in PLAIN_TYPES or not (local.is_cpu or local.is_cuda):
            return None
        view = self.geometry(local)
        if not view.size:
            return None
        if written and not view.dense:
            axes = zip(view.shape, view.strides, strict=True)
            if any(extent > 1 and not stride for extent, stride in axes):
                return "several of its elements share one place in memory"
        try:
            room = local.untyped_storage().nbytes()
        except (RuntimeError, NotImplementedError):
            return None
        if room < (local.storage_offset() + view.reach) * local.itemsize:
            return "its memory has been freed or shrunk"
        return None

    def empty(self, like: Tensor, dtype: str, shape: Shape | None = None) -> Tensor:
        if shape is not None:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
        layout = torch.preserve_format if self.geometry(like).dense else torch.contiguous_format
        return torch.empty_like(like, dtype=getattr(torch, dtype), memory_format=layout)

    def assign(self, target: Tensor, value: Tensor | float) -> None:
        if isinstance(value, Tensor):
            target.copy_(value)
        else:
            target.fill_(value)


class TorchGradients:
    def dense(self, param: Tensor, grad: Tensor) -> Tensor:
        if shards.is_dtensor(param):
            grad = shards.local_gradient(param, grad)
        if grad.layout != torch.strided or grad.is_conj() or grad.is_neg():
            grad = densified(grad).resolve_conj().resolve_neg()
        return local(grad)

    def is_ordinary(self, grad: Tensor) -> bool:
        return type(grad) is Tensor and grad.layout == torch.strided

    def may_hide_sign(self, param: Tensor) -> bool:
        return param.numel() == 1

    def is_sparse(self, grad: object) -> bool:
        return isinstance(grad, Tensor) and grad.is_sparse

    def sparse_rows(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        grad = (grad if grad.sparse_dim() == 1 else densified(grad).to_sparse(1)).coalesce()
        rows = grad.indices()[0]
        # torch builds sparse tensors without checking them.
        if len(rows) and not 0 <= (ends := rows.aminmax()).min.item() <= ends.max.item() < len(grad):
            raise ValueError("its sparse gradient names a row that does not exist")
        return rows, local(grad.values().resolve_conj().resolve_neg().contiguous())


class TorchStateKeeping:
    def key(self, position: int, param: Tensor) -> Hashable:
        return param

    def usable(self, state: Mapping[str, object], weight: Tensor) -> Mapping[str, object]:
        usable = dict(state)
        for key, value in state.items():
            if isinstance(value, Tensor) and value.is_meta and not weight.is_meta:
                del usable[key]
            elif isinstance(value, Tensor) and value.layout != torch.strided:
                usable[key] = densified(value)
        return usable

    def is_shared(self, value: object) -> bool:
        is_plain = isinstance(value, Tensor) and type(value) in PLAIN_TYPES and value.layout == torch.strided
        return is_plain and value.is_cpu and value.is_shared()  # type: ignore[attr-defined]

    def counter(self, value: Tensor | float, like: Tensor, path: Path, copy: bool = False) -> Tensor:
        device = like.device if path == "gpu" else "cpu"
        if isinstance(value, Tensor):
            number = local(value)
            if number.ndim or number.requires_grad:
                number = number.detach().reshape(())
            if type(number) is not Tensor:
                number = number.to(device).as_subclass(Tensor)
            # It is widened only once it has left a device that may have no float64.
            number = number.to(device).to(torch.float64, copy=copy)
        else:
            number = torch.full((), float(value), dtype=torch.float64, device=device)
        return number if has_float64(like.device) else number.as_subclass(HostNumber)

    def set_counters(self, counters: list[Tensor], value: float) -> None:
        torch._foreach_copy_(counters, [counters[0].new_full((), value)] * len(counters))


def _has_memory(tensor: Tensor) -> bool:
    """False for torch's stand-ins: zero tensors, and the wrappers of torch.func."""
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False
