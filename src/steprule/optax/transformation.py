"""A rule as a GradientTransformation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from steprule.backends.arrays.functional import (
    DELTA,
    GRAD,
    WEIGHT,
    SharedStep,
    needs_count,
    resolve_arguments,
    shared_slots,
)
from steprule.backends.arrays.on_jax import JAX
from steprule.graph.shapes import ELEMENT, TENSOR, shape_of
from steprule.optax.halves import exact_weight, update_and_remainder
from steprule.rules import Rule, Slot
from steprule.rules.resolving import refuse_rounded
from steprule.rules.settings import plain_setting
from steprule.storage.bits import HALVES
from steprule.storage.weights import REMAINDER

_PRECISIONS = {np.dtype(name): np.finfo(name).dtype.name for name in ("float32", "float64", "complex64", "complex128")}
_KEEP_WIDE = "Pass it as a Python number or in float32, and give optax.inject_hyperparams hyperparam_dtype=jnp.float32"


class RuleState(NamedTuple):
    """`slots` and `scalars` are by torch's state keys. Each slot is a tree like the parameters.

    `scalars` has the scalar slots that are the same for all parameters.
    `count` is None where neither the rule nor a schedule needs it.
    `remainder` has the bits that rounding took from each 16-bit weight.
    """

    count: Any
    slots: dict[str, Any]
    scalars: dict[str, Any]
    remainder: Any


class RuleTransformation(optax.GradientTransformationExtraArgs):
    """Its `init` and `update` belong to `stepper`, which holds the rule and the settings."""

    @property
    def stepper(self) -> "Stepper":
        return self.init.__self__


class PartitionedTransformation(RuleTransformation):
    """`optax.partition` over several rules. `stepper` is that of the `main` one."""

    main: RuleTransformation

    @property
    def stepper(self) -> "Stepper":
        return self.main.stepper


def transformation(
    rule: Rule,
    convention: str,
    given: Mapping[str, Any],
    mask: Any = None,
    slot_dtypes: Mapping[str, Any] | None = None,
) -> RuleTransformation:
    """`given` has torch's names, and None for whatever was left out. `slot_dtypes` is by key."""
    refuse_rounded(rule, given, _KEEP_WIDE)
    given = {name: plain_setting(value) for name, value in given.items() if value is not None}
    unknowable = [name for name in given.keys() & rule.numbers if not _is_known(given[name])]
    stepper = Stepper(rule, resolve_arguments(rule, convention, given, unknowable), mask, slot_dtypes or {})
    return RuleTransformation(stepper.init, stepper.update)


class Initialized(NamedTuple):
    """One call of a rule's `init`."""

    stepper: "Stepper"
    params: Any
    state: RuleState


_inits: ContextVar[list[Initialized]] = ContextVar("inits")


@contextmanager
def recording_inits() -> Iterator[list[Initialized]]:
    token = _inits.set([])
    try:
        yield _inits.get()
    finally:
        _inits.reset(token)


def _is_known(number: Any) -> bool:
    parts = number if isinstance(number, tuple) else (number,)
    return not any(callable(part) or isinstance(part, jax.Array) for part in parts)


