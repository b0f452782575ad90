"""Parameters that are spread over processes: DTensor (FSDP2) and ZeroRedundancyOptimizer."""

import inspect
import math
import sys
from typing import Any

import torch
import torch.distributed as dist

from steprule.engine.host import Sharding


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def sharding_of(param: Any) -> Sharding:
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError("a DTensor with a Partial placement holds no weights that can be stepped")
    split = [(axis, placement) for axis, placement in enumerate(param.placements) if not placement.is_replicate()]
    groups = tuple(param.device_mesh.get_group(axis) for axis, _ in split)
    return Sharding(groups, all(placement.dim == 0 for _, placement in split))


def local_gradient(param: Any, grad: Any) -> torch.Tensor:
    if not is_dtensor(grad):
        raise ValueError("it is a DTensor, but its gradient is not")
    if grad.placements != param.placements:
        grad = grad.redistribute(param.device_mesh, param.placements)
    return shard(grad)


def shard(tensor: Any) -> torch.Tensor:
    local = tensor.to_local()
    # A pending collective hides behind a wrapper.
    return local.wait() if hasattr(local, "wait") else local


def like_parameter(local: torch.Tensor, param: Any, per_block: bool) -> torch.Tensor:
    shape = (param.shape[0], local.shape[1]) if per_block else (*param.shape, *local.shape[param.ndim :])
    strides = param.stride() if shape == param.shape else tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    return type(param).from_local(local, param.device_mesh, param.placements, shape=torch.Size(shape), stride=strides)


def enclosing_partition() -> Any:
    """The process group of the ZeroRedundancyOptimizer that is constructing us, if one is. It does not tell us itself."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe()
    while module and frame:
        if frame.f_globals is vars(module) and isinstance(frame.f_locals.get("self"), module.ZeroRedundancyOptimizer):
            return frame.f_locals["self"].process_group
        frame = frame.f_back
    return None


def add_over_processes(totals: list[tuple[Sharding | None, Any]], partition: Any) -> Any:
    """A replicated tensor counts once, because only the groups over which it is split are summed."""
    by_groups: dict[tuple[Any, ...], Any] = {}
    for sharding, total in totals:
        groups = sharding.groups if sharding else ()
        by_groups[groups] = _add(by_groups.get(groups, 0.0), total)
    whole: Any = 0.0
    # Every process must reduce in the same order.
    for groups in sorted(by_groups, key=lambda groups: [group.group_name for group in groups]):
        whole = _add(whole, _all_reduce(by_groups[groups], groups))
    return whole if partition is None else _all_reduce(whole, (partition,))


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        return a + b if isinstance(b, float) or a else b
    return a + (b if isinstance(b, float) else b.to(a.device, non_blocking=a.is_cuda))


def _all_reduce(total: Any, groups: tuple[Any, ...]) -> Any:
    for group in groups:
        if isinstance(total, float):
            on_cpu = "cpu" in dist.get_backend_config(group)
            total = torch.tensor(
                total, dtype=torch.float64, device="cpu" if on_cpu else torch.accelerator.current_accelerator()
            )
        dist.all_reduce(total, group=group)
    return total
