"""Notices a wrapper, such as DeepSpeed's ZeRO, that has put pieces of flat buffers in the parameters' place."""

import weakref
from collections.abc import Iterable

import torch


class FlatPieces:
    """Such a wrapper says nothing, and leaves none of the parameters that the optimizer was given in its groups."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        # Sizes by identity. A reference would keep a replaced weight alive, and `swap_tensors` refuses a weak one.
        self._given: dict[int, torch.Size] = {}
        self._given_only_vectors = True

    def note_given(self, params: Iterable[torch.Tensor]) -> None:
        for param in params:
            self._given[id(param)] = param.size()
            self._given_only_vectors &= param.ndim == 1

    def includes(self, param: torch.Tensor) -> bool:
        optimizer = self._optimizer()
        if optimizer is None or not self._is_new_vector(param):
            return False
        members = [group["params"] for group in optimizer.param_groups]
        if self._given_only_vectors and sum(map(len, members)) >= len(self._given):
            return False
        return all(self._is_new_vector(each) for params in members for each in params)

    def _is_new_vector(self, param: torch.Tensor) -> bool:
        # A piece may have the identity of a parameter that has been freed. A lazy parameter began empty.
        return param.ndim == 1 and self._given.get(id(param)) not in (param.size(), (0,))
