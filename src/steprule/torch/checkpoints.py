"""Turns what torch's own `state_dict()` gives into something that other optimizers and torch's tools can take."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from steprule.engine.engine import Engine
from steprule.engine.inputs import Group, State
from steprule.engine.options import PENDING, plain_settings
from steprule.engine.several_rules import rule_of
from steprule.engine.state.members import Member
from steprule.graph.shapes import ELEMENT
from steprule.storage.weights import REMAINDER
from steprule.torch.arrays import HostNumber, local
from steprule.torch.capture import with_plain_rates


def make_portable(engine: Engine, saved: dict[str, Any]) -> None:
    """A 16-bit remainder is shown as pairs of bytes, because neither NCCL nor gloo can gather int16."""
    for group in saved.get("param_groups", ()):
        group.update(with_plain_rates(plain_settings(rule_of(group, engine.rule), group, arrays_too=True)))
        if PENDING in group:
            group[PENDING] = int(group[PENDING])
    for key, state in saved.get("state", {}).items():
        if isinstance(state, dict) and getattr(state.get(REMAINDER), "dtype", None) == torch.int16:
            pairs = local(state[REMAINDER]).unsqueeze(-1).view(torch.int8)
            saved["state"][key] = {**state, REMAINDER: engine.host.arrays.wrap(pairs, state[REMAINDER], ELEMENT)}
    make_numbers_movable(saved)


def make_numbers_movable(saved: dict[str, Any]) -> None:
    """A Python number is exact, loads in torch.optim, and is left alone by `map_location`."""
    for key, state in saved.get("state", {}).items():
        if isinstance(state, dict):
            numbers = {name: value.item() for name, value in state.items() if isinstance(value, HostNumber)}
            if numbers:
                saved["state"][key] = state | numbers


def empty_states(members: Iterable[Member], groups: list[Group]) -> State:
    """By position, for what needs no state. `set_state_dict` wants an entry for every parameter, or for none."""
    positions = {id(param): at for at, param in enumerate(param for group in groups for param in group["params"])}
    empty: State = {}
    with suppress(ValueError):
        for member in members:
            if not member.state and member.param.requires_grad and not member.route().program.kept:
                empty[positions[id(member.param)]] = {}
    return empty
