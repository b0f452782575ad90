"""A step that gives new arrays and changes none, for frameworks that trace it: JAX and TensorFlow.

The graph needs no cutting here, because the library has a sum of its own.
"""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property
from typing import Any, Literal

from steprule.backends.arrays.evaluator import Evaluator
from steprule.backends.arrays.library import ArrayLibrary, Tensor
from steprule.graph.leaves import EXTENTS, Array, Setting, Stores
from steprule.graph.reductions import REDUCTIONS, as_totals, extents_of
from steprule.graph.shapes import ELEMENT, TENSOR
from steprule.graph.symbols import Symbol, leaf, ordered
from steprule.program import trace_update
from steprule.rules import Rule, Variant
from steprule.rules.resolving import resolve
from steprule.rules.settings import is_off
from steprule.storage.bits import EPSILON, HALVES, precision_for
from steprule.storage.noise import Noise
from steprule.storage.state import StateFormat
from steprule.storage.weights import WeightFormat

GRAD = "grad"
# What a step gives beside the state: the new weight, or the delta to add to the old one.
Result = Literal["weight", "delta"]
WEIGHT: Result = "weight"
DELTA: Result = "delta"
_T = leaf("t")


def resolve_arguments(
    rule: Rule, convention: str, given: Mapping[str, Any], unknowable: Collection[str] = ()
) -> dict[str, Any]:
    """The settings of a new Keras or optax optimizer."""
    checked = dict(given)
    if "nesterov" in given and is_off(rule.settings(convention, given).get("momentum")):
        # Unlike torch, Keras and optax accept Nesterov's look-ahead with no momentum to look along.
        checked["nesterov"] = False
    rates = ("lr", "weight_decay")
    settings = resolve(rule, convention, checked, as_arguments=True, either_sign=rates, unknowable=unknowable)
    settings.update(given)
    _forget_if_edited(rule.variant(settings))
    return settings


def needs_count(rule: Rule, settings: Mapping[str, Any]) -> bool:
    return any(map(_reads_count, rule.variant(settings, zeros_stay=True).for_each_ndim()))


def _reads_count(variant: Variant) -> bool:
    change, state = variant.traced_alone()
    return _T in set(ordered([change, *state.values()]))


def shared_slots(variant: Variant) -> tuple[str, ...]:
    """The scalar slots that are the same for every tensor, of which these frameworks keep just one, by name."""
    rule = variant.rule
    if rule.depends_on_ndim:
        return ()
    _, values = variant.traced_alone()
    shared = [name for name in variant.slots if rule.state[name].varies is TENSOR]
    while True:
        own_leaves = {leaf(name) for name in variant.slots if name not in shared}
        own = _own_to_a_tensor(list(values.values()), own_leaves)
        still_shared = [name for name in shared if values[name] not in own]
        if still_shared == shared:
            return tuple(shared)
        shared = still_shared


def _own_to_a_tensor(outputs: list[Symbol], own_leaves: set[Symbol]) -> set[Symbol]:
    """The nodes that may differ from one tensor to the next."""
    own = {*own_leaves, *EXTENTS.values()}
    for symbol in ordered(outputs):
        if symbol.varies or symbol.op in REDUCTIONS or not own.isdisjoint(symbol.args):
            own.add(symbol)
    return own


class SharedStep:
    """One update of many tensors. They share its number, some scalar slots, and whatever is computed from those.

    `t` is the update's number, from 1, and `scalars` are the shared slots by key. Numbers that are arrays are widened
    to `scalar_dtype`.
    """

    def __init__(
        self, rule: Rule, library: ArrayLibrary, settings: Mapping[str, Any], t: Tensor, scalars: Mapping[str, Tensor],
        scalar_dtype: str,
    ) -> None:  # fmt: skip
        def widened(number: Tensor) -> Tensor:
            return float(number) if isinstance(number, int | float) else library.cast(number, scalar_dtype)

        self._library, self._variant, self._scalar_dtype = (
            library,
            rule.variant(settings, zeros_stay=True),
            scalar_dtype,
        )
        self._shared_keys = frozenset(scalars)
        self._known: dict[Symbol, Tensor] = {_T: widened(t)}
        self._known |= {Array(key, "float64", TENSOR).load(): widened(value) for key, value in scalars.items()}
        for name, length in rule.numbers.items():
            for part, number in enumerate(settings[name] if length else [settings[name]]):
                if number is not None:
                    self._known[Setting(name, part).load()] = widened(number)
        self._coefficients: dict[_TensorStep, list[Tensor]] = {}

    def new_scalars(self) -> dict[str, Tensor]:
        """The new value of each shared slot, by key."""
        if not self._shared_keys:
            return {}
        symbols = _tensor_step(self._library, self._variant, self._scalar_dtype, WEIGHT, self._shared_keys).shared
        return dict(zip(symbols, self._computed_once(*symbols.values()), strict=True))

    def step_tensor(
        self, arrays: Mapping[str, Tensor], dtype: str, ndim: int, decays: bool, result: Result
    ) -> dict[str, Tensor]:
        """`arrays` has the GRAD, the WEIGHT and the state by key, and so has the result. `dtype` is the weight's.

        The weight may be None if nothing depends on it.
        """
        self._variant.rule.check_shape(arrays[GRAD].shape)
        variant = (self._variant if decays else self._variant.without_decay()).for_ndim(ndim)
        step = _tensor_step(self._library, variant, dtype, result, self._shared_keys)
        if arrays[WEIGHT] is None and WEIGHT in step.inputs:
            raise ValueError(f"{variant.rule.name} needs the parameters with these settings: pass them")
        if step.uses_axes and len(arrays[GRAD].shape) != ndim:
            raise ValueError(f"{variant.rule.name} works on the rows or columns of real numbers, not of complex ones")
        return step.compiled(self._coefficients_for(step), {key: arrays[key] for key in step.inputs})

    def _coefficients_for(self, step: "_TensorStep") -> list[Tensor]:
        if step not in self._coefficients:
            self._form_corrections(step.coefficients)
            values = self._computed_once(*step.coefficients)
            for at, symbol in enumerate(step.coefficients):
                if symbol.kind == "real" and not isinstance(values[at], float):
                    values[at] = self._library.cast(values[at], step.precision)
            self._coefficients[step] = values
        return self._coefficients[step]

    def _computed_once(self, *symbols: Symbol) -> list[Tensor]:
        return Evaluator(symbols)(self._library, self._scalar_dtype, self._known)

    def _form_corrections(self, symbols: list[Symbol]) -> None:
        """In float32, `1 - beta**t` loses three digits for a beta of 0.999, and all of them for one nearer to 1."""
        for symbol in ordered(symbols):
            if symbol.op == "sub" and symbol not in self._known:
                one, power = symbol.args
                if one.op == "constant" and one.detail == 1 and power.op == "pow":
                    base, exponent = self._computed_once(*power.args)
                    if isinstance(base, float) and base > 0 and not isinstance(exponent, float):
                        self._known[symbol] = -self._library.xp.expm1(exponent * math.log(base))


