"""Tensors, as the engine needs to see them."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from steprule.engine.host import Geometry, Host, Path, Sharding, geometry
from steprule.engine.probe import Probe
from steprule.kernels.chunks import Table
from steprule.torch import shards
from steprule.torch.probe import native_probe

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}


@cache
def device_route(device: torch.device) -> tuple[Path, str]:
    if device.type == "cpu":
        return "cpu", "dense CPU tensors"
    if device.type != "cuda":
        return "array", f"batched torch._foreach operations, as there is no kernel for {device.type}"
    if find_spec("triton") is None:
        return "array", "batched torch._foreach operations, as Triton is not installed"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "array", "batched torch._foreach operations, as the kernels need an NVIDIA GPU of sm_80 or later"
    return "gpu", "dense CUDA tensors"


def _extreme(of_tensors: Callable[..., Any], bound: str) -> Callable[..., Any]:
    def extreme(a: Any, b: Any) -> Any:
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            return of_tensors(a, b)
        return a.clamp(**{bound: b}) if isinstance(a, torch.Tensor) else b.clamp(**{bound: a})

    return extreme


def _foreach(name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(torch, f"_foreach_{name}")(*args, **kwargs)


def _one_by_one(name: str, *args: Any, **kwargs: Any) -> list[Any]:
    """A subclass may know nothing of the foreach operations."""
    name = {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}.get(name, name)
    columns = (arg if isinstance(arg, list) else [arg] * len(args[0]) for arg in args)
    return [getattr(tensor, name)(*rest, **kwargs) for tensor, *rest in zip(*columns, strict=True)]


class TorchHost(Host):
    """`partition` is the process group over which whole parameters are shared out, as ZeRO does."""

    xp, array_type = torch, torch.Tensor
    overrides = {  # noqa: RUF012
        "maximum": _extreme(torch.maximum, "min"),
        "minimum": _extreme(torch.minimum, "max"),
    }

    def __init__(self, partition: Any = None) -> None:
        self.partition = partition
        self.norm_group: shards.Peers | None = None
        self._graph_owners: set[Any] = set()

    def probe(self) -> Probe:
        return native_probe() or Probe(self.describe)

    def threads(self) -> int:
        return torch.get_num_threads()

    def state_key(self, position: int, param: Any) -> Hashable:
        return param

    def is_array(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor)

    def local(self, array: Any) -> Any:
        if type(array) not in _PLAIN_TYPES:
            if not isinstance(array, torch.Tensor):
                return array
            if shards.is_dtensor(array):
                array = shards.shard(array)
        return torch.view_as_real(array) if array.is_complex() else array

    def wrap(self, local: Any, param: Any, per_block: bool) -> Any:
        if param.is_complex() and not per_block and local.dtype == param.dtype.to_real():
            local = torch.view_as_complex(local)
        return shards.like_parameter(local, param, per_block) if shards.is_dtensor(param) else local

    def geometry(self, local: Any) -> Geometry:
        if local.layout != torch.strided:
            raise ValueError(f"it must be a dense tensor, not {local.layout}")
        return geometry(local.shape, local.stride())

    def dtype(self, local: Any) -> str:
        return _DTYPE_NAMES[local.dtype]

    def route(self, param: Any, settings: Mapping[str, Any]) -> tuple[Path, str]:
        shards.check_not_flattened(param, settings)
        local = self.local(param)
        if settings.get("differentiable"):
            return "array", "differentiable=True"
        if type(local) not in _PLAIN_TYPES:
            return "array", f"the tensor subclass {type(local).__name__}"
        path, reason = device_route(local.device)
        return (path, reason) if path == "array" or self.is_plain(local) else ("array", "a lazy view")

    def address(self, local: Any) -> int:
        return local.data_ptr()

    def is_plain(self, local: Any) -> bool:
        return (
            type(local) in _PLAIN_TYPES
            and local.layout == torch.strided
            and not local.is_neg()
            and (local.is_cpu or local.is_cuda)
            and (not local.numel() or _has_memory(local))
        )

    def memory_fault(self, local: Any, written: bool) -> str | None:
        if type(local) not in _PLAIN_TYPES or not (local.is_cpu or local.is_cuda):
            return None
        shape = self.geometry(local)
        if not shape.size:
            return None
        if (
            written
            and not shape.dense
            and any(extent > 1 and not stride for extent, stride in zip(shape.shape, shape.strides, strict=True))
        ):
            return "several of its elements share one place in memory"
        try:
            room = local.untyped_storage().nbytes()
        except (RuntimeError, NotImplementedError):
            return None
        return (
            "its memory has been freed or shrunk"
            if room < (local.storage_offset() + shape.reach) * local.itemsize
            else None
        )

    def empty(self, like: Any, dtype: str, shape: tuple[int, ...] | None = None) -> Any:
        if shape is not None:
            return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
        layout = torch.preserve_format if self.geometry(like).dense else torch.contiguous_format
        return torch.empty_like(like, dtype=getattr(torch, dtype), memory_format=layout)

    def counter(self, value: Any, like: Any, path: Path, copy: bool) -> Any:
        device = like.device if path == "gpu" else "cpu"
        if not isinstance(value, torch.Tensor):
            return torch.full((), float(value), dtype=torch.float64, device=device)
        value = self.local(value)
        value = value.detach().reshape(()) if value.ndim or value.requires_grad else value
        value = value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)
        return value.to(device, torch.float64, copy=copy)

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def assign(self, target: Any, value: Any) -> None:
        target.copy_(value) if isinstance(value, torch.Tensor) else target.fill_(value)

    def gradient(self, param: Any, grad: Any) -> Any:
        if shards.is_dtensor(param):
            grad = shards.local_gradient(param, grad)
        if grad.layout != torch.strided or grad.is_conj() or grad.is_neg():
            grad = grad.to_dense().resolve_conj().resolve_neg()
        return self.local(grad)

    def fill(self, counters: list[Any], value: float) -> None:
        torch._foreach_copy_(counters, [counters[0].new_full((), value)] * len(counters))

    def is_strided(self, array: Any) -> bool:
        return array.layout == torch.strided

    def is_shared(self, value: Any) -> bool:
        return type(value) in _PLAIN_TYPES and value.is_cpu and self.is_strided(value) and value.is_shared()

    def usable_state(self, state: Mapping[str, Any], weight: Any) -> Mapping[str, Any]:
        usable = dict(state)
        for key, value in state.items():
            if self.is_array(value) and value.is_meta and not weight.is_meta:
                del usable[key]
            elif self.is_array(value) and not self.is_strided(value):
                usable[key] = value.to_dense()
        return usable

    def is_sparse(self, grad: Any) -> bool:
        return isinstance(grad, torch.Tensor) and grad.is_sparse

    def sparse_rows(self, grad: Any) -> tuple[Any, Any]:
        grad = (grad if grad.sparse_dim() == 1 else grad.to_dense().to_sparse(1)).coalesce()
        rows = grad.indices()[0]
        # torch builds sparse tensors without checking them.
        if len(rows) and not 0 <= (ends := rows.aminmax()).min.item() <= ends.max.item() < len(grad):
            raise ValueError("its sparse gradient names a row that does not exist")
        return rows, self.local(grad.values().resolve_conj().resolve_neg().contiguous())

    def hides_sign(self, param: Any) -> bool:
        return bool(param.numel() == 1)

    def launcher(self, path: Path, like: Any, table: Table, sizes: Table) -> Any:
        if path == "cpu":
            return super().launcher(path, like, table, sizes)
        from steprule.kernels.gpu import GpuLauncher

        return GpuLauncher(table, sizes, like.device, self._graph_owners)

    def batched(self, arrays: list[Any]) -> Callable[..., Any]:
        return _foreach if set(map(type, arrays)) <= set(_PLAIN_TYPES) else _one_by_one

    def is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not value.is_cpu

    def sharding(self, param: Any) -> Sharding | None:
        return shards.sharding_of(param, self.norm_group) if shards.is_dtensor(param) else None

    def add_up(self, totals: list[tuple[Sharding | None, Any]]) -> Any:
        return shards.add_over_processes(totals, self.partition or self.norm_group)

    def announce_write(self, params: list[Any]) -> None:
        torch.autograd.graph.increment_version(params)


def _has_memory(tensor: torch.Tensor) -> bool:
    """False for torch's stand-ins: zero tensors, and the wrappers of torch.func."""
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False
