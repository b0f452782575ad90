"""Steps each parameter as its gradient arrives, so that the gradients never all exist at once."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from steprule.engine.ema import EMA_DECAY, ema_decay_of, first_with_average
from steprule.engine.engine import Engine
from steprule.engine.inputs import Place, State, StepInputs, parameter_name
from steprule.storage.average import AVERAGE_COUNT
from steprule.torch.dispatch import outside_compiler
from steprule.torch.modes import without_autograd
from steprule.torch.shards import in_several_processes

_CONFLICTS = {
    "max_grad_norm": (None, "a global norm needs every gradient before the first update"),
    "accumulate": (1, "the sums would take the memory that it saves"),
    "differentiable": (False, "the update would change weights inside the graph that is being differentiated"),
}


def check_backward_settings(group: Mapping[str, Any]) -> None:
    for name, (allowed, reason) in _CONFLICTS.items():
        if group[name] != allowed:
            raise ValueError(f"step_in_backward cannot be combined with {name}: {reason}")
    if in_several_processes():
        raise ValueError("step_in_backward cannot run on several processes: gradients arrive before they are averaged")


# The hook that steps each parameter, by its identity. An optimizer that has been replaced may live on for long.
_active: "weakref.WeakValueDictionary[int, _Hook]" = weakref.WeakValueDictionary()


def take_over(params: Iterable[torch.Tensor]) -> None:
    """Stops any older optimizer from stepping these in backward."""
    for param in params:
        if hook := _active.pop(id(param), None):
            hook.remove()


class BackwardHooks:
    """One optimizer's hooks. They go when it does."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._hooks: dict[torch.Tensor, _Hook] = {}

    def follow(self, groups: Sequence[Mapping[str, Any]]) -> None:
        """Hooks new parameters, even frozen ones, and lets go of those that have left the groups."""
        places = _places(groups)
        for param in self._hooks.keys() - places.keys():
            self._hooks.pop(param).remove()
        for param, place in places.items():
            if param in self._hooks:
                self._hooks[param].move_to(place)
            # A lazy parameter can take no hook yet, so `step()` makes its first update.
            elif (param.is_floating_point() or param.is_complex()) and not is_lazy(param):
                take_over([param])
                self._hooks[param] = _active[id(param)] = _Hook(self._optimizer, param, place)

    def allow_next_gradients(self) -> None:
        for hook in self._hooks.values():
            hook.has_stepped = False

    def left_for_step(self, inputs: StepInputs) -> StepInputs:
        """Without the parameters that were stepped in backward, whose averages must not advance a second time."""
        if all(group.get(EMA_DECAY) is None for group in inputs.groups):
            return inputs
        pairs = enumerate(zip(inputs.params, inputs.grads, strict=True))
        return inputs.only_at([at for at, (param, grad) in pairs if grad is not None or not self._has_stepped(param)])

    def averaged_updates(self, state: State) -> float:
        """How many updates the averages had counted before this backward."""
        param = first_with_average(state)
        return 0.0 if param is None else float(state[param][AVERAGE_COUNT.key]) - self._has_stepped(param)

    def _has_stepped(self, param: Any) -> bool:
        return param in self._hooks and self._hooks[param].has_stepped


def _places(groups: Sequence[Mapping[str, Any]]) -> dict[torch.Tensor, Place]:
    places: dict[torch.Tensor, Place] = {}
    positions = count()
    for at, group in enumerate(groups):
        for index, param in enumerate(group["params"]):
            places.setdefault(param, Place(next(positions), at, index))
    return places


class _Hook:
    def __init__(self, optimizer: "weakref.ref[Any]", param: torch.Tensor, place: Place) -> None:
        self._optimizer, self._place = optimizer, place
        self._engine: Engine | None = None
        self.has_stepped = False
        trainable = param.requires_grad
        handle = param.requires_grad_().register_post_accumulate_grad_hook(self)
        param.requires_grad_(trainable)
        self.remove = weakref.finalize(optimizer(), handle.remove)

    def move_to(self, place: Place) -> None:
        if place != self._place:
            self._place, self._engine = place, None

    def _find_group(self, groups: Sequence[dict[str, Any]], param: torch.Tensor) -> dict[str, Any] | None:
        _, at, index = self._place
        if at >= len(groups) or index >= len(groups[at]["params"]) or groups[at]["params"][index] is not param:
            place = _places(groups).get(param)
            if place is None:
                return None
            self.move_to(place)
        return groups[self._place.group]

    @outside_compiler
    def __call__(self, param: torch.Tensor) -> None:
        optimizer = self._optimizer()
        if optimizer is None or param.grad is None:
            return
        group = self._find_group(optimizer.param_groups, param)
        if group is None:
            return
        if self.has_stepped:
            param.grad = None
            name = parameter_name(group, self._place.group, self._place.in_group)
            raise RuntimeError(
                f"{name} got a second gradient, but step_in_backward has already "
                "applied its first: call step() after each backward, or add up the losses and call backward once"
            )
        check_backward_settings({**optimizer.defaults, **group})
        if self._engine is None:
            shared = optimizer._engine
            self._engine = Engine(shared.rule, shared.host, optimizer.defaults, self._place, shared.programs)
        # The engine checks all the state that it is given, so it gets only this parameter's.
        state = {param: optimizer.state[param]} if param in optimizer.state else {}
        if ema_decay_of(optimizer.rule, group) is not None and not state.get(param):
            state[param] = {AVERAGE_COUNT.key: optimizer._backward_hooks.averaged_updates(optimizer.state)}
        with without_autograd([param]):
            self._engine.step(StepInputs([group], [[param]], [param], [param.grad], state))
        optimizer.state.update(state)
        param.grad, self.has_stepped = None, True
