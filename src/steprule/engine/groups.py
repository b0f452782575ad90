"""Follows the parameter groups, which users and schedulers edit freely, into a table that kernels read."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import call, itemgetter
from typing import Any

import numpy as np

from steprule.backends.launcher import Scalar
from steprule.engine.ema import EMA_DECAY, check_ema, ema_decay_of
from steprule.engine.host import Devices
from steprule.engine.inputs import Group
from steprule.engine.options import OPTIONS, ROUNDING, check_options, check_shared_options, new_group, state_dtype_name
from steprule.engine.several_rules import RULE, follow_cycled_momentum, rule_of
from steprule.graph.leaves import Setting
from steprule.rules import Rule, Variant
from steprule.rules.settings import ANY, check_setting, is_off
from steprule.storage.average import AVERAGE_DECAY

_get_rate = itemgetter("lr")
# Every rule's first number is `lr`.
_RATE_COLUMN = 0


class _Reread:
    """Stands for a value that can change in place. It equals nothing, so that value is read again on every step."""

    def __eq__(self, other: object) -> bool:
        return False


_REREAD = _Reread()


class _Reader:
    """What is read from a group of one rule. `names` are its settings, other than the rate, that may be edited."""

    def __init__(self, rule: Rule, defaults: Mapping[str, Any]) -> None:
        self.rule, self.defaults = rule, defaults
        self.columns = {setting: at for at, setting in enumerate((*rule.number_leaves, AVERAGE_DECAY))}
        watched = (*rule.defaults(defaults["convention"]), *OPTIONS, "convention", "differentiable")
        self.names = tuple(name for name in watched if name != "lr" and name in defaults)
        self.get_others = itemgetter(*self.names)


class GroupTable:
    """`table` has a row of numbers for each group. `on_device` gives the cells that only a device can read cheaply.

    Each step compares the groups with what was last read from them, and reads again only what has changed. The rates
    are compared apart from the rest, because schedules change them on every step.
    """

    def __init__(self, rule: Rule, devices: Devices, defaults: Mapping[str, Any]) -> None:
        self._rule, self._is_on_device, self._defaults = rule, devices.is_on_device, defaults
        self._own_reader = _Reader(rule, defaults)
        self._structure: list[tuple[object, object]] = []
        self._getters: list[Callable[[Group], tuple[object, ...]]] = []
        self._of_other_rules: list[int] = []
        self._readers: list[_Reader] = []
        self.reset(0)

    def reset(self, count: int) -> None:
        """Forgets all that was read."""
        self.table = np.zeros((count, max(len(reader.columns) for reader in (self._own_reader, *self._readers))))
        self._address = self.table.ctypes.data
        self.on_device: dict[tuple[int, int], Scalar] = {}
        # By the group's index.
        self.settings: dict[int, dict[str, Any]] = {}
        self.variants: dict[int, Variant] = {}
        self._last_rates: list[object] = [_REREAD] * count
        self._last_others: list[tuple[object, ...]] = [()] * count
        self._last_optional: list[tuple[object, object, object]] = []
        # The indices of the groups that keep a moving average.
        self.averaged: set[int] = set()
        # It is replaced whenever something changes that a plan depends on.
        self.version = object()

    def on_host(self) -> np.ndarray:
        if not self.on_device:
            return self.table
        self._fetched = self.table.copy()
        for cell, value in self.on_device.items():
            self._fetched[cell] = float(value)
        return self._fetched

    def host_address(self) -> int:
        return self.on_host().ctypes.data if self.on_device else self._address

    def refresh(self, groups: Sequence[Group]) -> None:
        """Raises for a bad setting."""
        # These three are in a group only if they were given.
        optional = [(group.get(RULE), group.get(ROUNDING), group.get(EMA_DECAY)) for group in groups]
        has_new_optional = self._last_optional != optional
        if has_new_optional:
            self._follow_structure(groups, [(rule_name, rounding) for rule_name, rounding, _ in optional])
        for at in self._of_other_rules:
            follow_cycled_momentum(groups[at], self._readers[at].rule, self._rule)
        try:
            rates, others = list(map(_get_rate, groups)), list(map(call, self._getters, groups))
        except KeyError:
            for group, reader in zip(groups, self._readers, strict=True):
                group.update({**reader.defaults, **group})
            return self.refresh(groups)
        for at in self._changed(others):
            self._read_others(at, others[at], groups)
        if self._last_rates != rates:
            self._read_rates(rates)
        if has_new_optional:
            self._read_ema_decays(groups)
            self._last_optional = [(rule_name, rounding, _remembered(decay)) for rule_name, rounding, decay in optional]

    def _follow_structure(self, groups: Sequence[Group], structure: list[tuple[object, object]]) -> None:
        """`structure` has each group's rule and rounding."""
        # If a setting is refused, all must be read again.
        self._last_optional = []
        if structure != self._structure:
            self._choose_readers(groups)
            self._structure = structure

    def _choose_readers(self, groups: Sequence[Group]) -> None:
        readers = []
        for group in groups:
            rule = rule_of(group, self._rule)
            if rule is self._rule:
                readers.append(self._own_reader)
            else:
                named = {name: group[name] for name in (RULE, "convention", "lr") if name in group}
                # The group may have switched off an average that its rule refuses.
                named[EMA_DECAY] = None
                readers.append(_Reader(rule, new_group(self._rule, named, self._defaults, {}, [self._defaults])))
        self._readers, self._getters = readers, [reader.get_others for reader in readers]
        self._of_other_rules = [at for at, reader in enumerate(readers) if reader is not self._own_reader]
        self.reset(len(groups))

    def _changed(self, others: list[tuple[object, ...]]) -> Sequence[int]:
        last = self._last_others
        try:
            return () if last == others else [at for at, values in enumerate(others) if last[at] != values]
        except ValueError:
            # An array has taken a tuple's place, and compares element by element.
            return range(len(others))

    def _read_rates(self, rates: list[Any]) -> None:
        if not self.on_device and set(map(type, rates)) == {float} and math.isfinite(sum(rates)):
            self.table[:, _RATE_COLUMN] = rates
            self._last_rates = rates
            return
        # If one is refused, those written before it must be read again.
        self._last_rates = [_REREAD] * len(rates)
        for at, rate in enumerate(rates):
            if not self._is_on_device(rate):
                rate = rate.item() if math.prod(getattr(rate, "shape", (0,))) == 1 else rate
                check_setting("lr", rate, ANY)
            self._write(at, "lr", rate)
        self._last_rates = list(map(_remembered, rates))

    def _read_ema_decays(self, groups: Sequence[Group]) -> None:
        for at, (group, reader) in enumerate(zip(groups, self._readers, strict=True)):
            decay = ema_decay_of(reader.rule, group)
            check_ema(reader.rule, group, self._is_on_device(decay))
            self._write_cell((at, reader.columns[AVERAGE_DECAY]), decay)
            self.settings[at][EMA_DECAY] = group.get(EMA_DECAY)
            if (decay is not None) != (at in self.averaged):
                self.averaged ^= {at}
                self.version = object()

    def _read_others(self, at: int, values: tuple[object, ...], groups: Sequence[Group]) -> None:
        last = self._last_others[at]
        # If a setting is refused, those written before it must be read again.
        self._last_others[at] = ()
        changes = {
            name: (old, new)
            for name, old, new in zip(self._readers[at].names, last, values, strict=False)
            if new is not old
        }
        if last and self._are_only_new_values(at, changes):
            for name, (_, value) in changes.items():
                self._check_and_write(at, name, value)
                self.settings[at][name] = value
        else:
            self._read_group(at, groups)
        self._last_others[at] = tuple(map(_remembered, values))

    def _are_only_new_values(self, at: int, changes: Mapping[str, tuple[object, object]]) -> bool:
        """Zero may switch a buffer off, `eps` decides on subnormals, and any number may make compact state delicate."""
        if "eps" in changes or self._readers[at].rule.optional_parts or self.settings[at]["state_dtype"]:
            return False
        numbers = self._readers[at].rule.numbers
        return all(name in numbers and not is_off(old) and not is_off(new) for name, (old, new) in changes.items())

    def _read_group(self, at: int, groups: Sequence[Group]) -> None:
        rule = self._readers[at].rule
        settings = rule.settings(groups[at]["convention"], groups[at])
        check_options(settings)
        check_ema(rule, settings, self._is_on_device(settings.get(EMA_DECAY)))
        for other in groups if at == 0 else groups[:1]:
            check_shared_options(other, settings)
        settings["state_dtype"] = state_dtype_name(settings["state_dtype"])
        for name in rule.numbers.keys() - {"lr"}:
            self._check_and_write(at, name, settings[name])
        variant = rule.variant(settings)
        if variant != self.variants.get(at) or _planned_options(settings) != _planned_options(self.settings[at]):
            self.version = object()
        self.settings[at], self.variants[at] = settings, variant

    def _check_and_write(self, at: int, name: str, value: object) -> None:
        rule, parts = self._readers[at].rule, value if isinstance(value, tuple | list) else (value,)
        if not any(map(self._is_on_device, parts)):
            rule.check_number(name, value)
        self._write(at, name, value)

    def _write(self, at: int, name: str, value: Any) -> None:
        reader = self._readers[at]
        for part, number in enumerate(value if reader.rule.numbers[name] else (value,)):
            self._write_cell((at, reader.columns[Setting(name, part)]), number)

    def _write_cell(self, cell: tuple[int, int], number: Scalar) -> None:
        if self._is_on_device(number):
            self.table[cell], self.on_device[cell] = math.nan, number
        else:
            self.table[cell] = number.item() if hasattr(number, "item") else number or 0.0
            self.on_device.pop(cell, None)


def _planned_options(settings: Mapping[str, Any]) -> tuple[object, ...]:
    options = map(settings.get, ("state_dtype", "lazy", "accumulate", "differentiable"))
    return (*options, settings.get("max_grad_norm") is None)


def _remembered(value: object) -> object:
    for part in value if type(value) is tuple else (value,):
        if part is not None and not isinstance(part, int | float | str):
            return _REREAD
    return value
