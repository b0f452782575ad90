"""Loads a torch.distributed.checkpoint whose optimizer state is in another format than the loading optimizer's."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed.tensor as dtensor
from torch.distributed.checkpoint import DefaultLoadPlanner, Metadata, TensorStorageMetadata

from steprule.engine.block_order import SPLIT_BLOCKS
from steprule.engine.inputs import naming
from steprule.torch import shards

Path = tuple[str | int, ...]


class AsSavedPlanner(DefaultLoadPlanner):
    """`load(contents, checkpoint_id=..., planner=AsSavedPlanner())` reads optimizer state as it was saved.

    torch's own planner reads the entries that the loading optimizer has, and fails if the saved one had others.
    The optimizer converts what was read when it is given it, as it does with any checkpoint.
    """

    def set_up_planner(
        self, state_dict: dict[str, Any], metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        if metadata is not None:
            saved: dict[Path, dict[str, Any]] = defaultdict(dict)
            for key, (*owner, name) in (metadata.planner_data or {}).items():
                saved[tuple(owner)][name] = metadata.state_dict_metadata[key]
            _match(state_dict, (), saved)
        super().set_up_planner(state_dict, metadata, is_coordinator)


def _match(contents: Any, path: Path, saved: dict[Path, dict[str, Any]]) -> None:
    if not isinstance(contents, dict | list):
        return
    if isinstance(contents, list) or not {"state", "param_groups"} <= contents.keys():
        for key, value in enumerate(contents) if isinstance(contents, list) else contents.items():
            _match(value, (*path, key), saved)
        return
    for name, state in contents["state"].items():
        if entries := saved.get((*path, "state", str(name))):
            with naming(f"parameter {name!r}"):
                contents["state"][name] = {key: _room_for(key, entry, state) for key, entry in entries.items()}
    for index in range(len(contents["param_groups"])):
        if entries := saved.get((*path, "param_groups", index)):
            contents["param_groups"][index] = {key: _room_for(key, entry, {}) for key, entry in entries.items()}


def _room_for(key: str, entry: Any, state: dict[str, Any]) -> torch.Tensor | None:
    """An empty tensor, split as this parameter's `state` is. Anything that is not a tensor needs no room."""
    if not isinstance(entry, TensorStorageMetadata):
        return None
    shape, dtype = entry.size, entry.properties.dtype
    # A slot of rows or columns is split in a way of its own. Anything else is split as the weight is.
    split = list(filter(shards.is_dtensor, state.values()))
    like = state[key] if shards.is_dtensor(state.get(key)) else max(split, key=torch.numel, default=None)
    if not shape:
        return torch.empty(shape, dtype=dtype, device="cpu")
    if like is None:
        # 8-bit codes that were saved without their order are taken to follow this weight's, as the state here does.
        alike = (each for each in state.values() if isinstance(each, torch.Tensor) and each.shape == shape)
        if (plain := next(alike, None)) is not None:
            return torch.empty_like(plain, dtype=dtype, device="cpu")
        return torch.empty(shape, dtype=dtype, device="cpu")
    if shape[0] != like.shape[0]:
        raise ValueError(SPLIT_BLOCKS)
    room = dtensor.empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements)
    # Offloaded state may not fit on the mesh's device.
    return room.to(like.device)
