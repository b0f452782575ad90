"""A step that gives new arrays and changes none, for frameworks that trace it: JAX and TensorFlow."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from steprule.formula import lean_recipe
from steprule.kernels.array import Evaluator, Operations
from steprule.kernels.eager import library_operations
from steprule.kernels.program import element_part, precision_for
from steprule.rules import Recipe, Rule
from steprule.rules.step import trace_step
from steprule.storage.array import EPSILON, Array
from steprule.storage.noise import Noise
from steprule.storage.weights import WeightFormat
from steprule.trace import ELEMENT, TENSOR, Symbol, leaf, ordered

HALVES = ("bfloat16", "float16")
WEIGHT, DELTA = "weight", "delta"
_T = leaf("t")
# Keras and optax take these with either sign.
_RATES = ("lr", "weight_decay")
# Rounded to 16 bits, these scale the step by under 1%. A beta of 0.999 becomes 1.
_COARSE = (*_RATES, "lr_decay", "momentum_decay", "initial_accumulator_value", "max_grad_value")


class Framework:
    """`xp` has NumPy's function names, and `overrides` the operations in which it differs.

    `compile` may wrap the function that steps one tensor, so that it is traced once for each shape.
    """

    def __init__(self, xp: Any, overrides: Operations | None = None, compile: Callable[..., Any] = lambda step: step):
        self.xp, self.overrides, self.compile = xp, overrides or {}, compile

    def cast(self, x: Any, dtype: str) -> Any:
        return self.xp.asarray(x, dtype=getattr(self.xp, dtype))


def checked_settings(
    rule: Rule, convention: str, given: Mapping[str, Any], unknowable: Collection[str] = ()
) -> dict[str, Any]:
    """`given`, completed by the convention. `unknowable` names schedules and traced values, which pass unchecked."""
    settings = rule.settings(convention, given)
    for name in given.keys() - rule.conventions[convention].keys():
        raise TypeError(f"{rule.name} got an unexpected keyword argument {name!r}")
    lengths = {name: rule.numbers[name] for name in unknowable}
    stand_ins = {name: abs(settings[name]) for name in _RATES if isinstance(settings[name], int | float)}
    stand_ins |= {name: (0.5,) * length if length else 0.5 for name, length in lengths.items()}
    rule.check_values(settings | stand_ins)
    if rule.check and not lengths.keys() - _RATES:
        # Unlike torch, Keras and optax accept Nesterov's look-ahead with no momentum to look along.
        rule.check(settings | ({"nesterov": False} if settings.get("momentum") == 0 else {}))
    _forget_if_edited(rule.recipe(settings))
    return settings


def plain_setting(value: Any) -> Any:
    """A NumPy scalar becomes Python's own, which can switch a buffer off. A config's list becomes a tuple."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return tuple(map(plain_setting, value))
    return value.item() if isinstance(value, np.generic) else value


def refuse_rounded(rule: Rule, settings: Mapping[str, Any], advice: str) -> None:
    """Raises if a setting that needs more than 16 bits has only those. `advice` is the way out."""
    for name in settings.keys() & rule.numbers.keys() - _COARSE:
        for number in settings[name] if isinstance(settings[name], Sequence) else [settings[name]]:
            dtype = str(getattr(number, "dtype", ""))
            # For an epsilon only the range matters, and bfloat16 has that of float32.
            if "float16" in dtype and not ("bfloat16" in dtype and name in ("eps", "eps_root")):
                raise ValueError(
                    f"{rule.name} got {name} in 16 bits ({dtype}), which is too few: "
                    f"bfloat16 rounds 0.999 to 1, and float16 rounds 1e-8 to 0. {advice}"
                )


def needs_count(rule: Rule, settings: Mapping[str, Any]) -> bool:
    step = TensorStep(Framework(None), lean_recipe(rule, settings), True, "float32", DELTA)
    return any(symbol is _T for symbol in ordered([*step.stores.values(), *step.scalar_slots.values()]))


