"""Runs from and to optax."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import steprule
from steprule.engine.options import OPTIONS
from steprule.graph.shapes import TENSOR
from steprule.rules import RULES, Rule, Slot
from steprule.transfer.matching import Convert, Match, matched, shared
from steprule.transfer.run import SEVERAL_RULES, Parameter, Run, portable

# What stock optax calls each slot: by its key, or else by its kind.
_FIELDS_BY_KEY = {"momentum_buffer": "trace", "sum": "sum_of_squares", "max_exp_avg_sq": "nu_max"}
_FIELDS_IN_RULE = {
    RULES["adadelta"]: {"square_avg": "e_g", "acc_delta": "e_x"},
    RULES["muon"]: {"momentum_buffer": "mu"},
    # Only the sign of `prev` counts.
    RULES["rprop"]: {"prev": "prev_updates", "step_size": "step_sizes"},
    RULES["schedulefreeadamw"]: {"z": "z", "weight_sum": "weight_sum", "lr_max": "max_lr"},
}
_FIELDS = {"mu", "nu", *_FIELDS_BY_KEY.values()}
_ELSEWHERE = {
    "max_grad_norm": "Pass max_grad_norm=None, and chain optax.clip_by_global_norm before it",
    "accumulate": "Pass accumulate=1, and wrap it in optax.MultiSteps",
    "lazy": "Pass lazy=False to go on with dense updates",
}


def from_optax(transformation: Any, state: Any, params: Any, *, updates: int | None = None) -> Run:
    """`state` is from steprule.optax or stock optax, alone or inside a chain. Names are paths, such as "dense/kernel".

    optax keeps no settings in its state, so `transformation` is the steprule.optax one with the run's arguments.
    `updates` is the number of updates so far, for a state that keeps no count.
    """
    if not isinstance(transformation, steprule.optax.RuleTransformation):
        raise TypeError("pass the steprule.optax transformation with the run's arguments, outside any chain or wrapper")
    stepper, (named, tree) = transformation.stepper, _named(params)
    rule = stepper.rule
    if rule is RULES["muon"]:
        state = _without_idle_adamw(state)
    own = _own_state(rule, stepper.settings, state)
    count = updates if own.count is None else int(own.count)
    # Without a schedule, some optimizers keep no count. Their next update is like any after the first.
    step = 1 if count is None else count
    settings = portable(rule, stepper.settings_at(step))
    columns = {key: tree.flatten_up_to(slot) for key, slot in own.slots.items()}
    parameters = []
    for at, ((name, weight), decays) in enumerate(zip(named, tree.flatten_up_to(stepper.decays(params)), strict=True)):
        held = own.scalars | {key: column[at] for key, column in columns.items()}
        arrays = {key: np.array(value) for key, value in held.items() if value is not None}
        arrays = {key: array.astype(np.float32) if array.itemsize < 4 else array for key, array in arrays.items()}
        given = settings if decays else {**settings, "weight_decay": 0.0}
        parameters.append(Parameter(name, np.shape(weight), given, step, arrays))
    scheduled = stepper.scheduled()
    return Run(rule, parameters, scheduled, count is not None)


def to_optax(
    run: Run, params: Any, *, match: Match = "order", convert: Convert | None = None, **settings: Any
) -> tuple[Any, Any]:
    """A steprule.optax transformation, and its state for `params`. JAX orders a dict by its keys."""
    constructor = steprule.optax.from_rule(run.rule)
    import jax

    named, tree = _named(params)
    parameters = matched(run, named, match, convert, settings)
    given, decays = shared(parameters, "optax")
    for name, advice in _ELSEWHERE.items():
        if given.pop(name, OPTIONS[name]) != OPTIONS[name]:
            raise ValueError(f"the run has {name}, which is no part of an optax optimizer. {advice}")
    if "learning_rate" in given:
        del given["lr"]
    transformation = constructor(mask=None if all(decays) else tree.unflatten(decays), **given)
    state = transformation.init(params)

    def filled(fresh: Any, parameter: Parameter, key: str) -> Any:
        saved = parameter.state.get(key)
        if saved is None:
            return fresh
        return jax.device_put(saved.astype(fresh.dtype), fresh.sharding if fresh.committed else None)

    slots = {
        key: tree.unflatten([filled(*pair, key) for pair in zip(tree.flatten_up_to(slot), parameters, strict=True)])
        for key, slot in state.slots.items()
    }
    scalars = {key: filled(fresh, parameters[0], key) for key, fresh in state.scalars.items()}
    count = None if state.count is None else state.count + parameters[0].step
    return transformation, state._replace(count=count, slots=slots, scalars=scalars)


def _named(params: Any) -> tuple[list[tuple[str, Any]], Any]:
    import jax

    leaves, tree = jax.tree.flatten_with_path(params)
    return [(jax.tree_util.keystr(path, simple=True, separator="/"), leaf) for path, leaf in leaves], tree


def _parts(state: Any, fields: Sequence[str] | set[str]) -> list[Any]:
    """The named tuples in an optax state that have any of these fields."""
    import jax

    def has_field(node: Any) -> bool:
        return not set(getattr(node, "_fields", ())).isdisjoint(fields)

    return list(filter(has_field, jax.tree.leaves(state, is_leaf=has_field)))


def _without_idle_adamw(state: Any) -> Any:
    """`muon` keeps a state for AdamW even if that has no leaf to step."""
    import jax

    def only_muon(node: Any) -> Any:
        if not is_partition(node):
            return node
        moments = [
            part.slots if "slots" in part._fields else part.nu
            for part in _parts(node.inner_states["adam"], ["slots", "nu"])
        ]
        if jax.tree.leaves(moments):
            raise ValueError(f"{SEVERAL_RULES}, since AdamW steps some leaves: save optax's state instead")
        return node.inner_states["muon"]

    def is_partition(node: Any) -> bool:
        return set(getattr(node, "inner_states", ())) == {"muon", "adam"}

    return jax.tree.map(only_muon, state, is_leaf=is_partition)


def _stock_field(rule: Rule, slot: Slot) -> str:
    fields = _FIELDS_IN_RULE.get(rule, _FIELDS_BY_KEY)
    return fields.get(slot.key, "mu" if slot.kind == "signed" else "nu")


def _own_state(rule: Rule, settings: dict[str, Any], state: Any) -> Any:
    if any(part.mini_step for part in _parts(state, ["mini_step"])):
        raise ValueError("the state is inside a window of optax.MultiSteps: finish it first")
    slots = [rule.state[name] for name in rule.variant(settings).switched_on]
    if ours := _parts(state, ["slots"]):
        found, wanted = [key for part in ours for key in (*part.slots, *part.scalars)], [slot.key for slot in slots]
        own = ours[0]
    else:
        if settings["convention"] != "optax":
            raise ValueError(f"stock optax state has the convention 'optax', not {settings['convention']!r}")
        names = {slot.key: _stock_field(rule, slot) for slot in slots}
        known = {*_FIELDS, *names.values()}
        parts = _parts(state, known)
        # Schedule-free wraps another optimizer's state.
        parts += _parts([getattr(part, "base_optimizer_state", None) for part in parts], known)
        fields = {name: value for part in parts for name, value in part._asdict().items()}
        found, wanted = [name for part in parts for name in part._fields if name in known], list(names.values())
        count = next((part.count for part in (*parts, *_parts(state, ["count"])) if "count" in part._fields), None)
        held = {key: fields.get(name) for key, name in names.items()}
        scalars = {slot.key: held.pop(slot.key) for slot in slots if slot.varies is TENSOR}
        own = steprule.optax.RuleState(count, held, scalars, None)
    if sorted(found) != sorted(wanted):
        raise ValueError(f"the state holds {sorted(found)}, but this {rule.name} has {sorted(wanted)}")
    return own
