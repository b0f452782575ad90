"""Runs from and to torch and NumPy, whose optimizers have parameter groups and a count for each parameter."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import steprule
from steprule.engine.averaging import Averaging
from steprule.engine.ema import ema_decay_of
from steprule.engine.options import SHOWS_AVERAGE
from steprule.engine.several_rules import rule_of
from steprule.engine.state.averaged import in_other_mode
from steprule.program import STEP
from steprule.rules import RULES, Rule
from steprule.transfer.matching import Convert, Match, matched
from steprule.transfer.run import SEVERAL_RULES, Parameter, Run, portable, warn_of_subclass

_HOLDS_AVERAGE = "the parameters hold their average: call the optimizer's train() before you move the run"


def from_torch(optimizer: Any, *, updates: int | None = None) -> Run:
    """`optimizer` is from steprule.torch or torch.optim. It has names if it was given `named_parameters()`.

    `updates` is the number of updates so far, for an optimizer that keeps no count, such as SGD.
    """
    if isinstance(optimizer, steprule.torch.optimizer.RuleOptimizer):
        rule, saved = optimizer.rule, optimizer.plain_state_dict()
    else:
        rule, saved = _stock_rule(optimizer), optimizer.state_dict()
        if rule is RULES["sparseadam"]:
            saved["param_groups"] = [{**group, "lazy": True} for group in saved["param_groups"]]
    warn_of_subclass(optimizer, rule)
    # Each of torch's schedulers leaves this key, but for ReduceLROnPlateau.
    is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
    parameters = _read(rule, optimizer, saved, _tensor_to_numpy, updates)
    counted = updates is not None or all(_keeps_step(rule, each.settings) for each in parameters)
    return Run(rule, parameters, ("lr",) if is_scheduled else (), counted)


def from_numpy(optimizer: Any) -> Run:
    warn_of_subclass(optimizer, optimizer.rule)
    # SGD keeps no count for each parameter, but a schedule needs one.
    updates = optimizer.param_groups[0]["updates"]
    parameters = _read(optimizer.rule, optimizer, optimizer.plain_state_dict(), np.array, updates)
    return Run(optimizer.rule, parameters, ("lr",) if optimizer._schedules else ())


def to_torch(
    run: Run, params: Iterable[Any] | Mapping[str, Any], *, match: Match = "order", convert: Convert | None = None,
    **settings: Any,
) -> Any:  # fmt: skip
    """A steprule.torch optimizer for `model.parameters()` or `model.named_parameters()`."""
    constructor = steprule.torch.from_rule(run.rule)
    import torch

    if "lr" in run.scheduled and "lr" not in settings:
        # A scheduler comes after the optimizer, so a missing one cannot be refused here.
        warnings.warn(
            "the run's lr followed a schedule, and stays at its present value. "
            "To attach a scheduler, pass the rate that the schedule starts from as lr=",
            stacklevel=2,
        )
        run = replace(run, scheduled=tuple(name for name in run.scheduled if name != "lr"))
    named, has_names = _named(params)
    parameters = matched(run, named, match, convert, settings)
    groups: dict[str, list[int]] = {}
    for at, parameter in enumerate(parameters):
        groups.setdefault(repr(sorted(parameter.settings.items())), []).append(at)
    members = [[named[at] if has_names else named[at][1] for at in group] for group in groups.values()]
    return _build(constructor, run, parameters, list(groups.values()), members, lambda x: torch.from_numpy(x.copy()))


def to_numpy(
    run: Run, params: Iterable[Any] | Mapping[str, Any], *, match: Match = "order", convert: Convert | None = None,
    **settings: Any,
) -> Any:  # fmt: skip
    """A steprule.numpy optimizer for a list or dict of arrays."""
    named, has_names = _named(params)
    parameters = matched(run, named, match, convert, settings)
    # `step` takes gradients in the order of the groups, so only neighbours share one.
    groups: list[list[int]] = []
    for at, parameter in enumerate(parameters):
        if not at or parameter.settings != parameters[at - 1].settings:
            groups.append([])
        groups[-1].append(at)
    members = [dict(named[at] for at in group) if has_names else [named[at][1] for at in group] for group in groups]
    optimizer = _build(steprule.numpy.from_rule(run.rule), run, parameters, groups, members, np.asarray)
    optimizer.param_groups[0]["updates"] = run.updates
    return optimizer


def _keeps_step(rule: Rule, settings: Mapping[str, Any]) -> bool:
    return rule.variant(rule.settings(settings["convention"], settings)).keeps_step


def _stock_rule(optimizer: Any) -> Rule:
    import torch

    stock = {getattr(torch.optim, rule.name, None): rule for rule in RULES.values()}
    for cls in type(optimizer).__mro__:
        if cls in stock:
            return stock[cls]
    raise TypeError(f"steprule has no rule for torch's {type(optimizer).__name__}")


def _tensor_to_numpy(tensor: Any) -> np.ndarray:
    from steprule.torch.arrays import densified

    whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return densified(whole.float() if whole.itemsize < 4 else whole).numpy(force=True).copy()


def _read(
    rule: Rule, optimizer: Any, saved: Mapping[str, Any], copy: Callable[[Any], np.ndarray], updates: int | None
) -> list[Parameter]:
    if any(rule_of(group, rule) is not rule for group in optimizer.param_groups):
        raise ValueError(f"{SEVERAL_RULES}: use its state_dict() instead")
    if any(ema_decay_of(rule, group) is not None for group in optimizer.param_groups):
        warnings.warn("ema_decay and its average of the weights do not travel with the run", stacklevel=3)
    if isinstance(optimizer, Averaging) and in_other_mode(optimizer._averaged(), should_show_average=False):
        raise ValueError(_HOLDS_AVERAGE)
    parameters: list[Parameter] = []
    # torch's SGD tells only whether it has stepped.
    updates = int(any(saved["state"].values())) if updates is None else updates
    keys = [slot.key for slot in rule.state.values()]
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        if group.get(SHOWS_AVERAGE):
            raise ValueError(_HOLDS_AVERAGE)
        settings, names = portable(rule, group), group.get("param_names")
        for index, (param, position) in enumerate(zip(live["params"], group["params"], strict=True)):
            state = saved["state"].get(position, {})
            arrays = {key: copy(state[key]) for key in keys if state.get(key) is not None}
            step = int(state.get(STEP.key, 0) if _keeps_step(rule, settings) else updates)
            name = names[index] if names else str(len(parameters))
            parameters.append(Parameter(name, tuple(param.shape), settings, step, arrays))
    return parameters


def _named(params: Iterable[Any] | Mapping[str, Any]) -> tuple[list[tuple[str, Any]], bool]:
    """Where parameters have no names, their positions stand in."""
    items: list[Any] = list(params.items() if isinstance(params, Mapping) else params)
    has_names = all(isinstance(item, tuple) for item in items)
    return items if has_names else [(str(at), item) for at, item in enumerate(items)], has_names


def _build(
    constructor: Any, run: Run, parameters: list[Parameter], groups: list[list[int]], members: list[Any],
    wrap: Callable[[np.ndarray], Any],
) -> Any:  # fmt: skip
    def spelled_out(parameter: Parameter) -> dict[str, Any]:
        # Otherwise a group would take the first one's form.
        return run.rule.settings(parameter.settings["convention"], parameter.settings)

    settings = [
        spelled_out(parameters[group[0]]) if at else parameters[group[0]].settings for at, group in enumerate(groups)
    ]
    optimizer = constructor(
        [{**each, "params": params} for each, params in zip(settings, members, strict=True)], **settings[0]
    )
    state = {
        position: {STEP.key: parameter.step, **{key: wrap(array) for key, array in parameter.state.items()}}
        for position, parameter in enumerate(parameters[at] for group in groups for at in group)
        if parameter.state or (parameter.step and _keeps_step(run.rule, parameter.settings))
    }
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    return optimizer
