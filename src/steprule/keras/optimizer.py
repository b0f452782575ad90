"""A Keras optimizer that follows a rule. Keras itself scales, accumulates, clips and averages."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import keras

from steprule.keras.names import dtype_of, in_keras_names, spellings, state_order, take_settings
from steprule.kernels.functional import DELTA, WEIGHT, Framework, Update, checked_settings
from steprule.kernels.program import precision_for
from steprule.rules import Rule
from steprule.storage.weights import REMAINDER

FORMAT_VERSION = 1


@dataclass
class Held:
    """The state variables by key: for each weight, and for the whole optimizer. Keras does not look inside this."""

    slots: tuple[str, ...]
    order: list[tuple[str, int | None]]
    scalar_dtype: str
    arrays: list[dict[str, Any]]
    scalars: dict[str, Any] = field(default_factory=dict)


class RuleOptimizer(keras.optimizers.Optimizer):
    """Each setting is an attribute under Keras's name for it."""

    rule: ClassVar[Rule]
    framework: ClassVar[Framework]
    # Whether adding to a variable in place is quicker than replacing its value.
    adds_in_place: ClassVar[bool] = False

    def _configure(self, arguments: dict[str, Any]) -> None:
        if (version := arguments.pop("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise ValueError(f"the optimizer was saved in format version {version}: upgrade steprule to load it")
        convention = arguments.pop("convention", "keras")
        given = take_settings(self.rule, convention, arguments)
        if "weight_decay" in given:
            given["weight_decay"] = given["weight_decay"] or 0
        settings = checked_settings(self.rule, convention, given, ["lr"] if callable(given.get("lr")) else [])
        attributes = in_keras_names(self.rule, settings)
        rate, decay = attributes.pop("learning_rate"), attributes.pop("weight_decay")
        super().__init__(rate if callable(rate) else float(rate), weight_decay=decay or None, **arguments)
        self.convention = convention
        for name, value in attributes.items():
            if hasattr(self, name):
                raise ValueError(f"{self.rule.name}'s setting {name!r} has a name that Keras's optimizers already use")
            setattr(self, name, value)

    def settings(self) -> dict[str, Any]:
        """The present settings under torch's names, but for the learning rate."""
        settings = {
            name: tuple(getattr(self, word) for word in spelling) if len(spelling) > 1 else getattr(self, spelling[0])
            for name, spelling in spellings(self.rule).items()
            if name != "lr"
        }
        return {**settings, "weight_decay": self.weight_decay or 0, "convention": self.convention}

    def get_config(self) -> dict[str, Any]:
        usual = self.rule.settings(self.convention, {})
        # Whatever the convention implies is left to it, so that a config with another convention gets that one's form.
        shown = {
            name: value
            for name, value in self.settings().items()
            if name != "weight_decay" and (name in self.rule.own_settings or value != usual[name])
        }
        own = {"convention": self.convention, "format_version": FORMAT_VERSION}
        return {**super().get_config(), **in_keras_names(self.rule, shown), **own}

    def build(self, variables: Any) -> None:
        if self.built:
            return
        variables = list(variables)
        super().build(variables)
        settings, dtypes = self.settings(), list(map(dtype_of, variables))
        recipe = self.rule.recipe(settings)
        scalar_dtype = "float64" if "float64" in dtypes else "float32"
        held = Held(recipe.slots, state_order(recipe, variables), scalar_dtype, [{} for _ in variables])
        first_values = {slot.key: slot.first_value(settings) for slot in self.rule.state.values()}
        for key, at in held.order:
            first = first_values.get(key, 0)
            initializer = keras.initializers.Constant(first) if first else "zeros"
            if at is None:
                held.scalars[key] = self.add_variable((), initializer, held.scalar_dtype, name=key)
            else:
                weight = variables[at]
                held.arrays[at][key] = self.add_variable(
                    weight.shape,
                    initializer,
                    "int16" if key == REMAINDER else precision_for(dtypes[at]),
                    layout=getattr(weight, "_layout", None),
                    name=f"{getattr(weight, 'path', weight.name)}_{key}".replace("/", "_").replace(":", "_"),
                )
        self.held = held

    def _checked_for_step(self) -> dict[str, Any]:
        settings = self.settings()
        for name in set(self.rule.recipe(settings).slots) - set(self.held.slots):
            raise ValueError(f"{self.rule.state[name].when} cannot be switched on after the optimizer is built")
        return settings

    def _apply_weight_decay(self, variables: Any) -> None:
        """It is part of the step, in the convention's form."""

    def _backend_update_step(self, grads: Any, trainable_variables: Any, learning_rate: Any) -> None:
        settings = {**self._checked_for_step(), "lr": _value(learning_rate)}
        scalars = {key: variable.value for key, variable in self.held.scalars.items()}
        t = _value(self.iterations) + 1
        update = Update(self.rule, self.framework, settings, t, scalars, self.held.scalar_dtype)
        new_scalars = update.scalars()
        # Keras hands its last argument to `update_step`, on each replica.
        super()._backend_update_step(grads, trainable_variables, update)
        for key, value in new_scalars.items():
            self.assign(self.held.scalars[key], value)

    def update_step(self, gradient: Any, variable: Any, update: Update) -> None:
        targets = {**self.held.arrays[self._get_variable_index(variable)], WEIGHT: variable}
        arrays = {key: _value(target) for key, target in {**targets, "grad": gradient}.items()}
        result = DELTA if self.adds_in_place and REMAINDER not in targets else WEIGHT
        new = update.tensor(update.step_for(dtype_of(variable), self._use_weight_decay(variable), result), arrays)
        if result == DELTA:
            self.assign_add(variable, new.pop(DELTA))
        for key, value in new.items():
            self.assign(targets[key], value)


def _value(x: Any) -> Any:
    return x.value if isinstance(x, keras.Variable) else x