class _TensorStep:
    """The part of an update that is done for each tensor. Its `coefficients` are the shared values that it uses."""

    def __init__(
        self, library: ArrayLibrary, variant: Variant, dtype: str, result: Result, shared_keys: frozenset[str]
    ) -> None:
        self._library, self.precision = library, precision_for(dtype)
        weight, grad = WeightFormat(dtype, compact=False), Array(GRAD, self.precision)
        state = StateFormat(variant.rule.state, dict.fromkeys(variant.slots, self.precision), keeps_subnormals=True)
        update = trace_update(variant, weight, state, grad.load(), _T, EPSILON[self.precision], _reads_count(variant))
        noise = Noise(_T)
        stores = state.write(update.state, noise)
        if result == DELTA:
            stores[Array(DELTA, self.precision)] = update.delta
        else:
            stores |= weight.write(update.weight, noise)
        stores = dict(zip(stores, as_totals(stores.values(), self.precision), strict=True))
        self.shared = {array.key: value for array, value in stores.items() if array.key in shared_keys}
        self._stores: Stores = {array: value for array, value in stores.items() if array.key not in shared_keys}

        outputs = list(self._stores.values())
        own = _own_to_a_tensor(outputs, {array.load() for array in self._stores})
        body = [symbol for symbol in ordered(outputs) if symbol in own]
        read = dict.fromkeys([*(arg for symbol in body for arg in symbol.args), *outputs])
        self.coefficients = [symbol for symbol in read if symbol not in own and symbol.op != "constant"]
        loaded = [symbol.detail for symbol in body if isinstance(symbol.detail, Array)]
        self.inputs = {array.key: array for array in (grad, *loaded, *state.arrays) if array.key not in shared_keys}
        self.uses_axes = any(symbol.varies not in (TENSOR, ELEMENT) for symbol in body)
        self._evaluator = Evaluator(outputs, inputs=self.coefficients)

    @cached_property
    def compiled(self) -> Callable[[list[Tensor], dict[str, Tensor]], dict[str, Tensor]]:
        return self._library.compile(self._run)

    def _run(self, coefficients: list[Tensor], arrays: dict[str, Tensor]) -> dict[str, Tensor]:
        library, known = self._library, dict(zip(self.coefficients, coefficients, strict=True))
        loaded = {}
        for key, array in self.inputs.items():
            value = library.bitcast(arrays[key], "int16") if array.dtype in HALVES else arrays[key]
            loaded[key] = known[array.load()] = library.cast(value, self.precision if array.is_real else "int32")
        known |= {extent: float(value) for extent, value in extents_of(tuple(loaded[GRAD].shape)).items()}
        new, values = {}, self._evaluator(library, self.precision, known)
        for (array, symbol), value in zip(self._stores.items(), values, strict=True):
            if symbol.varies is not array.varies or isinstance(value, float):
                value = library.xp.zeros_like(loaded.get(array.key, loaded[GRAD])) + value
            if not array.is_real:
                value = library.cast(value, "int16")
            new[array.key] = library.bitcast(value, array.dtype) if array.dtype in HALVES else value
        return new


_tensor_step = cache(_TensorStep)
_graphs: dict[Variant, tuple[int, ...]] = {}


def _forget_if_edited(variant: Variant) -> None:
    """A rule's function, or one that it calls, may have been edited in a notebook since its steps were cached."""
    traced = (each.traced_alone() for each in variant.for_each_ndim())
    graph = tuple(id(symbol) for change, state in traced for symbol in (change, *state.values()))
    if _graphs.get(variant, graph) != graph:
        _tensor_step.cache_clear()
    _graphs[variant] = graph
