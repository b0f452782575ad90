"""FSDP2 may keep a module's weights gathered after a forward pass, and then misses any change to their shards."""

from collections.abc import Iterable
from typing import Any

import torch

from steprule.torch.shards import is_dtensor


def drop_gathered_copies(params: Iterable[torch.Tensor]) -> None:
    """Reshards each FSDP module that holds any of these, so that its next forward pass gathers them again."""
    ours = {id(param) for param in params if is_dtensor(param)}
    if not ours:
        return
    # No parameter leads back to its module, and a gathered module shows only the copies. These imports are slow.
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    for module in list(_module_state_mapping):
        if isinstance(module, FSDPModule) and not ours.isdisjoint(map(id, _shards_of(module))):
            module.reshard()


def _shards_of(module: Any) -> list[torch.Tensor]:
    state = module._get_fsdp_state()
    # Older versions of torch have one group at most.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [each.sharded_param for group in groups if group for each in group.fsdp_params]
