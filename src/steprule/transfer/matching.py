"""Finds each new parameter in a run, and checks that the run fits before anything is built."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from steprule.engine.inputs import naming
from steprule.graph.shapes import COLUMN, ROW, TENSOR, shape_of
from steprule.rules import RULES
from steprule.transfer.run import Parameter, Run

# By order, by equal names, or by the name in the run for each new name.
Match = Literal["order", "name"] | Mapping[str, str] | Callable[[str], str]
# From a new parameter's name and an array of its state, that array in the new layout.
Convert = Callable[[str, np.ndarray], np.ndarray]


def matched(
    run: Run, named: Sequence[tuple[str, Any]], match: Match, convert: Convert | None, settings: Mapping[str, Any]
) -> list[Parameter]:
    """The run's parameters with the order, names and layout of `named`, and with `settings` in place of their own."""
    if not named:
        raise ValueError("there are no parameters to move the run to")
    _check_schedules(run, settings)
    names = [name for name, _ in named]
    sources = _by_order(run, names) if match == "order" else _by_name(run, names, match)
    parameters = []
    for (name, array), source in zip(named, sources, strict=True):
        with naming(f"parameter {name!r} ({source.name!r} in the run)"):
            fitted = _fitted(run, source, name, tuple(np.shape(array)), convert)
        parameters.append(replace(fitted, settings={**fitted.settings, **settings}))
    return parameters


def _check_schedules(run: Run, settings: Mapping[str, Any]) -> None:
    for name in run.scheduled:
        if name not in settings and not (name == "lr" and "learning_rate" in settings):
            raise ValueError(
                f"the run's {name} followed a schedule, which does not travel. "
                f"Pass the schedule again as {name}=, or pass a number to hold it there"
            )
    if not run.counted and any(map(callable, settings.values())):
        raise ValueError(
            "the schedule would start over, because the run's source kept no count. "
            "Give the number of updates so far to from_torch or from_optax, as updates="
        )


def _by_order(run: Run, names: list[str]) -> list[Parameter]:
    ours, theirs = len(names), len(run.parameters)
    if ours != theirs:
        unmatched = names[theirs] if ours > theirs else run.parameters[ours].name
        raise ValueError(
            f"parameter {unmatched!r} has no match: the run has {theirs} parameters, and {ours} were given"
        )
    held = [parameter.name for parameter in run.parameters]
    if held != names and sorted(held) == sorted(names):
        raise ValueError(f"the run has the same names in another order, {held}: pass match='name'")
    return run.parameters


def _by_name(run: Run, names: list[str], match: Match) -> list[Parameter]:
    if isinstance(match, str) and match != "name":
        raise ValueError(f"match must be 'order', 'name', a dict or a function, not {match!r}")
    held = Counter(parameter.name for parameter in run.parameters)
    wanted = [
        name if isinstance(match, str) else match(name) if callable(match) else match.get(name, name) for name in names
    ]
    uses = Counter(wanted)
    for name, source in zip(names, wanted, strict=True):
        if not held[source]:
            raise ValueError(f"parameter {name!r} has no match: the run has no {source!r}. It has {list(held)}")
        if held[source] > 1 or uses[source] > 1:
            raise ValueError(f"parameter {name!r} has no single match: the name {source!r} occurs twice")
    for parameter in run.parameters:
        if parameter.step and not uses[parameter.name]:
            raise ValueError(f"parameter {parameter.name!r} of the run has no match")
    by_name = {parameter.name: parameter for parameter in run.parameters}
    return [by_name[source] for source in wanted]


def _fitted(run: Run, source: Parameter, name: str, shape: tuple[int, ...], convert: Convert | None) -> Parameter:
    def converted(array: np.ndarray) -> np.ndarray:
        return np.asarray(convert(name, array) if convert else array)

    def check(array: np.ndarray, wanted: tuple[int, ...]) -> None:
        if array.shape != wanted:
            raise ValueError(f"it has shape {wanted}, but the run has {array.shape}. `convert` can change a layout")

    check(converted(np.broadcast_to(np.float32(0), source.shape)), shape)
    state = dict(source.state)
    if run.rule is RULES["adafactor"] and "row_var" in state:
        return replace(source, name=name, shape=shape, state=_converted_factors(source, shape, converted))
    if run.rule is RULES["muon"]:
        source = replace(source, settings=_muon_settings(source, shape, converted))
    for slot in run.rule.state.values():
        if slot.key in state and slot.varies is not TENSOR:
            state[slot.key] = converted(state[slot.key])
            check(state[slot.key], shape_of(slot.varies, shape))
    return replace(source, name=name, shape=shape, state=state)


def _muon_settings(
    source: Parameter, shape: tuple[int, ...], converted: Callable[[np.ndarray], np.ndarray]
) -> dict[str, Any]:
    """Muon's rate may depend on which axis has the outputs, and a transpose swaps the two."""
    settings = RULES["muon"].settings(source.settings["convention"], source.settings)
    rows = converted(np.broadcast_to(np.arange(source.shape[0])[:, None], source.shape))
    if shape == source.shape and (rows == rows[:, :1]).all():
        return source.settings
    if shape != source.shape[::-1] or (rows != rows[:1]).any():
        raise ValueError("Muon works on a matrix's rows and columns, which `convert` may swap but not mix")
    if settings["adjust_lr_fn"] not in (None, "original"):
        return source.settings
    return {**source.settings, "outputs_first": not settings["outputs_first"]}


def _converted_factors(
    source: Parameter, shape: tuple[int, ...], converted: Callable[[np.ndarray], np.ndarray]
) -> dict[str, np.ndarray]:
    """Adafactor's rows and columns, which trade places in a transpose. Converting their indices shows where they go."""
    factors = [source.state["row_var"], source.state["col_var"]]
    indices = [np.arange(factor.size).reshape(factor.shape) for factor in factors]
    moved = [converted(np.broadcast_to(each, source.shape)).astype(np.intp) for each in indices]
    wanted = [tuple(map(slice, shape_of(varies, shape))) for varies in (ROW, COLUMN)]
    for order in ((0, 1), (1, 0)):
        picked = [(factors[at], moved[at], moved[at][part]) for at, part in zip(order, wanted, strict=True)]
        if len(shape) > 1 and all(part.size == old.size and (whole == part).all() for old, whole, part in picked):
            rows, columns = (old.ravel()[part] for old, _, part in picked)
            return {"row_var": rows, "col_var": columns}
    raise ValueError("Adafactor keeps means over the last two axes, which `convert` may swap but not mix with others")


def shared(parameters: Sequence[Parameter], host: str) -> tuple[dict[str, Any], list[bool]]:
    """For a host with one count and one set of settings: those settings, and which parameters have weight decay."""
    decays = [parameter.settings["weight_decay"] != 0 for parameter in parameters]
    first = parameters[decays.index(True) if any(decays) else 0]
    for parameter, decayed in zip(parameters, decays, strict=True):
        own, usual = ({**each.settings, "step": each.step} for each in (parameter, first))
        for name in sorted((own.keys() | usual.keys()) - (set() if decayed else {"weight_decay"})):
            if own.get(name) != usual.get(name):
                raise ValueError(
                    f"parameter {parameter.name!r} has {name}={own.get(name)} and {first.name!r} has "
                    f"{name}={usual.get(name)}, but {host} keeps one for all parameters"
                )
    return dict(first.settings), [decayed or not any(decays) for decayed in decays]
