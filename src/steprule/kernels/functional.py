"""A step that gives new arrays and changes none, for frameworks that trace it: JAX and TensorFlow."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from steprule.kernels.array import Evaluator, Operations
from steprule.kernels.eager import Library, library_operations
from steprule.kernels.program import precision_for
from steprule.rules import Recipe, Rule
from steprule.rules.step import trace_step
from steprule.storage.array import EPSILON, Array
from steprule.storage.noise import Noise
from steprule.storage.weights import WeightFormat
from steprule.trace import ELEMENT, TENSOR, Symbol, leaf

HALVES = ("bfloat16", "float16")
WEIGHT, DELTA = "weight", "delta"
_T = leaf("t")


class NumpyLike:
    """The library of a module that follows NumPy closely, such as jax.numpy."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self.overrides: Operations = {}

    def cast(self, x: Any, dtype: str) -> Any:
        return self.xp.asarray(x, dtype)


def checked_settings(rule: Rule, convention: str, given: Mapping[str, Any], unknowable: Any = ()) -> dict[str, Any]:
    """`given`, completed by the convention. `unknowable` names the schedules and traced values, which pass unchecked."""
    settings = rule.settings(convention, given)
    for name in given.keys() - rule.conventions[convention].keys():
        raise TypeError(f"{rule.name} got an unexpected keyword argument {name!r}")
    lengths = {name: rule.numbers[name] for name in unknowable}
    rule.check_values(settings | {name: (0.5,) * length if length else 0.5 for name, length in lengths.items()})
    if rule.check and not lengths.keys() - {"lr", "weight_decay"}:
        # Unlike torch, Keras and optax accept Nesterov's look-ahead with no momentum to look along.
        rule.check(settings | ({"nesterov": False} if settings.get("momentum") == 0 else {}))
    return settings


class _Graph(NamedTuple):
    outputs: list[Array]
    evaluator: Evaluator
    scalars: dict[str, Symbol]


@cache
def _graph(recipe: Recipe, decays: bool, dtype: str, result: str) -> _Graph:
    if not decays:
        recipe = replace(recipe, fixed=(*recipe.fixed, ("weight_decay", 0.0)))
    slots, precision, weight = recipe.rule.state, precision_for(dtype), WeightFormat(dtype, compact=False)
    held = {name: Array(slot.key, precision) for name, slot in slots.items() if slot.kind != "scalar"}

    def read(name: str) -> Symbol:
        return held[name].load() if name in held else leaf(("scalar", slots[name].key), TENSOR)

    p = weight.read()
    step = trace_step(recipe, read, Array("grad", precision).load(), p, _T, EPSILON[precision])
    stores = {held[name]: value for name, value in step.state.items() if name in held}
    if result == DELTA:
        stores[Array(DELTA, precision)] = -(step.change + step.shrink * p)
    else:
        stores |= weight.write((1 - step.shrink) * p - step.change, Noise(_T))
    scalars = {slots[name].key: value for name, value in step.state.items() if name not in held}
    return _Graph(list(stores), Evaluator(stores.values()), scalars)


class Update:
    """One update of many tensors, which share a count, the scalar slots, and whatever is computed from those.

    `count` is the number of updates so far. Numbers that are arrays are widened to `scalar_dtype`.
    """

    def __init__(
        self, rule: Rule, library: Library, settings: Mapping[str, Any], count: Any, scalars: Mapping[str, Any],
        scalar_dtype: str,
    ) -> None:  # fmt: skip
        def widened(number: Any) -> Any:
            return float(number) if isinstance(number, int | float) else library.cast(number, scalar_dtype)

        self._library, self._recipe, self._scalar_dtype = library, rule.recipe(settings), scalar_dtype
        self._decays = not (isinstance(settings["weight_decay"], int | float) and settings["weight_decay"] == 0)
        self._ops = {precision: _operations(library, precision) for precision in ("float32", "float64")}
        self._known: dict[Symbol, Any] = {_T: widened(count) + 1}
        self._known |= {leaf(("scalar", key)): widened(value) for key, value in scalars.items()}
        for name, length in rule.numbers.items():
            for index, number in enumerate(settings[name] if length else [settings[name]]):
                if number is not None:
                    self._known[leaf(("setting", name, index))] = widened(number)
        self._prepared: set[Evaluator] = set()

    def scalars(self) -> dict[str, Any]:
        """The new value of each scalar slot, by key."""
        symbols = _graph(self._recipe, self._decays, self._scalar_dtype, WEIGHT).scalars
        return dict(zip(symbols, self._per_tensor(*symbols.values()), strict=True))

    def tensor(self, arrays: Mapping[str, Any], dtype: str, decays: bool, result: str = WEIGHT) -> dict[str, Any]:
        """From "grad", "weight" and the state by key, the new state and `result`: the weight, or the DELTA to add.

        `dtype` is the weight's. The weight may be None where nothing depends on it.
        """
        graph, precision = _graph(self._recipe, decays and self._decays, dtype, result), precision_for(dtype)
        ops, cast = self._ops[precision], self._library.cast
        self._form_corrections(graph.evaluator)
        for symbol in graph.evaluator.leaves:
            if symbol.varies == ELEMENT:
                array, value = symbol.detail, arrays[symbol.detail.key]
                if value is None:
                    raise ValueError(
                        "this optimizer needs the parameters, for weight decay or 16-bit weights: pass them"
                    )
                value = ops["view"](value, "int16") if array.dtype in HALVES else value
                self._known[symbol] = cast(value, precision if array.is_real else "int32")
        values = graph.evaluator(ops, self._known, lambda scalar: cast(scalar, precision))
        new = {}
        for array, symbol, value in zip(graph.outputs, graph.evaluator.outputs, values, strict=True):
            if not symbol.varies:
                value = self._library.xp.zeros_like(cast(arrays["grad"], precision)) + value
            value = value if array.is_real else cast(value, "int16")
            new[array.key] = ops["view"](value, array.dtype) if array.dtype in HALVES else value
        return new

    def _per_tensor(self, *symbols: Symbol) -> list[Any]:
        return Evaluator(symbols)(self._ops[self._scalar_dtype], self._known)

    def _form_corrections(self, evaluator: Evaluator) -> None:
        """In float32, `1 - beta**t` loses three digits for a beta of 0.999, and all of them for one nearer to 1."""
        if evaluator in self._prepared:
            return
        self._prepared.add(evaluator)
        for symbol in evaluator.order:
            if symbol.op == "sub" and not symbol.varies and symbol not in self._known:
                one, power = symbol.args
                if one.op == "constant" and one.detail == 1 and power.op == "pow":
                    base, exponent = self._per_tensor(*power.args)
                    if isinstance(base, float) and base > 0 and not isinstance(exponent, float):
                        self._known[symbol] = -self._library.xp.expm1(exponent * math.log(base))


def _operations(library: Library, precision: str) -> Operations:
    def where(condition: Any, a: Any, b: Any) -> Any:
        numbers = isinstance(a, float) and isinstance(b, float)
        return library.xp.where(condition, library.cast(a, precision) if numbers else a, b)

    return {
        **library_operations(library, precision),
        "where": where,
        "view": lambda x, dtype: x.view(getattr(library.xp, dtype)),
        **library.overrides,
    }
