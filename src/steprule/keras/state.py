"""A Keras optimizer's state. It is saved in the stock optimizer's layout, so that files load both ways."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
from keras.src.saving.keras_saveable import KerasSaveable

from steprule.graph.shapes import ELEMENT, TENSOR, shape_of
from steprule.keras.names import dtype_of, snapshot, state_order, stepped, stock_attributes
from steprule.keras.settings import ConfiguredOptimizer
from steprule.rules import Slot, Variant
from steprule.storage.average import AVERAGE, AVERAGE_REMAINDER
from steprule.storage.bits import HALVES, precision_for
from steprule.storage.weights import REMAINDER


@dataclass
class Held:
    """The state variables by key: for each weight, and for the whole optimizer. Keras does not look inside this."""

    slots: tuple[str, ...]
    scalar_dtype: str
    arrays: list[dict[str, Any]]
    scalars: dict[str, Any] = field(default_factory=dict)
    # For each weight: Keras's own variable for `use_ema`, and its remainder.
    averages: list[dict[str, Any]] = field(default_factory=list)
    # Whether the update that has just run took the averages along.
    has_averaged: bool = False
    # How many calls of `apply` are under way: one on each replica. An attribute of the optimizer is slow to set.
    applying: int = 0


class Extras(KerasSaveable):
    """The variables that a stock optimizer lacks, by name. They get a group of their own in a file."""

    def __init__(self, variables: Mapping[str, keras.Variable]) -> None:
        self._variables = variables

    def _obj_type(self) -> str:
        return "Optimizer"

    def save_own_variables(self, store: Any) -> None:
        for name, variable in self._variables.items():
            store[name] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        for name in self._variables.keys() & set(store.keys()):
            self._variables[name].assign(store[name])


class StatefulOptimizer(ConfiguredOptimizer):
    def build(self, variables: Any) -> None:
        if self.built:
            return
        variables = list(variables)
        self._past_stock.build(variables)
        settings, dtypes = self.settings(), list(map(dtype_of, variables))
        variant = self.rule.variant(settings)
        held = Held(variant.switched_on, "float64" if "float64" in dtypes else "float32", [{} for _ in variables])
        for slot, at in self._state_order(variant, variables):
            first = snapshot(slot.first_value(settings))
            initializer = keras.initializers.Constant(first) if first else "zeros"
            if at is None:
                held.scalars[slot.key] = self.add_variable((), initializer, held.scalar_dtype, name=slot.key)
            else:
                held.arrays[at][slot.key] = self._add_slot(slot, variables[at], initializer, held.scalar_dtype)
        for at in stepped(variables):
            if dtypes[at] in HALVES:
                held.arrays[at][REMAINDER] = self._add_variable_like(variables[at], REMAINDER, "zeros", "int16")
        if self.use_ema:
            held.averages = list(map(self._hold_average, variables, self._model_variables_moving_average))
        self.held = held
        self._show_state_as_stock()

    def _hold_average(self, weight: Any, average: keras.Variable | None) -> dict[str, keras.Variable]:
        if average is None:
            return {}
        held = {AVERAGE: average}
        if dtype_of(average) in HALVES:
            held[AVERAGE_REMAINDER] = self._add_variable_like(weight, AVERAGE_REMAINDER, "zeros", "int16")
        return held

    def _state_order(self, variant: Variant, variables: Sequence[Any]) -> list[tuple[Slot, int | None]]:
        return state_order(variant, variables)

    def _show_state_as_stock(self) -> None:
        """A subclass's own `update_step` looks for the state under these names."""
        for key, attribute in stock_attributes(self).items():
            if key in self.held.scalars:
                setattr(self, attribute, self.held.scalars[key])
            else:
                column = [arrays.get(key) for arrays in self.held.arrays]
                setattr(self, attribute, column if any(each is not None for each in column) else [])

    def _add_slot(self, slot: Slot, weight: Any, initializer: Any, scalar_dtype: str) -> keras.Variable:
        dtype = scalar_dtype if slot.varies is TENSOR else precision_for(dtype_of(weight))
        if slot.varies is not ELEMENT:
            shape = shape_of(slot.varies, tuple(weight.shape))
            return self.add_variable(shape, initializer, dtype, name=_name_for(weight, slot.key))
        variable = self._add_variable_like(weight, slot.key, initializer, dtype)
        if slot.kind == "copy":
            variable.assign(keras.ops.copy(keras.ops.cast(weight, dtype)))
        return variable

    def _add_variable_like(self, weight: Any, name: str, initializer: Any, dtype: str) -> keras.Variable:
        layout = getattr(weight, "_layout", None)
        return self.add_variable(weight.shape, initializer, dtype, layout=layout, name=_name_for(weight, name))

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, initializer: Any = "zeros"
    ) -> keras.Variable:
        if name == "gradient_accumulator" and dtype_of(reference_variable) in HALVES:
            # A 16-bit sum stops growing, or overflows.
            return self._add_variable_like(reference_variable, name, initializer, "float32")
        return super().add_variable_from_reference(reference_variable, name, initializer)

    def _remainders(self) -> dict[str, keras.Variable]:
        arrays = self.held.arrays if self.built else []
        return _by_name(REMAINDER, arrays) | self._remainders_of_averages()

    def _remainders_of_averages(self) -> dict[str, keras.Variable]:
        return _by_name(AVERAGE_REMAINDER, self.held.averages if self.built else [])

    @property
    def _steprule_extras(self) -> Extras:
        """Keras finds this among the attributes, and saves and loads it after `variables`."""
        return Extras(self._remainders() | self._variable_settings())

    def _stock_variables(self) -> list[keras.Variable]:
        return _without(self.variables, [*self._remainders().values(), *self._variable_settings().values()])

    def save_own_variables(self, store: Any) -> None:
        for at, variable in enumerate(self._stock_variables()):
            store[str(at)] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        if targets := self._variables_without_remainders(len(store.keys())):
            self._assign_saved(targets, [store[str(at)] for at in range(len(targets))])
        else:
            super().load_own_variables(store)

    def set_weights(self, weights: Sequence[Any]) -> None:
        if self.built and (targets := self._variables_without_remainders(len(weights))):
            self._assign_saved(targets, weights)
        else:
            super().set_weights(weights)

    def _variables_without_remainders(self, count: int) -> list[keras.Variable]:
        """Where `count` values that came without remainders belong, or an empty list if there is no such place."""
        layouts = [self._stock_variables(), _without(self.variables, self._remainders().values())]
        if of_averages := self._remainders_of_averages():
            layouts.append(_without(self.variables, of_averages.values()))
        return next((layout for layout in layouts if len(layout) == count), [])

    def _assign_saved(self, targets: Sequence[keras.Variable], values: Sequence[Any]) -> None:
        for target, value in zip(targets, values, strict=True):
            if tuple(target.shape) != tuple(value.shape):
                raise ValueError(f"{target.path} has shape {target.shape}, but the value for it has {value.shape}")
        for target, value in zip(targets, values, strict=True):
            target.assign(value)
        for remainder in _without(list(self._remainders().values()), targets):
            remainder.assign(keras.ops.zeros(remainder.shape, "int16"))


def _by_name(key: str, arrays: Sequence[Mapping[str, keras.Variable]]) -> dict[str, keras.Variable]:
    return {f"{key}_{at}": each[key] for at, each in enumerate(arrays) if key in each}


def _name_for(weight: Any, key: str) -> str:
    return f"{getattr(weight, 'path', weight.name)}_{key}".replace("/", "_").replace(":", "_")


def _without(variables: Sequence[keras.Variable], others: Iterable[keras.Variable]) -> list[keras.Variable]:
    # `==` would compare their elements.
    left_out = set(map(id, others))
    return [variable for variable in variables if id(variable) not in left_out]
