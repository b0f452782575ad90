"""Follows the parameter groups, which users and schedulers edit freely, into a table that kernels read."""

import math
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from steprule.engine.host import Host
from steprule.engine.options import OPTIONS, check_options, check_shared_options, state_dtype_name
from steprule.kernels.program import setting_columns
from steprule.rules import Recipe, Rule
from steprule.rules.settings import check_setting

_get_rate = itemgetter("lr")


class _Reread:
    """Stands for a value that can change in place. It equals nothing, so that value is read again on every step."""

    def __eq__(self, other: object) -> bool:
        return False


_REREAD = _Reread()


class GroupTable:
    """`table` has a row of numbers for each group. `on_device` gives the cells that only a device can read cheaply."""

    def __init__(self, rule: Rule, host: Host, defaults: Mapping[str, Any]) -> None:
        self._rule, self._host, self._defaults = rule, host, defaults
        self._columns = {(name, index): at for at, (_, name, index) in enumerate(setting_columns(rule.numbers))}
        watched = (*rule.defaults(defaults["convention"]), *OPTIONS, "convention", "differentiable")
        self._names = tuple(name for name in watched if name != "lr" and name in defaults)
        self._get_row = itemgetter(*self._names)
        self.reset(0)

    def reset(self, count: int) -> None:
        """Forgets all that was read."""
        self.table = np.zeros((count, len(self._columns)))
        self._address = self.table.ctypes.data
        self.on_device: dict[tuple[int, int], Any] = {}
        self.settings: list[dict[str, Any]] = [{} for _ in range(count)]
        self.recipes: list[Any] = [None] * count
        self._rates: list[Any] = [_REREAD] * count
        self._rows: list[tuple[Any, ...]] = [()] * count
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

    def refresh(self, groups: Sequence[dict[str, Any]]) -> None:
        """Raises for a bad setting. `version` changes with anything that a plan depends on."""
        try:
            rates, rows = list(map(_get_rate, groups)), list(map(self._get_row, groups))
        except KeyError:
            for group in groups:
                group.update({**self._defaults, **group})
            return self.refresh(groups)
        if len(rows) != len(self._rows):
            self.reset(len(rows))
        for at in self._changed(rows):
            self._read_row(at, rows[at], groups)
        if self._rates != rates:
            self._read_rates(rates)

    def _changed(self, rows: list[tuple[Any, ...]]) -> Sequence[int]:
        try:
            return () if self._rows == rows else [at for at, row in enumerate(rows) if self._rows[at] != row]
        except ValueError:
            # An array has taken a tuple's place, and compares element by element.
            return range(len(rows))

    def _read_rates(self, rates: list[Any]) -> None:
        if not self.on_device and set(map(type, rates)) == {float} and math.isfinite(sum(rates)):
            self.table[:, 0] = self._rates = rates
            return
        # If one is refused, those written before it must be read again.
        self._rates = [_REREAD] * len(rates)
        for at, rate in enumerate(rates):
            if not self._host.is_on_device(rate):
                rate = rate.item() if math.prod(getattr(rate, "shape", (0,))) == 1 else rate
                check_setting("lr", rate)
            self._write(at, "lr", rate)
        self._rates = list(map(_remembered, rates))

    def _read_row(self, at: int, row: tuple[Any, ...], groups: Sequence[dict[str, Any]]) -> None:
        numbers, before = self._rule.numbers, self._rows[at]
        # If a setting is refused, those written before it must be read again.
        self._rows[at] = ()
        changes = [(name, new, old) for name, new, old in zip(self._names, row, before, strict=False) if new is not old]
        # Whether a number is zero may decide which buffers exist.
        if before and all(name in numbers and _is_nonzero(new) and _is_nonzero(old) for name, new, old in changes):
            for name, value, _ in changes:
                self._check_and_write(at, name, value)
                self.settings[at][name] = value
        else:
            self._read_group(at, groups)
        self._rows[at] = tuple(map(_remembered, row))

    def _read_group(self, at: int, groups: Sequence[dict[str, Any]]) -> None:
        settings = self._rule.settings(groups[at]["convention"], groups[at])
        check_options(settings)
        check_shared_options(groups[0], settings)
        if at == 0:
            for group in groups:
                check_shared_options(settings, group)
        settings["state_dtype"] = state_dtype_name(settings["state_dtype"])
        for name in self._rule.numbers.keys() - {"lr"}:
            self._check_and_write(at, name, settings[name])
        recipe: Recipe = self._rule.recipe(settings)
        if recipe != self.recipes[at] or _structure(settings) != _structure(self.settings[at]):
            self.version = object()
        self.settings[at], self.recipes[at] = settings, recipe

    def _check_and_write(self, at: int, name: str, value: Any) -> None:
        length = self._rule.numbers[name]
        parts = value if isinstance(value, tuple | list) else (value,)
        if not any(map(self._host.is_on_device, parts)):
            check_setting(name, value, length)
        self._write(at, name, value)

    def _write(self, at: int, name: str, value: Any) -> None:
        for index, part in enumerate(value if self._rule.numbers[name] else (value,)):
            cell = (at, self._columns[name, index])
            if self._host.is_on_device(part):
                self.table[cell], self.on_device[cell] = math.nan, part
            else:
                self.table[cell] = part.item() if hasattr(part, "item") else part or 0.0
                self.on_device.pop(cell, None)


def _structure(settings: Mapping[str, Any]) -> tuple[Any, ...]:
    options = map(settings.get, ("state_dtype", "lazy", "accumulate", "differentiable"))
    return (*options, settings.get("max_grad_norm") is None)


def _remembered(value: Any) -> Any:
    parts = value if type(value) is tuple else (value,)
    for part in parts:
        if part is not None and not isinstance(part, int | float | str):
            return _REREAD
    return value


def _is_nonzero(value: Any) -> bool:
    return value is not None and not (isinstance(value, int | float) and value == 0)