class Update:
    """One update of many tensors, which share its number, the scalar slots, and whatever is computed from those.

    `t` is the update's number, from 1. Numbers that are arrays are widened to `scalar_dtype`.
    """

    def __init__(
        self, rule: Rule, framework: Framework, settings: Mapping[str, Any], t: Any, scalars: Mapping[str, Any],
        scalar_dtype: str,
    ) -> None:  # fmt: skip
        def widened(number: Any) -> Any:
            return float(number) if isinstance(number, int | float) else framework.cast(number, scalar_dtype)

        self._framework, self._recipe, self._scalar_dtype = framework, lean_recipe(rule, settings), scalar_dtype
        self._known: dict[Symbol, Any] = {_T: widened(t)}
        self._known |= {leaf(("scalar", key)): widened(value) for key, value in scalars.items()}
        for name, length in rule.numbers.items():
            for index, number in enumerate(settings[name] if length else [settings[name]]):
                if number is not None:
                    self._known[leaf(("setting", name, index))] = widened(number)
        self._coefficients: dict[TensorStep, list[Any]] = {}

    def step_for(self, dtype: str, decays: bool, result: str = WEIGHT) -> "TensorStep":
        """`dtype` is the weight's. `result` is what to give beside the state: the WEIGHT, or the DELTA to add to it."""
        return _tensor_step(self._framework, self._recipe, decays, dtype, result)

    def scalars(self) -> dict[str, Any]:
        """The new value of each scalar slot, by key."""
        symbols = self.step_for(self._scalar_dtype, True).scalar_slots
        return dict(zip(symbols, self._per_tensor(*symbols.values()), strict=True))

    def coefficients(self, step: "TensorStep") -> list[Any]:
        if step not in self._coefficients:
            self._form_corrections(step.coefficients)
            self._coefficients[step] = [
                value
                if symbol.kind != "real" or isinstance(value, float)
                else self._framework.cast(value, step.precision)
                for symbol, value in zip(step.coefficients, self._per_tensor(*step.coefficients), strict=True)
            ]
        return self._coefficients[step]

    def tensor(self, step: "TensorStep", arrays: Mapping[str, Any]) -> dict[str, Any]:
        """`arrays` has "grad", the weight, and the state by key. The weight may be None if nothing depends on it."""
        if arrays[WEIGHT] is None and WEIGHT in step.inputs:
            raise ValueError("this optimizer needs the parameters, for weight decay or 16-bit weights: pass them")
        return step.compiled(self.coefficients(step), {key: arrays[key] for key in step.inputs})

    def _per_tensor(self, *symbols: Symbol) -> list[Any]:
        return Evaluator(symbols)(_operations(self._framework, self._scalar_dtype), self._known)

    def _form_corrections(self, symbols: list[Symbol]) -> None:
        """In float32, `1 - beta**t` loses three digits for a beta of 0.999, and all of them for one nearer to 1."""
        for symbol in ordered(symbols):
            if symbol.op == "sub" and symbol not in self._known:
                one, power = symbol.args
                if one.op == "constant" and one.detail == 1 and power.op == "pow":
                    base, exponent = self._per_tensor(*power.args)
                    if isinstance(base, float) and base > 0 and not isinstance(exponent, float):
                        self._known[symbol] = -self._framework.xp.expm1(exponent * math.log(base))


class TensorStep:
    """The element-wise part of an update. `coefficients` are the per-tensor values that it uses."""

    def __init__(self, framework: Framework, recipe: Recipe, decays: bool, dtype: str, result: str) -> None:
        if not decays:
            recipe = replace(recipe, fixed=(*recipe.fixed, ("weight_decay", 0.0)))
        self._framework, self.precision = framework, precision_for(dtype)
        slots, weight, grad = recipe.rule.state, WeightFormat(dtype, compact=False), Array("grad", self.precision)
        held = {name: Array(slot.key, self.precision) for name, slot in slots.items() if slot.kind != "scalar"}

        def read(name: str) -> Symbol:
            return held[name].load() if name in held else leaf(("scalar", slots[name].key), TENSOR)

        p = weight.read()
        step = trace_step(recipe, read, grad.load(), p, _T, EPSILON[self.precision])
        self.scalar_slots = {slots[name].key: value for name, value in step.state.items() if name not in held}
        self.stores = {held[name]: value for name, value in step.state.items() if name in held}
        fall = step.change + step.shrink * p
        self.stores |= (
            {Array(DELTA, self.precision): _negated(fall)} if result == DELTA else weight.write(p - fall, Noise(_T))
        )
        body, _, self.coefficients = element_part(list(self.stores.values()))
        self.inputs = {array.key: array for array in (grad, *(symbol.detail for symbol in body if symbol.op == "leaf"))}
        self._evaluator = Evaluator(self.stores.values())
        self._evaluator.order = [symbol for symbol in self._evaluator.order if symbol.varies or symbol.op == "constant"]

    @cached_property
    def compiled(self) -> Callable[[list[Any], dict[str, Any]], dict[str, Any]]:
        return self._framework.compile(self._run)

    def _run(self, coefficients: list[Any], arrays: dict[str, Any]) -> dict[str, Any]:
        ops, cast = _operations(self._framework, self.precision), self._framework.cast
        known = dict(zip(self.coefficients, coefficients, strict=True))
        for key, array in self.inputs.items():
            value = ops["view"](arrays[key], "int16") if array.dtype in HALVES else arrays[key]
            known[array.load()] = cast(value, self.precision if array.is_real else "int32")
        new = {}
        for (array, symbol), value in zip(self.stores.items(), self._evaluator(ops, known), strict=True):
            if symbol.varies != ELEMENT:
                value = self._framework.xp.zeros_like(cast(arrays["grad"], self.precision)) + value
            value = value if array.is_real else cast(value, "int16")
            new[array.key] = ops["view"](value, array.dtype) if array.dtype in HALVES else value
        return new


_tensor_step = cache(TensorStep)
_fingerprints: dict[Recipe, tuple[int, ...]] = {}


def _forget_if_edited(recipe: Recipe) -> None:
    fingerprint = recipe.rule.fingerprint(recipe)
    if _fingerprints.get(recipe, fingerprint) != fingerprint:
        _tensor_step.cache_clear()
    _fingerprints[recipe] = fingerprint


def _negated(value: Symbol) -> Symbol:
    """Where it can, without another pass over the elements."""
    if value.op == "mul" and not value.args[0].varies:
        return -value.args[0] * value.args[1]
    return value.args[0] if value.op == "neg" else -value


@cache
def _operations(framework: Framework, precision: str) -> Operations:
    xp = framework.xp

    def where(condition: Any, a: Any, b: Any) -> Any:
        numbers = isinstance(a, float) and isinstance(b, float)
        return xp.where(condition, framework.cast(a, precision) if numbers else a, b)

    return {
        **library_operations(framework, precision),
        "where": where,
        # One choice where `operations` makes two, which XLA compiles sooner.
        "ratio": lambda a, b: a / where(b == 0, math.inf, b),
        "view": lambda x, dtype: x.view(getattr(xp, dtype)),
        **framework.overrides,
    }
