"""Notices a wrapper, such as DeepSpeed, that has put copies or pieces of flat buffers in the parameters' place."""

import weakref
from collections.abc import Iterable

import torch


class FlatPieces:
    """Such a wrapper says nothing, and leaves none of the parameters that the optimizer was given in its groups."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)
        # Identities, which the model keeps in use. `swap_tensors` would refuse even a weak reference.
        self._given: set[int] = set()
        self._given_only_vectors = self._given_only_parameters = True

    def note_given(self, params: Iterable[torch.Tensor]) -> None:
        for param in params:
            self._given.add(id(param))
            self._given_only_vectors &= param.ndim == 1
            self._given_only_parameters &= isinstance(param, torch.nn.Parameter)

    def includes(self, param: torch.Tensor) -> bool:
        if param.ndim != 1 or id(param) in self._given:
            return False
        held = self._replacements()
        if self._given_only_vectors and len(held) >= len(self._given):
            return False
        return bool(held) and all(each.ndim == 1 for each in held)

    def holds_only_copies(self) -> bool:
        """Whether a model's parameters have all given way to tensors that no model holds, as master weights are."""
        held = self._replacements() if self._given_only_parameters else []
        return bool(held) and not any(isinstance(each, torch.nn.Parameter) for each in held)

    def _replacements(self) -> list[torch.Tensor]:
        """All that the groups hold, if none of it was given."""
        optimizer = self._optimizer()
        held = [param for group in optimizer.param_groups for param in group["params"]] if optimizer else []
        return held if self._given.isdisjoint(map(id, held)) else []
