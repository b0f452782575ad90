"""Checks and converts a whole checkpoint before any of it is used."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from steprule.engine.items import Router, naming, parameter_name
from steprule.engine.options import FORMAT_VERSION, OPTIONS, PENDING, check_shared_options, complete
from steprule.engine.state import Settler, stored_dtypes
from steprule.kernels.program import STEP
from steprule.rules import Rule
from steprule.storage.weights import REMAINDER


def restore(
    rule: Rule, router: Router, groups: Sequence[Mapping[str, Any]], saved: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """New groups, which keep the checkpoint's "params", and a copy of the state for each parameter in order."""
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise ValueError("an optimizer checkpoint must be a dict with 'state' and 'param_groups'")
    if len(groups) != len(saved["param_groups"]):
        raise ValueError("loaded state dict has a different number of parameter groups")
    new_groups = [_restore_group(rule, *pair) for pair in zip(groups, saved["param_groups"], strict=True)]
    if new_groups and new_groups[0]["accumulate"] > 1 and not any(PENDING in group for group in new_groups):
        new_groups[0][PENDING] = 0
    states: list[dict[str, Any]] = []
    for at, (group, new_group) in enumerate(zip(groups, new_groups, strict=True)):
        check_shared_options(new_groups[0], new_group)
        settings = rule.settings(new_group["convention"], new_group)
        recipe = rule.recipe(settings)
        for index, (param, key) in enumerate(zip(group["params"], new_group["params"], strict=True)):
            state, name = saved["state"].get(key) or {}, parameter_name(group, at, index)
            if isinstance(state, Mapping) and all(value is None for value in state.values()):
                state = {}
            if state:
                with naming(name):
                    _check_complete(rule, router, recipe.slots, state)
                    item = router.item((len(states), at, name), param, recipe, settings)
                    settled = Settler(router.host, item.blueprint, param, item.path, copy=True).settle(state, settings)
                    if not settled.get(STEP.key, 0) >= 0:
                        raise ValueError(f"its step count is {float(settled[STEP.key])}")
                # Where no count is kept, only the lack of a buffer says that the first step is still to come.
                if item.blueprint.hides_step and not settled.pop(STEP.key):
                    for array in item.blueprint.state.arrays:
                        if state.get(array.key) is None:
                            del settled[array.key]
                state = {key: deepcopy(value) if value is state.get(key) else value for key, value in settled.items()}
            states.append(dict(state))
    return new_groups, states


def _restore_group(rule: Rule, live: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    if len(live["params"]) != len(saved["params"]):
        raise ValueError(
            "loaded state dict contains a parameter group that doesn't match the size of optimizer's group"
        )
    if saved.get("format_version", 1) > FORMAT_VERSION:
        raise ValueError(f"the checkpoint has format version {saved['format_version']}: upgrade steprule to load it")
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
    # A checkpoint from torch.optim says nothing about the settings that torch lacks, so ours stay.
    inherited = (
        *OPTIONS,
        "max_grad_value",
        "decoupled_weight_decay",
        "foreach",
        "fused",
        "capturable",
        "differentiable",
    )
    group = {name: live[name] for name in inherited if name in live} | deepcopy(dict(saved))
    group |= {"convention": convention, "state_dtype": live["state_dtype"] or saved.get("state_dtype")}
    group |= {
        name: tuple(group[name])
        for name, length in rule.numbers.items()
        if length and isinstance(group.get(name), list)
    }
    if PENDING in group:
        group[PENDING] = int(group[PENDING])
    return complete(rule, group) | {"format_version": FORMAT_VERSION}


def _check_complete(rule: Rule, router: Router, slots: tuple[str, ...], state: Mapping[str, Any]) -> None:
    """Buffers that a setting switches on may be missing: the setting may be newer than the last step."""
    if not isinstance(state, Mapping):
        raise ValueError(f"its state must be a dict, not {type(state).__name__}")
    held = stored_dtypes(router.host, rule, state)
    needed = [STEP.key] if rule.keeps_step else []
    for name in slots:
        slot = rule.state[name]
        if name not in held and (slot.when is None or slot.kind == "scalar"):
            needed.append(slot.key)
    for key in needed:
        if state.get(key) is None:
            raise ValueError(f"its state has no {key!r}, which {rule.name} needs")


def plain(rule: Rule, router: Router, groups: Sequence[Mapping[str, Any]], saved: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of this optimizer's own checkpoint, with state as floats and no remainders or sums."""
    if any(int(group.get(PENDING, 0)) for group in groups):
        raise ValueError("plain state cannot hold a window of accumulated gradients: call flush() first")
    stripped = [{**group, "state_dtype": None, "accumulate": 1} for group in saved["param_groups"]]
    live = [{**group, "state_dtype": None} for group in groups]
    new_groups, states = restore(rule, router, live, {**saved, "param_groups": stripped})
    for group, new_group in zip(groups, new_groups, strict=True):
        new_group["accumulate"] = group["accumulate"]
    keys = [key for group in new_groups for key in group["params"]]
    kept = ({name: value for name, value in state.items() if name != REMAINDER} for state in states)
    return {"state": {key: state for key, state in zip(keys, kept, strict=True) if state}, "param_groups": new_groups}
