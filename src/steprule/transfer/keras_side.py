"""Runs from and to Keras 3."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

import steprule
from steprule.graph.shapes import shape_of
from steprule.rules import RULES, Rule
from steprule.transfer.matching import Convert, Match, matched, shared
from steprule.transfer.run import SEVERAL_RULES, Parameter, Run, portable, warn_of_subclass


def from_keras(optimizer: Any) -> Run:
    """`optimizer` is from steprule.keras or keras.optimizers, and is built. Names are the variables' paths."""
    if hasattr(optimizer, "inner_optimizer"):
        _warn_of("a dynamic loss scale")
        optimizer = optimizer.inner_optimizer
    is_ours = isinstance(optimizer, steprule.keras.optimizer.RuleOptimizer)
    rule = optimizer.rule if is_ours else _stock_rule(optimizer)
    if not optimizer.built:
        raise ValueError("the Keras optimizer has no state yet: train with it, or call its build(variables)")
    step, pending = divmod(int(optimizer._iterations.numpy()), optimizer.gradient_accumulation_steps or 1)
    if pending:
        raise ValueError(f"the optimizer is {pending} batches into a window of accumulated gradients: finish it first")
    if rule is RULES["muon"] and any(each is not None for each in optimizer.adam_velocities):
        raise ValueError(f"{SEVERAL_RULES}, since AdamW steps some variables: use Keras's own files instead")
    warn_of_subclass(optimizer, rule)
    for name in ("clipnorm", "use_ema", "loss_scale_factor"):
        if getattr(optimizer, name):
            _warn_of(name)
    settings = _settings(rule, optimizer)
    variables = optimizer._trainable_variables
    held = (
        [{**optimizer.held.scalars, **each} for each in optimizer.held.arrays] if is_ours else _stock_state(optimizer)
    )
    states = [_copied_state(rule, each, tuple(variable.shape)) for each, variable in zip(held, variables, strict=True)]
    undecayed = {**settings, "weight_decay": 0.0}
    parameters = [
        Parameter(
            _path(each), tuple(each.shape), settings if optimizer._use_weight_decay(each) else undecayed, step, state
        )
        for each, state in zip(variables, states, strict=True)
    ]
    return Run(rule, parameters, ("lr",) if callable(optimizer._learning_rate) else ())


def to_keras(
    run: Run, variables: Iterable[Any], *, match: Match = "order", convert: Convert | None = None, **settings: Any
) -> Any:
    """A steprule.keras optimizer for `model.trainable_variables`, ready for `model.compile`."""
    variables = list(variables)
    parameters = matched(run, [(_path(variable), variable) for variable in variables], match, convert, settings)
    given, decays = shared(parameters, "Keras")
    if given.pop("lazy", False):
        raise ValueError("Keras has no lazy updates. Pass lazy=False to go on with dense ones")
    if "learning_rate" in given:
        del given["lr"]
    window = given.pop("accumulate", 1)
    given.setdefault("global_clipnorm", given.pop("max_grad_norm", None))
    given.setdefault("gradient_accumulation_steps", window if window > 1 else None)
    if run.rule is RULES["muon"]:
        given["exclude_embeddings"] = False
    optimizer = steprule.keras.from_rule(run.rule)(**given)
    optimizer.exclude_from_weight_decay([variable for variable, on in zip(variables, decays, strict=True) if not on])
    optimizer.build(variables)
    optimizer._iterations.assign(parameters[0].step * (optimizer.gradient_accumulation_steps or 1))
    for parameter, held in zip(parameters, optimizer.held.arrays, strict=True):
        targets = {**optimizer.held.scalars, **held}
        for key in parameter.state.keys() & targets:
            targets[key].assign(parameter.state[key].copy())
    return optimizer


def _path(variable: Any) -> str:
    return str(getattr(variable, "path", variable.name))


def _warn_of(feature: str) -> None:
    warnings.warn(f"{feature} belongs to Keras alone, and does not travel with the run", stacklevel=3)


def _copied_state(rule: Rule, held: dict[str, Any], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Keras's own Adafactor has variables that it does not use, and drops the axis that a mean was taken over."""
    slots = [slot for slot in rule.state.values() if slot.key in held and slot.exists_for(len(shape))]
    return {slot.key: _copied(held[slot.key]).reshape(shape_of(slot.varies, shape)) for slot in slots}


def _copied(variable: Any) -> np.ndarray:
    return np.array(variable.numpy(), np.float64 if variable.dtype == "float64" else np.float32)


def _stock_state(optimizer: Any) -> list[dict[str, Any]]:
    """For each weight, its state variables by key."""
    states: list[dict[str, Any]] = [{} for _ in optimizer._trainable_variables]
    for key, attribute in steprule.keras.names.stock_attributes(optimizer).items():
        held = getattr(optimizer, attribute, [])
        # The list is empty for a slot that is switched off.
        for state, variable in zip(states, held if isinstance(held, list) else [held] * len(states), strict=False):
            if variable is not None:
                state[key] = variable
    return states


def _stock_rule(optimizer: Any) -> Rule:
    for cls in type(optimizer).__mro__:
        if cls.__module__.startswith("keras.") and cls.__name__.lower() in RULES:
            return RULES[cls.__name__.lower()]
    raise TypeError(f"steprule has no rule for Keras's {type(optimizer).__name__}")


def _settings(rule: Rule, optimizer: Any) -> dict[str, Any]:
    names, convention = steprule.keras.names, getattr(optimizer, "convention", "keras")
    words = [word for spelling in names.spellings(rule).values() for word in spelling]
    attributes = {word: names.snapshot(getattr(optimizer, word)) for word in words if hasattr(optimizer, word)}
    settings = names.take_settings(rule, convention, attributes)
    if rule is RULES["muon"] and optimizer.rms_rate is None:
        settings |= steprule.keras.muon.UNSCALED
    settings |= {
        "convention": convention,
        "weight_decay": settings["weight_decay"] or 0,
        "max_grad_value": optimizer.clipvalue or settings.get("max_grad_value"),
        "max_grad_norm": optimizer.global_clipnorm or None,
        "accumulate": optimizer.gradient_accumulation_steps or 1,
    }
    return portable(rule, settings)
