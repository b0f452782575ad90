"""Refuses to accumulate gradients that DistributedDataParallel has not averaged, as replicas would drift apart."""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from steprule.torch.shards import in_several_processes

# Whether each watched wrapper's last training pass was outside `no_sync()`.
_synced: "weakref.WeakKeyDictionary[DistributedDataParallel, bool]" = weakref.WeakKeyDictionary()


def watch_wrappers() -> None:
    """No parameter leads back to its wrapper, so the wrappers are looked for among all objects."""
    if not in_several_processes():
        return
    for found in gc.get_objects():
        # A wrapper whose constructor failed has no flag.
        is_wrapper = issubclass(type(found), DistributedDataParallel) and "require_backward_grad_sync" in vars(found)
        if is_wrapper and found not in _synced:
            _synced[found] = found.require_backward_grad_sync
            found.register_forward_pre_hook(_note_pass)


def _note_pass(wrapper: Any, _: Any) -> None:
    if torch.is_grad_enabled():
        _synced[wrapper] = wrapper.require_backward_grad_sync


def check_averaged(params: Iterable[torch.Tensor]) -> None:
    for wrapper, synced in _synced.items():
        if not synced and any(param.grad is not None for param in set(wrapper.parameters()).intersection(params)):
            raise RuntimeError(
                "accumulate cannot take gradients from DistributedDataParallel's no_sync(), which are not averaged: "
                "leave no_sync() out, or leave accumulate out and call step() only after a batch that syncs"
            )
