"""Adds a parameter group through torch's own method, which knows nothing of conventions or of a group's rule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from typing import Any

from torch.nn.parameter import is_lazy

from steprule.engine.inputs import Group
from steprule.engine.options import PENDING, new_group
from steprule.engine.several_rules import rule_of
from steprule.rules import Rule
from steprule.rules.sparse_adam import SPARSE_ADAM

NAMES = "param_names"


def settings_for(
    own: Rule, group: Group, defaults: Mapping[str, Any], given: Mapping[str, Any], others: Sequence[Group]
) -> Group:
    named = rule_of(group, own)
    if named is not own and SPARSE_ADAM in (named, own):
        # Laziness comes with that rule, not with the optimizer.
        group = {"lazy": named is SPARSE_ADAM, **group}
    return new_group(own, group, defaults, given, others)


def add(own: Rule, group: Group, settings: Group, groups: list[Group], torchs_add: Callable[[Group], None]) -> None:
    group.pop(PENDING, None)
    group.update(settings)
    torchs_add(group)
    rule = rule_of(group, own)
    if rule is not own:
        # torch has just filled in the constructor's defaults.
        for name in {*own.numbers, *own.switches} - settings.keys():
            group.pop(name, None)
    try:
        for param in filterfalse(is_lazy, group["params"]):
            rule.check_shape(param.shape)
    except ValueError:
        groups.pop()
        raise


@contextmanager
def names_giving_way(groups: Sequence[Group], newcomer: Group) -> Iterator[None]:
    """torch wants names in all groups or in none, but a program cannot know that its checkpoint brought some."""
    members = newcomer.get("params")
    if isinstance(members, Iterator):
        members = newcomer["params"] = list(members)
    has_names = NAMES in newcomer or (isinstance(members, Sequence) and members and isinstance(members[0], tuple))
    taken = [] if has_names else [(group, group.pop(NAMES)) for group in groups if NAMES in group]
    try:
        yield
    except BaseException:
        for group, names in taken:
            group[NAMES] = names
        raise
