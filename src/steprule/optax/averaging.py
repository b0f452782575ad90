"""The averaged weights of a rule that keeps some, wherever in a transformation it stands."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from steprule.optax.halves import exact_weight
from steprule.optax.transformation import Initialized, RuleState, RuleTransformation, recording_inits
from steprule.rules import Average

type Transformation = optax.GradientTransformation | optax.MultiSteps
# mypy cannot read JAX's type for a tree's structure.
_flattened: Callable[..., tuple[list[Any], Any]] = jax.tree.flatten
_DIRECTLY = "Pass the optimizer itself, with its RuleState and the parameters as it sees them"


class _Part(NamedTuple):
    """A rule that keeps an average. `places` is the tree that it steps, of indices into all the parameters' leaves."""

    average: Average
    settings: Mapping[str, Any]
    state: RuleState
    places: Any


class _Settings(dict[str, Any]):
    """Those whose present value is known."""

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"the average depends on {name!r}, which the transformation computes as it runs. {_DIRECTLY}")


def averaged_params(transformation: Transformation, state: optax.OptState, params: Any) -> Any:
    """The parameters to evaluate with, for `schedule_free_adamw` or `asgd`. Training goes on from `params`.

    `transformation` is that optimizer or is made of it, as a chain is, and `state` is the whole transformation's.
    A leaf that another optimizer steps is given as it is.
    """
    leaves, tree = _flattened(params)
    parts = _parts(transformation, state, params)
    if not parts:
        raise ValueError("the transformation keeps no average of the weights, as steprule's schedule_free_adamw does")
    averages = {}
    for part in parts:
        places, stepped = _flattened(part.places)
        slots, remainder = stepped.flatten_up_to(part.state.slots[part.average.key]), part.state.remainder
        remainders = [None] * len(places) if remainder is None or not places else stepped.flatten_up_to(remainder)
        for at, slot, rest in zip(places, slots, remainders, strict=True):
            if at in averages:
                raise ValueError("two optimizers in the transformation keep an average of the same weight")
            exact = leaves[at] if rest is None else exact_weight(leaves[at], rest)
            averages[at] = part.average.of(exact, slot, part.settings).astype(jnp.result_type(leaves[at]))
    return tree.unflatten(averages.get(at, leaf) for at, leaf in enumerate(leaves))


def _parts(transformation: Transformation, state: optax.OptState, params: Any) -> list[_Part]:
    if isinstance(transformation, RuleTransformation) and isinstance(state, RuleState):
        stepper, (leaves, tree) = transformation.stepper, _flattened(params)
        average, places = stepper.rule.average, tree.unflatten(range(len(leaves)))
        return [_Part(average, stepper.settings_at(state.count), state, places)] if average else []
    # A wrapper does not show what it holds, but its `init` does. Tracing that allocates nothing.
    parts: list[_Part] = []
    jax.eval_shape(lambda traced: parts.extend(_found_by_init(transformation, state, traced)), params)
    return parts


def _found_by_init(transformation: Transformation, state: optax.OptState, params: Any) -> Iterator[_Part]:
    with recording_inits() as inits:
        pairs = _paired(transformation.init(params), state)
    for new, present in pairs:
        if isinstance(new, optax.contrib.ScheduleFreeState):
            raise ValueError("the transformation has optax's own schedule_free: use its schedule_free_eval_params")
        if isinstance(new, RuleState):
            init = next((init for init in inits if init.state is new), None)
            if init is None:
                raise ValueError(f"a wrapper in the transformation rebuilds the optimizer's state. {_DIRECTLY}")
            if average := init.stepper.rule.average:
                yield _Part(average, _present_settings(init, present, pairs), present, _places(init.params, params))


def _paired(new_state: optax.OptState, state: optax.OptState) -> list[tuple[Any, Any]]:
    """Each leaf of a new state with what stands in its place now. An optimizer's state counts as one leaf."""
    (new, tree), (present, present_tree) = (
        _flattened(each, lambda node: isinstance(node, RuleState | optax.contrib.ScheduleFreeState))
        for each in (new_state, state)
    )
    pairs = list(zip(new, present, strict=False))
    if tree != present_tree or any(isinstance(a, RuleState) != isinstance(b, RuleState) for a, b in pairs):
        raise ValueError("the state is not this transformation's: pass what its init or update gave for these params")
    return pairs


def _places(stepped: Any, params: Any) -> Any:
    places = {id(leaf): at for at, leaf in enumerate(jax.tree.leaves(params))}
    if any(id(leaf) not in places for leaf in jax.tree.leaves(stepped)):
        raise ValueError(f"a wrapper in the transformation changes the parameters for the optimizer. {_DIRECTLY}")
    return jax.tree.map(lambda leaf: places[id(leaf)], stepped)


def _present_settings(init: Initialized, state: RuleState, pairs: list[tuple[Any, Any]]) -> _Settings:
    """A number that `inject_hyperparams` keeps in the state may have changed since `init`."""
    settings = _Settings()
    for name, setting in init.stepper.settings_at(state.count).items():
        numbers, tree = _flattened(setting)
        values = [_present_values(number, pairs) for number in numbers]
        if all(len(each) == 1 for each in values):
            settings[name] = tree.unflatten(each[0] for each in values)
    return settings


def _present_values(number: Any, pairs: list[tuple[Any, Any]]) -> list[Any]:
    """What it may be now. There is nothing for a number that was computed inside `init` and not kept."""
    kept = [present for new, present in pairs if new is number and isinstance(number, jax.Array)]
    return kept if kept or isinstance(number, jax.core.Tracer) else [number]
