"""What a front end hands to the engine for a step, and how errors name a parameter in it."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

from steprule.backends.arrays.library import Tensor

# Users put what they like into a group, and into a parameter's state.
Group = dict[str, Any]
ParamState = MutableMapping[str, Any]
# By the key that the host gives each parameter.
State = MutableMapping[Any, Any]


class StepInputs(NamedTuple):
    """All of it belongs to the caller, who may change any of it between steps.

    `members` lists each group's parameters, and `params` is all of them in a row. A gradient may be None.
    If there are `positions`, then `params` and `grads` have only the parameters at those.
    """

    groups: Sequence[Group]
    members: Sequence[Sequence[Tensor]]
    params: list[Tensor]
    grads: list[Tensor | None]
    state: State
    positions: list[int] | None = None

    def only_at(self, positions: list[int]) -> "StepInputs":
        params, grads = [self.params[at] for at in positions], [self.grads[at] for at in positions]
        return StepInputs(self.groups, self.members, params, grads, self.state, positions)

    def has_gradients(self) -> bool:
        return any(grad is not None for grad in self.grads)

    def places(self) -> Iterator["Place"]:
        """Of each of the `params`."""
        starts = [0, *accumulate(map(len, self.members))]
        for position in range(starts[-1]) if self.positions is None else self.positions:
            group = bisect_right(starts, position) - 1
            yield Place(position, group, position - starts[group])


class Place(NamedTuple):
    """A parameter's position in the optimizer, its group, and its index in that group."""

    position: int = 0
    group: int = 0
    in_group: int = 0


def parameter_name(group: Mapping[str, Any], group_index: int, index: int) -> str:
    names = group.get("param_names") or ()
    return f"parameter {names[index]!r}" if index < len(names) else f"parameter {index} of group {group_index}"


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Says which parameter a ValueError is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
