"""Parameters that are spread over processes: DTensor (FSDP2), ZeroRedundancyOptimizer and `norm_group`."""

import inspect
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from steprule.engine.host import Sharding, Split
from steprule.graph.shapes import BLOCK, ELEMENT, Shape, Varies, shape_of, summed_axes
from steprule.program import Program
from steprule.torch.flat_pieces import FlatPieces

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Peers(NamedTuple):
    """A process group, and the device on which each of its members takes part in a sum."""

    group: "dist.ProcessGroup"
    device: torch.device


def in_several_processes() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class TorchProcesses:
    """`zero_peers` share out whole parameters under ZeRO, and `norm_group` are those that the user has named."""

    def __init__(self, zero_peers: Peers | None = None, flat_pieces: FlatPieces | None = None) -> None:
        self.zero_peers, self._flat_pieces = zero_peers, flat_pieces
        self.norm_group: Peers | None = None

    @property
    def norm_peers(self) -> Peers | None:
        return self.zero_peers or self.norm_group

    def are_several(self) -> bool:
        return in_several_processes()

    def sharding(self, param: Tensor) -> Sharding | None:
        if not is_dtensor(param):
            return None
        _check_placements(param)
        mesh = param.device_mesh
        if self.norm_group is not None:
            ranks = dist.get_process_group_ranks(self.norm_group.group)
            if len(both := set(ranks).intersection(mesh.mesh.flatten().tolist())) > 1:
                raise ValueError(
                    f"ranks {sorted(both)} are both in its mesh and in norm_group, so it would count twice"
                )
        device = torch.device(mesh.device_type)
        axes = {at: getattr(placement, "dim", None) for at, placement in enumerate(param.placements)}
        return tuple(Split(Peers(mesh.get_group(at), device), axis) for at, axis in axes.items() if axis is not None)

    def hides_shards(self, param: Tensor) -> bool:
        """FSDP1 and DeepSpeed give the optimizer plain tensors, and no way to reach their other shards."""
        return _is_from_fsdp1(param) or bool(self._flat_pieces and self._flat_pieces.includes(param))

    def check_whole(self, param: Tensor, program: Program, clips: bool) -> None:
        if not self.hides_shards(param):
            return
        rule, is_from_fsdp1 = program.variant.rule, _is_from_fsdp1(param)
        if clips:
            reason = "hides its other shards from max_grad_norm"
        elif rule.matrices_only or not program.is_elementwise:
            reason = f"hides its other shards from {rule.name}, which needs the whole tensor"
        elif is_from_fsdp1 and (program.compact_remainder or param.itemsize == 2):
            reason = "cannot save 8-bit state or the remainders of 16-bit weights"
        elif not is_from_fsdp1 and program.accumulates:
            reason = "may call step() once for each piece, so accumulate cannot count batches"
        elif not is_from_fsdp1 and (program.average or rule.average):
            reason = "keeps the model's own weights out of reach, so their average could not be shown"
        else:
            return
        if is_from_fsdp1:
            raise ValueError(f"FullyShardedDataParallel {reason}: use fully_shard (FSDP2)")
        raise ValueError(
            f"a wrapper such as DeepSpeed has replaced the parameters by flat pieces, and {reason}: "
            "use the wrapper's own setting if it has one, or fully_shard (FSDP2)"
        )

    def add_numbers(self, numbers: Sequence[Tensor | float], peers: Hashable) -> Sequence[Tensor]:
        assert isinstance(peers, Peers)
        return _all_reduced([_on_device(number, peers.device) for number in numbers], peers).unbind()

    def add_arrays(self, arrays: Sequence[Tensor], peers: Hashable) -> None:
        assert isinstance(peers, Peers)
        if any(array.requires_grad for array in arrays):
            raise ValueError("differentiable=True cannot follow a norm or a mean across the shards of a parameter")
        parts = _all_reduced(arrays, peers).split([array.numel() for array in arrays])
        torch._foreach_copy_(list(arrays), [part.view(array.shape) for part, array in zip(parts, arrays, strict=True)])

    def count_sharers(self, param: Tensor) -> int:
        if not is_dtensor(param):
            return 1
        return math.prod(param.device_mesh.size(at) for at, each in enumerate(param.placements) if hasattr(each, "dim"))

    def map_whole_matrices(self, function: Callable[[Tensor], Tensor], stack: Tensor, param: Tensor) -> Tensor:
        from torch.distributed.tensor import Shard

        assert is_dtensor(param)
        mesh, shape = param.device_mesh, torch.Size((len(stack), *param.shape))
        as_held = [_one_axis_later(each) for each in param.placements]
        shared_out = [Shard(0) if hasattr(each, "dim") else each for each in param.placements]

        def moved(local: Tensor, source: Sequence[Any], target: Sequence[Any]) -> Tensor:
            strides = (shape[1] * shape[2], shape[2], 1)
            spread = type(param).from_local(local.contiguous(), mesh, source, shape=shape, stride=strides)
            # Offloaded matrices travel by way of the mesh's device.
            return shard(spread.redistribute(mesh, target)).to(stack.device)

        return moved(function(moved(stack, as_held, shared_out)), shared_out, as_held)


