"""Parameters that are spread over processes: DTensor (FSDP2) and ZeroRedundancyOptimizer."""

import inspect
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from steprule.engine.host import Sharding


class Peers(NamedTuple):
    """A process group, and the device on which each of its members takes part in a sum."""

    group: Any
    device: torch.device


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def sharding_of(param: Any, norm_group: Peers | None) -> Sharding:
    _check_placements(param)
    mesh = param.device_mesh
    if norm_group is not None:
        together = set(dist.get_process_group_ranks(norm_group.group)).intersection(mesh.mesh.flatten().tolist())
        if len(together) > 1:
            raise ValueError(
                f"ranks {sorted(together)} are both in its mesh and in norm_group, so it would count twice"
            )
    split = [(axis, placement) for axis, placement in enumerate(param.placements) if not placement.is_replicate()]
    groups = tuple(Peers(mesh.get_group(axis), torch.device(mesh.device_type)) for axis, _ in split)
    return Sharding(groups, all(placement.dim == 0 for _, placement in split))


def _check_placements(param: Any) -> None:
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError("a DTensor with a Partial placement holds no weights that can be stepped")


def local_gradient(param: Any, grad: Any) -> torch.Tensor:
    if not is_dtensor(grad):
        raise ValueError("it is a DTensor, but its gradient is not")
    if grad.placements != param.placements:
        _check_placements(param)
        grad = grad.redistribute(param.device_mesh, param.placements)
    return shard(grad)


def shard(tensor: Any) -> torch.Tensor:
    # The private attribute is several times cheaper than to_local(), but is not linked to the autograd graph.
    local = None if torch.is_grad_enabled() else getattr(tensor, "_local_tensor", None)
    if local is None:
        local = tensor.to_local()
    # A pending collective hides behind a wrapper.
    return local if type(local) is torch.Tensor or not hasattr(local, "wait") else local.wait()


def like_parameter(local: torch.Tensor, param: Any, per_block: bool) -> torch.Tensor:
    shape = (param.shape[0], local.shape[1]) if per_block else (*param.shape, *local.shape[param.ndim :])
    strides = param.stride() if shape == param.shape else tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    return type(param).from_local(local, param.device_mesh, param.placements, shape=torch.Size(shape), stride=strides)


def check_not_flattened(param: Any, settings: Mapping[str, Any]) -> None:
    """FullyShardedDataParallel (FSDP1) gives the optimizer plain tensors, and no way to reach their other shards."""
    if not getattr(param, "_fsdp_flattened", False):
        return
    if settings["max_grad_norm"] is not None:
        reason = "hides its other shards from max_grad_norm"
    elif settings["state_dtype"] == "int8" or param.itemsize == 2:
        reason = "cannot save 8-bit state or the remainders of 16-bit weights"
    else:
        return
    raise ValueError(f"FullyShardedDataParallel {reason}: use fully_shard (FSDP2)")


def enclosing_partition() -> Peers | None:
    """The peers of the ZeroRedundancyOptimizer that is constructing us, if one is. It does not tell us itself."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    frame = inspect.currentframe()
    while module and frame:
        owner = frame.f_locals.get("self") if frame.f_globals is vars(module) else None
        if isinstance(owner, module.ZeroRedundancyOptimizer):
            # Our own share may be empty, so the device comes from the whole model.
            first = next(param for group in owner.param_groups for param in group["params"])
            return Peers(owner.process_group, first.device)
        frame = frame.f_back
    return None


def norm_peers(group: Any, groups: list[dict[str, Any]]) -> Peers:
    """The peers that `norm_group=` names."""
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"norm_group must be a process group that this rank belongs to, not {group!r}")
    if groups[0]["max_grad_norm"] is None:
        raise ValueError("norm_group says where the norm is summed, so it needs max_grad_norm")
    # The parameters cannot say: this rank may have none, or hold them on another device than its peers do.
    return Peers(group, torch.device("cpu" if "cpu" in dist.get_backend_config(group) else "cuda"))


def add_over_processes(totals: list[tuple[Sharding | None, Any]], partition: Peers | None) -> Any:
    """A replicated tensor counts once, because only the groups over which it is split are summed.

    Groups are reduced in the order of the parameters, which all processes share. The groups' names they do not.
    """
    by_groups: dict[tuple[Peers, ...], Any] = {}
    for sharding, total in totals:
        groups = sharding.groups if sharding else ()
        by_groups[groups] = _add(by_groups.get(groups, 0.0), total)
    whole: Any = 0.0
    for groups, total in by_groups.items():
        whole = _add(whole, _all_reduce(total, groups))
    return whole if partition is None else _all_reduce(whole, (partition,))


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, float):
        return a + b if isinstance(b, float) or a else b
    return a + (b if isinstance(b, float) else b.to(a.device, non_blocking=a.is_cuda))


def _all_reduce(total: Any, groups: tuple[Peers, ...]) -> Any:
    for group, device in groups:
        # Every process must send the same dtype, whichever path its own tensors took.
        if isinstance(total, float):
            total = torch.full((), total, dtype=torch.float64, device=device)
        total = total.to(device, torch.float64)
        dist.all_reduce(total, group=group)
    return total
