"""On torch, the engine steps the Keras variables' own tensors with the fused kernels."""

from collections.abc import Callable, Sequence
from operator import attrgetter, is_not
from typing import Any

import keras
import torch
from keras.src.backend.common.stateless_scope import in_stateless_scope

from steprule.engine.ema import EMA_DECAY, EMA_LIKE_WEIGHT
from steprule.engine.engine import Engine
from steprule.engine.inputs import StepInputs
from steprule.engine.options import complete
from steprule.engine.several_rules import RULE
from steprule.keras.optimizer import RuleOptimizer, value_of
from steprule.program import STEP
from steprule.storage.average import AVERAGE_COUNT
from steprule.torch.dispatch import outside_compiler
from steprule.torch.host import device_route, torch_host
from steprule.torch.library import TORCH


class _Counter(keras.Variable):
    """Keras's own `assign_add` takes as long as a small model's whole step."""

    def assign_add(self, value: Any) -> Any:
        return super().assign_add(value) if in_stateless_scope() else self._value.add_(value)


class BackendOptimizer(RuleOptimizer):
    library = TORCH
    _fused: "FusedStep | None" = None

    def _configure(self, arguments: dict[str, Any]) -> None:
        super()._configure(arguments)
        self._iterations.__class__ = _Counter

    @outside_compiler
    def _backend_update_step(self, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        with torch.no_grad():
            # Keras takes a negative decay, and the engine does not.
            grows = any(isinstance(decay, (int, float)) and decay < 0 for decay in self._decay_rates().values())
            if grows or in_stateless_scope() or self._runs_in_parts():
                return super()._backend_update_step(grads, trainable_variables, learning_rate)
            averages = self.use_ema and self._may_fuse_average()
            if self._fused is None or self._fused.averages != averages:
                self._fused = FusedStep(self, averages)
            self._fused(self, grads, trainable_variables, learning_rate)
            self.held.has_averaged = averages

    def _may_fuse_average(self) -> bool:
        """Not if a subclass may change the weights after their update, or average them in a way of its own."""
        names = ("_backend_update_step", "_update_model_variables_moving_average")
        is_own = all(
            getattr(getattr(self, name), "__func__", None) is getattr(BackendOptimizer, name) for name in names
        )
        return is_own and bool(self.held.averages) and not self.rule.average

    @outside_compiler
    def _update_model_variables_moving_average(self, trainable_variables: Any) -> None:
        super()._update_model_variables_moving_average(trainable_variables)

    def _for_each_variable(self, variables: Sequence[Any], change: Callable[[Any], None]) -> None:
        with torch.no_grad():
            super()._for_each_variable(variables, change)

    def _backend_increment_gradient_accumulators(self, grads: Any, acc_grads: Any) -> None:
        if in_stateless_scope():
            return super()._backend_increment_gradient_accumulators(grads, acc_grads)
        with torch.no_grad():
            torch._foreach_add_([total.value for total in acc_grads], grads)

    def _backend_reset_gradient_accumulators(self) -> None:
        if in_stateless_scope():
            return super()._backend_reset_gradient_accumulators()
        torch._foreach_zero_([total.value for total in self._accumulated_gradients])


class FusedStep:
    """Keras assigns to a variable in place, so its tensor is looked up once. Weights are grouped by rule and decay."""

    def __init__(self, optimizer: RuleOptimizer, averages: bool) -> None:
        self.averages = averages
        variables, held = optimizer._trainable_variables, optimizer.held
        kinds = [(optimizer._rule_for(variable), optimizer._use_weight_decay(variable)) for variable in variables]
        self._kinds = list(dict.fromkeys(kinds))
        groups = [[at for at, each in enumerate(kinds) if each == kind] for kind in self._kinds]
        order = [at for group in groups for at in group]
        self._places = {id(variables[at]): place for place, at in enumerate(order)}
        self._params = [variables[at].value for at in order]
        self._members = [[variables[at].value for at in group] for group in groups]
        self._names = [[variables[at].path for at in group] for group in groups]
        self._tensors = [{key: variable.value for key, variable in held.arrays[at].items()} for at in order]
        if averages:
            for tensors, at in zip(self._tensors, order, strict=True):
                tensors.update({key: variable.value for key, variable in held.averages[at].items()})
        self._scalars = {key: variable.value for key, variable in held.scalars.items()}
        self._iterations = optimizer._iterations.value
        # The engine counts for each weight and Keras for the optimizer, so each weight gets a copy before the step.
        device = self._params[0].device if device_route(self._params[0].device)[0] == "gpu" else "cpu"
        keys = [STEP.key, *self._scalars, *([AVERAGE_COUNT.key] if averages else [])]
        self._counters = {key: torch.zeros(len(order), dtype=torch.float64, device=device) for key in keys}
        self._state = {param: dict(tensors) for param, tensors in zip(self._params, self._tensors, strict=True)}
        for key, counters in self._counters.items():
            for param, counter in zip(self._params, counters.unbind(), strict=True):
                self._state[param][key] = counter
        self._widen_own_scalars(optimizer, device)
        self._read_attributes = attrgetter("convention", "ema_momentum", *optimizer._setting_words())
        self._regroup(optimizer)
        self._follow_moved_counters()

    def _widen_own_scalars(self, optimizer: RuleOptimizer, device: torch.device | str) -> None:
        """A scalar slot that each weight has for itself is a float64 to the engine, so it too goes through a copy."""
        self._own_scalars = []
        keys = {slot.key for slot in optimizer.rule.state.values() if slot.kind == "scalar"}
        for param, tensors in zip(self._params, self._tensors, strict=True):
            for key in keys & tensors.keys():
                self._state[param][key] = torch.zeros((), dtype=torch.float64, device=device)
                self._own_scalars.append((self._state[param], key, tensors.pop(key)))

    def _regroup(self, optimizer: RuleOptimizer) -> None:
        settings = {
            rule: complete(rule, {**optimizer._settings_for(rule), "lr": 0.0}) for rule in optimizer._decay_rates()
        }
        if self.averages:
            for own in settings.values():
                own.update({EMA_DECAY: value_of(optimizer.ema_momentum), EMA_LIKE_WEIGHT: True})
        self._groups = [
            {**settings[rule], RULE: rule.name, "param_names": names, **({} if decays else {"weight_decay": 0})}
            for (rule, decays), names in zip(self._kinds, self._names, strict=True)
        ]
        self._attributes = self._read_attributes(optimizer)
        # A second rule's settings are computed from the attributes, so they miss a variable's change in place.
        self._has_derived_tensors = len(settings) > 1 and any(hasattr(each, "shape") for each in self._attributes)
        if "_engine" not in vars(self):
            self._engine = Engine(optimizer.rule, torch_host(), settings[optimizer.rule])

    def __call__(self, optimizer: RuleOptimizer, grads: Any, variables: Any, learning_rate: Any) -> None:
        if self._has_derived_tensors or any(map(is_not, self._read_attributes(optimizer), self._attributes)):
            self._regroup(optimizer)
        ordered, places = [None] * len(self._params), self._places
        for variable, grad in zip(variables, grads, strict=True):
            ordered[places[id(variable)]] = grad
        rate = getattr(learning_rate, "_value", learning_rate)
        rate = rate if self._engine.host.devices.is_on_device(rate) else float(rate)
        for group, (rule, _) in zip(self._groups, self._kinds, strict=True):
            group["lr"] = optimizer._rate_for(rule, rate)
        window = optimizer.gradient_accumulation_steps
        _copy(self._counters[STEP.key], self._iterations // window if window else self._iterations)
        if self.averages:
            self._counters[AVERAGE_COUNT.key].copy_(self._counters[STEP.key])
        for key, scalar in self._scalars.items():
            _copy(self._counters[key], scalar)
        for counter, source in self._refreshed:
            _copy(counter, source)
        plan = self._engine.plan
        self._engine.step(StepInputs(self._groups, self._members, self._params, ordered, self._state))
        if self._engine.plan is not plan:
            self._adopt_moved_state()
            self._follow_moved_counters()
        for state, key, scalar in self._own_scalars:
            _copy(scalar, state[key])
        stepped = self._state[self._params[places[id(variables[0])]]]
        for key, scalar in self._scalars.items():
            _copy(scalar, stepped[key])

    def _follow_moved_counters(self) -> None:
        """A plan replaces the counters that are not where a weight's path wants them. Those are set one by one."""
        self._refreshed = [(state[key], scalar) for state, key, scalar in self._own_scalars]
        for entry in self._engine.plan.entries if self._engine.plan else ():
            for key in self._counters.keys() & entry.state.keys():
                source = self._counters[key][entry.index]
                if entry.state[key].data_ptr() != source.data_ptr():
                    self._refreshed.append((entry.state[key], source))

    def _adopt_moved_state(self) -> None:
        """A new plan copies any state that is not laid out like its weight. The Keras variable must follow it."""
        for param, tensors in zip(self._params, self._tensors, strict=True):
            state = self._state[param]
            for key, tensor in tensors.items():
                if state[key] is not tensor:
                    tensor.data, state[key] = state[key], tensor


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """Between devices, the dtype changes on the CPU's side, because the other may have no float64."""
    if target.is_cpu and not source.is_cpu:
        source = source.cpu()
    elif source.is_cpu and not target.is_cpu:
        source = source.to(target.dtype)
    target.copy_(source)