def _is_from_fsdp1(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def _one_axis_later(placement: Any) -> Any:
    if not hasattr(placement, "dim"):
        return placement
    # FSDP2 over tensor parallelism splits an axis that is already split.
    extra = {"split_factor": placement.split_factor} if hasattr(placement, "split_factor") else {}
    return type(placement)(placement.dim + 1, **extra)


def _on_device(number: Tensor | float, device: torch.device) -> Tensor:
    return number if isinstance(number, Tensor) else torch.full((), number, dtype=torch.float64, device=device)


def _all_reduced(arrays: Sequence[Tensor], peers: Peers) -> Tensor:
    """In a row. Every process must send the same dtype, whichever path its own tensors took."""
    packed = torch.cat([array.to(peers.device, torch.float64).reshape(-1) for array in arrays])
    dist.all_reduce(packed, group=peers.group)
    return packed


def is_dtensor(value: object) -> "TypeGuard[DTensor]":
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _check_placements(param: "DTensor") -> None:
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError("a DTensor with a Partial placement holds no weights that can be stepped")


def local_gradient(param: "DTensor", grad: Tensor) -> Tensor:
    if not is_dtensor(grad):
        raise ValueError("it is a DTensor, but its gradient is not")
    if grad.placements == param.placements:
        return shard(grad)
    _check_placements(param)
    return shard(grad.redistribute(param.device_mesh, param.placements))


def shard(tensor: "DTensor") -> Tensor:
    # The private attribute is several times cheaper than to_local(), but is not linked to the autograd graph.
    local: Any = None if torch.is_grad_enabled() else getattr(tensor, "_local_tensor", None)
    if local is None:
        local = tensor.to_local()
    # A pending collective hides behind a wrapper.
    return local if type(local) is Tensor or not hasattr(local, "wait") else local.wait()


def like_parameter(local: Tensor, param: "DTensor", varies: Varies) -> "DTensor":
    """A piece of state, split as the parameter is. It is replicated where it lacks the axis that is split."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    shape: Shape
    lacking: tuple[int, ...]
    if varies is BLOCK:
        shape, lacking = (param.shape[0], local.shape[1]), ()
    else:
        shape = (*shape_of(varies, tuple(param.shape)), *local.shape[param.ndim :])
        lacking = summed_axes(ELEMENT, varies, param.ndim)
    placements = [Replicate() if getattr(each, "dim", None) in lacking else each for each in param.placements]
    strides = param.stride() if shape == param.shape else tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    spec = DTensorSpec(param.device_mesh, tuple(placements), TensorMeta(torch.Size(shape), strides, local.dtype))
    # `from_local` would move the state of an offloaded weight to the mesh's device.
    return type(param)(local, spec, requires_grad=local.requires_grad)


def enclosing_zero_peers() -> Peers | None:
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


def norm_peers(group: object, max_grad_norm: float | None) -> Peers:
    """The peers that `norm_group=` names."""
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError(f"norm_group must be a process group that this rank belongs to, not {group!r}")
    if max_grad_norm is None:
        raise ValueError("norm_group says where the norm is summed, so it needs max_grad_norm")
    # The parameters cannot say: this rank may have none, or hold them on another device than its peers do.
    return Peers(group, torch.device("cpu" if "cpu" in dist.get_backend_config(group) else "cuda"))
