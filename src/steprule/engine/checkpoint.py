"""Checks and converts a whole checkpoint before any of it is used."""

from collections.abc import Container, Mapping, Sequence
from copy import deepcopy
from typing import Any

from steprule.backends.arrays.library import Tensor
from steprule.engine.ema import EMA_DECAY
from steprule.engine.engine import Engine
from steprule.engine.inputs import Group, naming, parameter_name
from steprule.engine.options import (
    FORMAT_VERSION,
    OPTIONS,
    PENDING,
    ROUNDING,
    check_shared_options,
    complete,
)
from steprule.engine.planning.gradients import GradientForm
from steprule.engine.planning.routing import choose_route
from steprule.engine.several_rules import RULE, rule_of
from steprule.engine.state.averaged import check_training_weight
from steprule.engine.state.fitting import fit_state, stored_dtypes
from steprule.graph.shapes import TENSOR
from steprule.program import STEP
from steprule.rules import Rule, Variant
from steprule.storage.noise import SEED
from steprule.storage.weights import REMAINDER

# A checkpoint from torch.optim may say nothing about these, and then ours stay.
_INHERITED = (
    *OPTIONS,
    RULE,
    EMA_DECAY,
    ROUNDING,
    "max_grad_value",
    "decoupled_weight_decay",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
)


def restore(
    engine: Engine, groups: Sequence[Group], saved: Mapping[str, Any], given: Container[str] = ()
) -> tuple[list[Group], list[dict[str, Any]]]:
    """New groups, which keep the checkpoint's "params", and a copy of the state for each parameter in order.

    `given` names the arguments that were passed to the constructor.
    """
    check_layout(saved)
    if len(groups) != len(saved["param_groups"]):
        raise ValueError("loaded state dict has a different number of parameter groups")
    new_groups = [_restore_group(engine.rule, *pair, given) for pair in zip(groups, saved["param_groups"], strict=True)]
    if new_groups and new_groups[0]["accumulate"] > 1 and not any(PENDING in group for group in new_groups):
        new_groups[0][PENDING] = 0
    states = []
    for at, (group, new_group) in enumerate(zip(groups, new_groups, strict=True)):
        check_shared_options(new_groups[0], new_group)
        rule = rule_of(new_group, engine.rule)
        settings = rule.settings(new_group["convention"], new_group)
        variant = rule.variant(settings)
        for index, (param, key) in enumerate(zip(group["params"], new_group["params"], strict=True)):
            with naming(parameter_name(group, at, index)):
                states.append(_restore_state(engine, param, variant, settings, saved["state"].get(key) or {}))
    return new_groups, states


def check_layout(saved: object) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("an optimizer checkpoint must be a dict with 'state' and 'param_groups'")


def _restore_group(own: Rule, live: Group, saved: Mapping[str, Any], given: Container[str]) -> Group:
    if len(live["params"]) != len(saved["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
        )
    if saved.get("format_version", 1) > FORMAT_VERSION:
        raise ValueError(f"the checkpoint has format version {saved['format_version']}: upgrade steprule to load it")
    rule = rule_of(live, own)
    if RULE in saved and rule_of(saved, own) is not rule:
        raise ValueError(f"the checkpoint has a group of {saved[RULE]!r} where this optimizer has one of {rule.name}")
    convention = saved.get("convention", "torch")
    if convention != live["convention"]:
        raise ValueError(
            f"the checkpoint has the convention {convention!r}, but this optimizer has {live['convention']!r}"
        )
    # Early versions of torch lacked some of these.
    optional = {"eps", *(setting for slot in rule.state.values() for setting in (slot.when, slot.initial))}
    for name in ("lr", *rule.own_settings):
        if name in rule.numbers and name not in saved and name not in optional:
            raise ValueError(f"the checkpoint has no {name!r}, so it is not from {rule.name}")
    group = {name: live[name] for name in _INHERITED if name in live} | deepcopy(dict(saved))
    group |= {"convention": convention, "state_dtype": live["state_dtype"] or saved.get("state_dtype")}
    if ROUNDING in live and (ROUNDING in given or live[ROUNDING] == "stochastic"):
        group[ROUNDING] = live[ROUNDING]
    for name, length in rule.numbers.items():
        if length and isinstance(group.get(name), list):
            group[name] = tuple(group[name])
    if PENDING in group:
        group[PENDING] = int(group[PENDING])
    return complete(rule, group) | {"format_version": FORMAT_VERSION}


def _restore_state(
    engine: Engine, param: Tensor, variant: Variant, settings: Mapping[str, Any], saved: Mapping[str, Any]
) -> dict[str, Any]:
    if not isinstance(saved, Mapping):
        raise ValueError(f"its state must be a dict, not {type(saved).__name__}")
    if all(value is None for value in saved.values()):
        return {}
    if engine.host.arrays.awaits_shape(param):
        # Its first step will check this.
        return deepcopy(dict(saved))
    route = choose_route(engine.host, engine.programs, param, variant, settings, GradientForm())
    program = route.program
    _check_complete(engine, program.variant, saved)
    check_training_weight(engine.host.arrays, variant.rule, param, saved, settings)
    state = fit_state(engine.host, program, route.path, param, saved, settings, copy=True)
    if not state.get(STEP.key, 0) >= 0:
        raise ValueError(f"its step count is {float(state[STEP.key])}")
    # Where no count is kept, only the lack of a buffer says that the first step is still to come.
    if program.hides_step and STEP.key not in saved and not state.pop(STEP.key):
        for array in program.state.arrays:
            if saved.get(array.key) is None:
                del state[array.key]
    # Entries that are not ours have not been copied yet.
    return {key: deepcopy(value) if value is saved.get(key) else value for key, value in state.items()}


def _check_complete(engine: Engine, variant: Variant, state: Mapping[str, Any]) -> None:
    """Buffers that a setting switches on may be missing: the setting may be newer than the last step."""
    rule = variant.rule
    held = stored_dtypes(engine.host.arrays, rule, state)
    needed = [STEP.key] if variant.keeps_step else []
    for name in variant.slots:
        slot = rule.state[name]
        if name not in held and (slot.when is None or slot.varies is TENSOR):
            needed.append(slot.key)
    for key in needed:
        if state.get(key) is None:
            raise ValueError(f"its state has no {key!r}, which {rule.name} needs")


def plain(engine: Engine, groups: Sequence[Group], saved: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of this optimizer's own checkpoint, with state as floats and no remainders or sums."""
    if any(int(group.get(PENDING, 0)) for group in groups):
        raise ValueError("plain state cannot hold a window of accumulated gradients: call flush() first")
    stripped = [{**group, "state_dtype": None, "accumulate": 1} for group in saved["param_groups"]]
    live = [{**group, "state_dtype": None} for group in groups]
    new_groups, states = restore(engine, live, {**saved, "param_groups": stripped})
    for group, new_group in zip(groups, new_groups, strict=True):
        new_group["accumulate"] = group["accumulate"]
    keys = [key for group in new_groups for key in group["params"]]
    kept = ({name: value for name, value in state.items() if name not in (REMAINDER, SEED)} for state in states)
    return {"state": {key: state for key, state in zip(keys, kept, strict=True) if state}, "param_groups": new_groups}
