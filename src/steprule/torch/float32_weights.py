"""A model's state_dict in float32, out of and into 16-bit weights and their remainders."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from steprule.engine.inputs import State, naming
from steprule.engine.interrupts import uninterrupted
from steprule.engine.options import shows_average
from steprule.engine.state.creating import create_state
from steprule.engine.state.exact_weights import NewWeight, shown_value
from steprule.engine.state.members import Member
from steprule.engine.state.remainders import split
from steprule.graph.shapes import ELEMENT
from steprule.torch.arrays import TorchArrays, local
from steprule.torch.modes import replacing_weights
from steprule.torch.shards import is_dtensor

_ARRAYS = TorchArrays()
_WIDER = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.complex32: torch.complex64}


def export(model: nn.Module, members: Iterable[Member]) -> dict[str, Any]:
    entries, held = _entries_and_members(model, members)
    # Tied weights stay one tensor.
    copies: dict[Tensor, Tensor] = {}
    for name, tensor in entries.items():
        if not _is_weight(tensor, name):
            continue
        if tensor not in copies:
            copies[tensor] = tensor.detach().to(_WIDER.get(tensor.dtype, tensor.dtype), copy=True)
            if tensor in held:
                local(copies[tensor]).copy_(shown_value(held[tensor]))
        entries[name] = copies[tensor]
    return entries


def load(model: nn.Module, members: list[Member], state: State, weights: Mapping[str, Any]) -> None:
    if shows_average([member.group for member in members]):
        raise RuntimeError(
            "weights cannot be loaded while the parameters hold their average: "
            "call the optimizer's train(), or leave averaged_weights()"
        )
    entries, held = _entries_and_members(model, members)
    values, new_weights = _checked_values(entries, weights), []
    for tensor, value in values.items():
        member = held.get(tensor)
        # A remainder brings the rest of the state with it, which a frozen parameter must not pay for.
        if member and (tensor.requires_grad or member.state):
            with naming(member.name):
                new_weights.append(NewWeight(member, local(value)))
            values[tensor] = _ARRAYS.wrap(new_weights[-1].visible, tensor, ELEMENT)
        elif tensor.requires_grad and tensor.dtype in _WIDER:
            # Another optimizer may hold its remainder, and torch would round a tie the other way.
            visible, _ = split(_ARRAYS, local(value), local(tensor))
            values[tensor] = _ARRAYS.wrap(visible, tensor, ELEMENT)
    for name, entry in entries.items():
        entries[name] = values[entry] if _is_weight(entry, name) else weights[name]
    with uninterrupted(), replacing_weights(list(values)):
        model.load_state_dict(entries)
        for new_weight in new_weights:
            new_weight.install(state)
        # `get_state_dict` creates state only for an optimizer that has none, and a load then reads only what is there.
        if state:
            create_state((member for member in members if member.param.requires_grad or member.key in state), state)


def _entries_and_members(model: nn.Module, members: Iterable[Member]) -> tuple[dict[str, Any], dict[Tensor, Member]]:
    """The model's state_dict with its live tensors, and the optimizer's 16-bit parameters."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    # This comes first because it makes FSDP2 put its shards back in the model.
    entries = model.state_dict(keep_vars=True)
    by_param = {member.param: member for member in members}
    if by_param.keys().isdisjoint(model.parameters()):
        raise ValueError("the optimizer holds none of this model's parameters")
    held = {param: member for param, member in by_param.items() if param.dtype in _WIDER}
    listed = set(map(id, entries.values()))
    for name, param in model.named_parameters():
        if param in held and param.requires_grad and id(param) not in listed:
            raise ValueError(f"the model's state_dict() leaves out or replaces {name!r}, so its remainder has no place")
    return entries, held


def _is_weight(entry: object, name: str) -> TypeGuard[Tensor]:
    """A parameter or a buffer. A module's extra state is its own affair."""
    return isinstance(entry, Tensor) and name.rpartition(".")[2] != "_extra_state"


def _checked_values(entries: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[Tensor, Tensor]:
    """The value for each of the model's tensors. One name is enough for tied weights."""
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a state_dict, not {type(weights).__name__}")
    tensors = {name: entry for name, entry in entries.items() if _is_weight(entry, name)}
    given = {tensor for name, tensor in tensors.items() if name in weights}
    missing = [name for name in entries if name not in weights and tensors.get(name) not in given]
    unknown = [name for name in weights if name not in entries]
    if missing or unknown:
        raise ValueError(f"the weights' names do not match the model's: missing {missing}, unknown {unknown}")
    values: dict[Tensor, Tensor] = {}
    for name, tensor in tensors.items():
        if name in weights:
            with naming(f"weights[{name!r}]"):
                _check_value(weights[name], tensor)
                value = _sharded_like(tensor, weights[name])
                if values.setdefault(tensor, value) is not value and not torch.equal(values[tensor], value):
                    raise ValueError("it is tied to another weight in the model, but their values differ")
    return values


def _check_value(value: object, tensor: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"it must be a tensor, not {type(value).__name__}")
    if value.shape != tensor.shape:
        raise ValueError(f"it has shape {tuple(value.shape)}, not {tuple(tensor.shape)}")
    if value.layout != tensor.layout:
        raise ValueError(f"it has layout {value.layout}, not {tensor.layout}")
    if (value.is_floating_point(), value.is_complex()) != (tensor.is_floating_point(), tensor.is_complex()):
        raise ValueError(f"it has dtype {value.dtype}, where the model has {tensor.dtype}")
    if value.is_meta or tensor.is_meta:
        raise ValueError("it, or the model's tensor, is on the meta device and so holds no values")
    if is_dtensor(value) and not (is_dtensor(tensor) and value.device_mesh == tensor.device_mesh):
        raise ValueError("it is a DTensor on a mesh that the model's tensor is not on: pass its full_tensor()")


def _sharded_like(tensor: Tensor, value: Tensor) -> Tensor:
    """A plain value for a DTensor is the whole of it, from which each rank takes its own shard."""
    if not is_dtensor(tensor):
        return value
    if is_dtensor(value):
        return value.redistribute(placements=tensor.placements)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value.detach(), tensor.device_mesh, tensor.placements, src_data_rank=None)
