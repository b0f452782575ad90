"""A Keras optimizer that follows a rule. Keras itself scales, accumulates and clips."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import keras

from steprule.backends.arrays.functional import DELTA, GRAD, WEIGHT, SharedStep
from steprule.backends.arrays.library import ArrayLibrary
from steprule.keras.ema import advanced_average
from steprule.keras.names import dtype_of
from steprule.keras.settings import KEEP_WIDE
from steprule.keras.state import StatefulOptimizer
from steprule.rules import Rule
from steprule.rules.resolving import refuse_rounded
from steprule.storage.average import AVERAGE_REMAINDER
from steprule.storage.bits import HALVES
from steprule.storage.weights import REMAINDER

# A step that is weight decay and nothing else.
_DECAY = Rule("Decay", lambda: 0.0)


@dataclass
class _Update:
    """A step for each of the optimizer's rules. Sharing it between the variables saves tracing."""

    steps: dict[Rule, SharedStep]


class RuleOptimizer(StatefulOptimizer):
    library: ClassVar[ArrayLibrary]
    # Whether adding to a variable in place is quicker than replacing its value.
    adds_in_place: ClassVar[bool] = False

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        if self.gradient_accumulation_steps or self.loss_scale_factor is not None:
            # Keras adds up and unscales in the gradient's dtype.
            grads = list(map(_widened, grads))
        super().apply(grads, trainable_variables)

    def _decay_rates(self) -> dict[Rule, Any]:
        """Each rule that this optimizer follows, with its weight decay. Only Muon has more than one."""
        return {self.rule: self.weight_decay}

    def _rule_for(self, variable: Any) -> Rule:
        return self.rule

    def _rate_for(self, rule: Rule, learning_rate: Any) -> Any:
        return learning_rate

    def _settings_for(self, rule: Rule) -> dict[str, Any]:
        """Checked for a step."""
        settings = self.settings()
        refuse_rounded(self.rule, settings, KEEP_WIDE)
        if new := set(self.rule.variant(settings).switched_on) - set(self.held.slots):
            raise ValueError(f"{self.rule.state[min(new)].when} cannot be switched on after the optimizer is built")
        return {name: value_of(setting) for name, setting in settings.items()}

    def _backend_apply_gradients(self, grads: Any, trainable_variables: Any) -> None:
        self.held.applying += 1
        try:
            super()._backend_apply_gradients(grads, trainable_variables)
        finally:
            self.held.applying -= 1

    def _runs_in_parts(self) -> bool:
        """Whether the decay and the update run one by one, as in Keras: a wrapper calls them, or one is overridden."""
        return (
            not self.held.applying
            or getattr(self.update_step, "__func__", None) is not _OWN_UPDATE_STEP
            or getattr(self._apply_weight_decay, "__func__", None) is not _OWN_WEIGHT_DECAY
        )

    def _apply_weight_decay(self, variables: Any) -> None:
        """Where the step runs as a whole, the decay is inside it."""
        if not self.decoupled_weight_decay or not self._runs_in_parts():
            return
        for rule, decay in self._decay_rates().items():
            if decay is not None:
                self._shrink([variable for variable in variables if self._rule_for(variable) is rule], decay)

    def _shrink(self, variables: Sequence[Any], decay: Any) -> None:
        settings = _DECAY.settings("keras", {"lr": value_of(self.learning_rate), "weight_decay": value_of(decay)})
        update = SharedStep(_DECAY, self.library, settings, 1, {}, self.held.scalar_dtype)
        decayed = list(filter(self._use_weight_decay, variables))
        self._for_each_variable(decayed, lambda variable: self._step_variable(update, variable, variable, decays=True))

    def _for_each_variable(self, variables: Sequence[Any], change: Callable[[Any], None]) -> None:
        for variable in variables:
            change(variable)

    def _backend_update_step(self, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        update = self._update_at(learning_rate)
        new_scalars = update.steps[self.rule].new_scalars()
        # Keras hands its last argument to `update_step`, on each replica.
        self._past_stock._backend_update_step(
            grads, trainable_variables, learning_rate if self._runs_in_parts() else update
        )
        for key, value in new_scalars.items():
            self.assign(self.held.scalars[key], value)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        decays = self._use_weight_decay(variable)
        if isinstance(learning_rate, _Update):
            update = learning_rate
        else:
            # Decoupled decay is then `_apply_weight_decay`'s job.
            update, decays = self._update_at(learning_rate), decays and not self.decoupled_weight_decay
        self._step_variable(update.steps[self._rule_for(variable)], gradient, variable, decays)

    def _update_model_variables_moving_average(self, trainable_variables: Any) -> None:
        if not self.use_ema:
            return
        if not self.held.averages:
            raise ValueError("use_ema cannot be switched on after the optimizer is built")
        if not self.held.has_averaged:
            self._for_each_variable(trainable_variables, self._advance_average)
        self.held.has_averaged = False
        if self.ema_overwrite_frequency:
            self._for_each_variable(trainable_variables, self._overwrite_remainder)

    def _advance_average(self, variable: Any) -> None:
        at = self._get_variable_index(variable)
        if targets := self.held.averages[at]:
            arrays = {
                key: value_of(each) for key, each in {**self.held.arrays[at], **targets, WEIGHT: variable}.items()
            }
            decay, updates = value_of(self.ema_momentum), value_of(self.iterations)
            for key, value in advanced_average(self.library, dtype_of(variable), arrays, decay, updates).items():
                self.assign(targets[key], value)

    def _overwrite_remainder(self, variable: Any) -> None:
        """On the steps at which Keras is about to overwrite the variable's own 16 bits with the average's."""
        at = self._get_variable_index(variable)
        if AVERAGE_REMAINDER in self.held.averages[at]:
            own, of_average = self.held.arrays[at][REMAINDER], self.held.averages[at][AVERAGE_REMAINDER]
            is_due = (value_of(self.iterations) + 1) % self.ema_overwrite_frequency == 0
            self.assign(own, self.library.xp.where(is_due, of_average.value, own.value))

    def _update_at(self, learning_rate: Any) -> _Update:
        own_decay = getattr(self._apply_weight_decay, "__func__", None) is _OWN_WEIGHT_DECAY
        if not (own_decay or self.decoupled_weight_decay or self.weight_decay is None):
            raise TypeError(
                "_apply_weight_decay is overridden, but this optimizer adds its decay to the gradient, so the weights "
                "would decay twice. Pass decoupled_weight_decay=True"
            )
        scalars = {key: variable.value for key, variable in self.held.scalars.items()}
        t, steps = value_of(self.iterations) + 1, {}
        for rule in self._decay_rates():
            settings = {**self._settings_for(rule), "lr": self._rate_for(rule, value_of(learning_rate))}
            steps[rule] = SharedStep(rule, self.library, settings, t, scalars, self.held.scalar_dtype)
        return _Update(steps)

    def _step_variable(self, update: SharedStep, gradient: Any, variable: Any, decays: bool) -> None:
        targets = {**self.held.arrays[self._get_variable_index(variable)], WEIGHT: variable}
        arrays = {key: value_of(target) for key, target in {**targets, GRAD: gradient}.items()}
        result = DELTA if self.adds_in_place and REMAINDER not in targets else WEIGHT
        new = update.step_tensor(arrays, dtype_of(variable), len(variable.shape), decays, result)
        if result == DELTA:
            self.assign_add(variable, new.pop(DELTA))
        for key, value in new.items():
            # A scalar slot may be wider than the arithmetic.
            self.assign(targets[key], value if value.shape else self.library.cast(value, dtype_of(targets[key])))


_OWN_UPDATE_STEP, _OWN_WEIGHT_DECAY = RuleOptimizer.update_step, RuleOptimizer._apply_weight_decay


def value_of(x: Any) -> Any:
    if isinstance(x, tuple):
        return tuple(map(value_of, x))
    return x.value if isinstance(x, keras.Variable) else x


def _widened(grad: Any) -> Any:
    return keras.ops.cast(grad, "float32") if grad is not None and dtype_of(grad) in HALVES else grad
