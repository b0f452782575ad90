"""Runs from and to Keras 3."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

import steprule
from steprule.rules import RULES, Rule
from steprule.storage.weights import REMAINDER
from steprule.transfer.matching import Convert, Match, matched, shared
from steprule.transfer.run import Parameter, Run, portable


def from_keras(optimizer: Any) -> Run:
    """`optimizer` is from steprule.keras or keras.optimizers, and is built. Names are the variables' paths."""
    names = steprule.keras.names
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    is_ours = isinstance(optimizer, steprule.keras.optimizer.RuleOptimizer)
    rule = optimizer.rule if is_ours else _stock_rule(optimizer)
    if not optimizer.built:
        raise ValueError("the Keras optimizer has no state yet: train with it, or call its build(variables)")
    step, pending = divmod(int(optimizer._iterations.numpy()), optimizer.gradient_accumulation_steps or 1)
    if pending:
        raise ValueError(f"the optimizer is {pending} batches into a window of accumulated gradients: finish it first")
    settings = _settings(rule, optimizer)
    variables = optimizer._trainable_variables
    recipe = rule.recipe(rule.settings(settings["convention"], settings))
    order = optimizer.held.order if is_ours else names.state_order(recipe, variables, remainders=False)
    states: list[dict[str, np.ndarray]] = [{} for _ in variables]
    # Inside a LossScaleOptimizer, the stock Nadam leaves its product out of `variables`.
    product = [optimizer._u_product] if hasattr(optimizer, "_u_product") else []
    kept = list({id(variable): variable for variable in (*optimizer.variables, *product)}.values())
    for (key, at), held in zip(order, kept[len(kept) - len(order) :], strict=True):
        for state in [] if key == REMAINDER else states if at is None else [states[at]]:
            state[key] = np.array(held.numpy(), np.float64 if held.dtype == "float64" else np.float32)
    undecayed = {**settings, "weight_decay": 0.0}
    parameters = [
        Parameter(
            _path(each), tuple(each.shape), settings if optimizer._use_weight_decay(each) else undecayed, step, state
        )
        for each, state in zip(variables, states, strict=True)
    ]
    return Run(rule, parameters)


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


def _stock_rule(optimizer: Any) -> Rule:
    for cls in type(optimizer).__mro__:
        if cls.__module__.startswith("keras.") and cls.__name__.lower() in RULES:
            return RULES[cls.__name__.lower()]
    raise TypeError(f"steprule has no rule for Keras's {type(optimizer).__name__}")


def _settings(rule: Rule, optimizer: Any) -> dict[str, Any]:
    convention = getattr(optimizer, "convention", "keras")
    words = [word for spelling in steprule.keras.names.spellings(rule).values() for word in spelling]
    attributes = {word: getattr(optimizer, word) for word in words if hasattr(optimizer, word)}
    settings = steprule.keras.names.take_settings(rule, convention, attributes)
    for name in ("clipnorm", "use_ema"):
        if getattr(optimizer, name):
            warnings.warn(f"{name} belongs to Keras alone, and does not travel with the run", stacklevel=3)
    settings |= {
        "convention": convention,
        "lr": float(getattr(settings["lr"], "value", settings["lr"])),
        "weight_decay": optimizer.weight_decay or 0,
        "max_grad_value": optimizer.clipvalue or settings.get("max_grad_value"),
        "max_grad_norm": optimizer.global_clipnorm or None,
        "accumulate": optimizer.gradient_accumulation_steps or 1,
    }
    return portable(rule, settings)