class Stepper:
    def __init__(self, rule: Rule, settings: dict[str, Any], mask: Any, slot_dtypes: Mapping[str, Any]) -> None:
        self.rule, self.settings, self._mask, self._slot_dtypes = rule, settings, mask, slot_dtypes

    def scheduled(self) -> tuple[str, ...]:
        """The names of the settings that follow a schedule."""
        return tuple(name for name, value in self.settings.items() if any(map(callable, jax.tree.leaves(value))))

    def settings_at(self, count: Any) -> dict[str, Any]:
        """With each schedule replaced by its value after `count` updates."""

        def now(number: Any) -> Any:
            if isinstance(number, tuple):
                return tuple(map(now, number))
            return number(count) if callable(number) else number

        settings = {name: now(value) for name, value in self.settings.items()}
        refuse_rounded(self.rule, settings, _KEEP_WIDE)
        return settings

    def decays(self, tree: Any) -> Any:
        """Whether each leaf has weight decay, as a tree like this one."""
        # A mask that is itself a model can be called, but its leaves cannot.
        is_function = callable(self._mask) and all(map(callable, jax.tree.leaves(self._mask)))
        mask = True if self._mask is None else self._mask(tree) if is_function else self._mask
        return jax.tree.map(lambda decays, branch: jax.tree.map(lambda _: decays, branch), mask, tree)

    def init(self, params: Any) -> RuleState:
        slots, scalars = {}, {}
        variant = self.rule.variant(self.settings)
        shared = shared_slots(variant)
        for name in variant.switched_on:
            slot = self.rule.state[name]
            first = slot.first_value(self.settings)
            if name in shared:
                scalars[slot.key] = jnp.asarray(first, _scalar_dtype())
            else:
                make = partial(_first_state, slot, first=first, dtype=self._slot_dtypes.get(slot.key))
                slots[slot.key] = jax.tree.map(make, params)
        counts = needs_count(self.rule, self.settings) or self.scheduled()
        state = RuleState(jnp.zeros((), jnp.int32) if counts else None, slots, scalars, _new_remainder(params))
        _inits.get([]).append(Initialized(self, params, state))
        return state

    def update(self, updates: Any, state: RuleState, params: Any = None, **extra_args: Any) -> tuple[Any, RuleState]:
        tree: Any
        grads, tree = jax.tree.flatten(updates, is_leaf=lambda grad: grad is None)
        absent = [None] * len(grads)
        columns = {key: tree.flatten_up_to(slot) for key, slot in state.slots.items()}
        has_remainder = state.remainder is not None and any(grad is not None for grad in grads)
        columns[REMAINDER] = tree.flatten_up_to(state.remainder) if has_remainder else absent
        weights = absent if params is None else tree.flatten_up_to(params)
        decays = [True] * len(grads) if self._mask is None else tree.flatten_up_to(self.decays(updates))
        count = None if state.count is None else optax.safe_increment(state.count)
        t = 1 if count is None else count
        update = SharedStep(self.rule, JAX, self.settings_at(state.count), t, state.scalars, _scalar_dtype())
        deltas = list(absent)
        for at, grad in enumerate(grads):
            if grad is not None:
                old = {key: column[at] for key, column in columns.items()}
                new = self._step_leaf(update, {**old, GRAD: grad, WEIGHT: weights[at]}, bool(decays[at]))
                deltas[at] = new.pop(DELTA)
                for key, value in new.items():
                    columns[key][at] = value if value.dtype == old[key].dtype else value.astype(old[key].dtype)
        return tree.unflatten(deltas), RuleState(
            count,
            {key: tree.unflatten(columns[key]) for key in state.slots},
            {key: jnp.asarray(value, state.scalars[key].dtype) for key, value in update.new_scalars().items()},
            tree.unflatten(columns[REMAINDER]) if has_remainder else state.remainder,
        )

    def _step_leaf(self, update: SharedStep, arrays: dict[str, Any], decays: bool) -> dict[str, Any]:
        grad, weight, remainder = arrays[GRAD], arrays[WEIGHT], arrays[REMAINDER]
        if weight is None and remainder is not None:
            raise ValueError("this optimizer needs the parameters, because they have 16 bits: pass them to update")
        if weight is None or jnp.result_type(weight).name not in HALVES:
            return self._step_unrounded(update, arrays, decays)
        if remainder is None or remainder.shape != weight.shape:
            # The weight was cast or resized after `init`.
            remainder = jnp.zeros_like(weight, jnp.int16)
        exact = exact_weight(weight, remainder)
        new = self._step_unrounded(update, {**arrays, WEIGHT: exact}, decays)
        dtype = jnp.result_type(grad, float)
        if arrays[REMAINDER] is None:
            new[DELTA] = new[DELTA].astype(dtype)
        else:
            new[DELTA], new[REMAINDER] = update_and_remainder(weight, exact + new[DELTA], dtype)
        return new

    def _step_unrounded(self, update: SharedStep, arrays: dict[str, Any], decays: bool) -> dict[str, Any]:
        grad, weight = arrays[GRAD], arrays[WEIGHT]
        dtype = _working_dtype(grad if weight is None else weight)
        details = (_PRECISIONS[dtype], jnp.ndim(grad), decays, DELTA)
        if dtype.kind != "c" or self.settings["convention"] == "optax":
            return update.step_tensor(arrays, *details)
        # As in torch, a complex number is a pair of reals.
        new = update.step_tensor(jax.tree.map(_as_pairs, {**arrays, GRAD: jnp.asarray(grad, dtype)}), *details)
        return {key: jax.lax.complex(x[..., 0], x[..., 1]) if x.ndim else x for key, x in new.items()}


def _scalar_dtype() -> str:
    return jnp.result_type(float).name


def _working_dtype(weight: Any) -> Any:
    dtype = jax.typeof(weight).dtype
    return dtype if dtype in _PRECISIONS else np.dtype("float32")


def _first_state(slot: Slot, weight: Any, first: Any, dtype: Any) -> jax.Array | None:
    if not slot.exists_for(jnp.ndim(weight)):
        return None
    if slot.varies is TENSOR:
        return jnp.asarray(first, _scalar_dtype())
    dtype = dtype or _working_dtype(weight)
    if slot.kind == "copy":
        return jnp.array(weight, dtype)
    if slot.varies is ELEMENT:
        return jnp.full_like(weight, first, dtype)
    return jnp.full(shape_of(slot.varies, jnp.shape(weight)), first, jnp.finfo(dtype).dtype)


def _as_pairs(x: Any) -> Any:
    return jnp.stack([jnp.real(x), jnp.imag(x)], axis=-1) if jnp.iscomplexobj(x) else x


def _new_remainder(params: Any) -> Any:
    if not jax.tree.leaves(params):
        # `optax.tree_map_params` starts from a tree with no leaves, and only a leaf matches any remainder.
        return jnp.zeros((), jnp.int16)
    remainder = jax.tree.map(
        lambda weight: jnp.zeros_like(weight, jnp.int16) if jnp.result_type(weight).name in HALVES else None, params
    )
    return remainder if jax.tree.leaves(remainder) else None
