"""The neutral form of a run, and its file."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steprule.engine.options import OPTIONS
from steprule.numpy import archive
from steprule.rules import RULES, Rule
from steprule.rules.settings import plain_setting

FORMAT_VERSION = 2
# Version 1 does not say whether a rule is built in. A file of any other name is from a user's own rule.
_BUILT_IN_AT_VERSION_1 = ("SGD", "Adagrad", "RMSprop", "Adam", "AdamW", "Adamax", "NAdam", "NAdamax")
# The engine's options that change the trajectory. How state is stored is the new optimizer's choice.
TRAVELLING_OPTIONS = ("max_grad_norm", "accumulate", "lazy")
SEVERAL_RULES = "a run has one rule, and this optimizer has several rules"


@dataclass(frozen=True)
class Parameter:
    """`settings` and `state` are under torch's names. `step` is the number of updates that it has had."""

    name: str
    shape: tuple[int, ...]
    settings: dict[str, Any]
    step: int
    state: dict[str, np.ndarray]


@dataclass(frozen=True)
class Run:
    """A copy of an optimizer that belongs to no framework.

    `scheduled` names the settings that followed a schedule. `counted` is False if the source kept no count of updates.
    """

    rule: Rule
    parameters: list[Parameter]
    scheduled: tuple[str, ...] = ()
    counted: bool = True

    @property
    def updates(self) -> int:
        return max((parameter.step for parameter in self.parameters), default=0)

    def __repr__(self) -> str:
        conventions = ", ".join(sorted({parameter.settings["convention"] for parameter in self.parameters}))
        return f"<Run {self.rule.name} ({conventions}): {len(self.parameters)} parameters, {self.updates} updates>"

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one .npz file, without pickle."""
        described = [[each.name, each.shape, each.settings, each.step] for each in self.parameters]
        header = {"run_format_version": FORMAT_VERSION, "rule": self.rule.name, "parameters": described}
        header |= {"scheduled": self.scheduled, "counted": self.counted, "built_in": self.rule in RULES.values()}
        archive.write(path, {"param_groups": header, "state": dict(enumerate(each.state for each in self.parameters))})

    @classmethod
    def load(cls, path: str | os.PathLike[str], rule: Rule | None = None) -> "Run":
        """A file holds no code, so pass a rule of your own as `rule`."""
        saved = archive.read(path)
        header = saved["param_groups"]
        if not isinstance(header, dict) or "run_format_version" not in header:
            raise ValueError(f"{path} is not a saved run")
        if header["run_format_version"] > FORMAT_VERSION:
            raise ValueError(f"{path} has format version {header['run_format_version']}: upgrade steprule to load it")
        if rule is None and header.get("built_in", header["rule"] in _BUILT_IN_AT_VERSION_1):
            rule = RULES.get(header["rule"].lower())
        if rule is None or rule.name != header["rule"]:
            raise ValueError(f"{path} is a run of {header['rule']}: pass that rule")
        parameters = [
            Parameter(name, tuple(shape), portable(rule, settings), step, saved["state"].get(at, {}))
            for at, (name, shape, settings, step) in enumerate(header["parameters"])
        ]
        return cls(rule, parameters, tuple(header.get("scheduled", ())), header.get("counted", True))


def warn_of_subclass(optimizer: object, rule: Rule) -> None:
    cls = type(optimizer)
    if cls.__module__.partition(".")[0] not in ("steprule", "torch", "keras"):
        warnings.warn(f"the run goes on as plain {rule.name}: what {cls.__name__} adds stays behind", stacklevel=3)


def _number(value: Any) -> float | None:
    return None if value is None else float(value)


def portable(rule: Rule, group: Mapping[str, Any]) -> dict[str, Any]:
    """A group's settings as Python's own values, without those that say nothing."""
    convention = group.get("convention", "torch")
    usual, settings = rule.settings(convention, {}), rule.settings(convention, group)
    plain: dict[str, Any] = {name: plain_setting(settings[name]) for name in rule.switches}
    for name, length in rule.numbers.items():
        value = settings[name]
        plain[name] = tuple(map(_number, value)) if length else _number(value)
    if plain.get("momentum") == 0 and "nesterov" in plain:
        # It does nothing without momentum, and torch refuses it.
        plain["nesterov"] = False
    options = {name: group[name] for name in TRAVELLING_OPTIONS if group.get(name, OPTIONS[name]) != OPTIONS[name]}
    kept = {name: value for name, value in plain.items() if name not in rule.form or value != usual[name]}
    return {"convention": convention, **kept, **options}
