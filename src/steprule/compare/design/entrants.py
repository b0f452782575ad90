"""Who takes part in a comparison, and over which ranges each is tuned."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple
from typing import Any

import steprule
from steprule.compare.design import catalogue
from steprule.compare.design.plan import Plan
from steprule.compare.design.ranges import Range, Space, Span, as_range
from steprule.compare.errors import StudyError
from steprule.compare.usercode.fingerprint import code_fingerprints
from steprule.compare.usercode.loading import Reference, parse_reference

RATE_NAMES = ("lr", "learning_rate")
DECAY, DECOUPLED = "weight_decay", "decoupled_weight_decay"
# Among a run's settings, this marks those of the task.
TASK = "task."
MAX_NAME_LENGTH = 60


class Entrant:
    """One optimizer in a comparison.

    `optimizer` is a built-in name, a `steprule.Rule`, or a third-party constructor. `space` maps settings to a
    `Range` or a `(low, high)` pair. It is searched whole under every preset, and never left. Only built-in names can
    go without a range of rates. `settings` stay fixed. For a rule, `beta1` and `beta2` stand for the parts of `betas`.
    """

    def __init__(
        self,
        name: str,
        optimizer: "str | steprule.Rule | Callable[..., Any]",
        *,
        space: Mapping[str, Span] | None = None,
        settings: Mapping[str, Any] | None = None,
        convention: str = "torch",
    ) -> None:
        self.name = name.strip()
        if not 0 < len(self.name) <= MAX_NAME_LENGTH or not self.name.isprintable():
            raise StudyError(f"An entrant's name needs 1 to {MAX_NAME_LENGTH} printable characters, unlike {name!r}.")
        self.convention = convention.strip().lower()
        self.settings = dict(settings or {})
        self.space = {key: as_range(key, span) for key, span in (space or {}).items()}
        self._optimizer = optimizer
        self._row: catalogue.BuiltIn | None = None
        if isinstance(optimizer, str):
            self._row = _row_named(optimizer.strip().lower())
            self._optimizer = self._row.rule
            if self._row.momentum in self.settings:
                self._row = self._row._replace(momentum=None)
            self.settings = dict(self._row.settings) | self.settings
        self._check()

    @property
    def rule(self) -> "steprule.Rule | None":
        """None for a third-party optimizer."""
        if isinstance(self._optimizer, str):
            return steprule.RULES[self._optimizer]
        return self._optimizer if isinstance(self._optimizer, steprule.Rule) else None

    @property
    def constructor(self) -> Callable[..., Any]:
        """The constructor of a third-party optimizer."""
        assert callable(self._optimizer)
        return self._optimizer

    @property
    def rate_name(self) -> str:
        return next((key for key in RATE_NAMES if key in self.space), "lr")

    def search_space(self, plan: Plan) -> Space:
        defaults = self._defaults()
        open_rate = self.rate_name not in self.space
        if self._row is not None and open_rate:
            ranges = {"lr": self._row.rates.widened(plan.widen)} | self.space
        else:
            ranges = {self.rate_name: self.space[self.rate_name]} | self.space
        if self._row is not None and not self.space:
            if plan.tuned >= 2 and self._row.momentum in defaults:
                ranges[self._row.momentum] = catalogue.MOMENTUM_RANGES[self._row.momentum]
            if plan.tuned >= 3 and "eps" in defaults and "eps" not in self.settings:
                ranges["eps"] = catalogue.EPSILON_RANGE
        if DECAY not in self.space | self.settings and not isinstance(plan.weight_decay, float):
            usual = catalogue.DECAY_RANGES[self._decoupled(plan)]
            ranges[DECAY] = plan.weight_decay if isinstance(plan.weight_decay, Range) else usual
        ranges |= {TASK + name: span for name, span in plan.tune.items()}
        return Space(ranges, defaults, open_rate)

    def arguments(self, tuned: Mapping[str, float], plan: Plan | None = None) -> dict[str, Any]:
        """The constructor's keywords for one point of the search space. A plan's weight decay replaces the default."""
        arguments: dict[str, Any] = {key: value for key, value in tuned.items() if not key.startswith(TASK)}
        arguments |= {key: value for key, value in self.settings.items() if key not in arguments}
        if self.rule is not None and {"beta1", "beta2"} & arguments.keys():
            first, second = arguments.get("betas", self.rule.defaults(self.convention)["betas"])
            arguments["betas"] = (arguments.pop("beta1", first), arguments.pop("beta2", second))
        if plan is None:
            return arguments
        if DECAY not in arguments and (plan.weight_decay or self._has_default_decay()):
            arguments[DECAY] = plan.weight_decay
        if self.rule is not None and self._decoupled(plan) != self.rule.defaults(self.convention).get(DECOUPLED):
            arguments[DECOUPLED] = self._decoupled(plan)
        return arguments

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a study to go on."""
        return {
            "optimizer": self._optimizer if isinstance(self._optimizer, str) else code_fingerprints(self._optimizer),
            "convention": self.convention,
            "settings": {key: repr(value) for key, value in self.settings.items()},
            "space": {key: list(astuple(span)) for key, span in self.space.items()},
        }

    def _has_default_decay(self) -> bool:
        if self.rule is None:
            return DECAY in inspect.signature(self.constructor).parameters
        return bool(self._defaults().get(DECAY))

    def _decoupled(self, plan: Plan) -> bool:
        if DECOUPLED in self.settings:
            return bool(self.settings[DECOUPLED])
        if plan.decay_form != "own" and DECAY not in self.space | self.settings:
            return plan.decay_form == "decoupled"
        # A third party's form is unknown. The range for decoupled decay is the one that reaches higher.
        return self.rule is None or bool(self.rule.defaults(self.convention).get(DECOUPLED))

    def _defaults(self) -> dict[str, float]:
        """The value of each single number when it is not tuned."""
        if self.rule is not None:
            values = self.rule.defaults(self.convention) | self.settings
            values = dict(zip(("beta1", "beta2"), values.get("betas", ()), strict=False)) | values
        else:
            parameters = inspect.signature(self.constructor).parameters
            values = {key: parameter.default for key, parameter in parameters.items()} | self.settings
        return {key: value for key, value in values.items() if isinstance(value, int | float)}

    def _check(self) -> None:
        if self.rule is None and not callable(self._optimizer):
            raise StudyError(f"{self.name}: give a built-in name, a Rule or a constructor, not {self._optimizer!r}.")
        rates = self.space.get(self.rate_name)
        if rates is None and self._row is None:
            raise StudyError(f"{self.name} needs a range of learning rates, such as space={{'lr': (1e-5, 0.1)}}.")
        if rates is not None and (rates.linear or rates.whole or rates.one_minus):
            raise StudyError(f"{self.name}'s range of learning rates must be a plain one, such as (1e-5, 0.1).")
        if self.rule is None:
            return
        try:
            accepted = {*self.rule.defaults(self.convention), *self.rule.conventions[self.convention]}
        except ValueError as error:
            raise StudyError(str(error)) from error
        if "betas" in accepted:
            accepted |= {"beta1", "beta2"}
        if unknown := {*self.space, *self.settings} - accepted:
            raise StudyError(f"{self.name} has no setting named {', '.join(sorted(unknown))}.")


def _row_named(name: str) -> catalogue.BuiltIn:
    rows = catalogue.built_in()
    if name not in rows:
        sets = ", ".join(catalogue.SETS)
        raise StudyError(f"Unknown optimizer {name!r}. Choose from {', '.join(rows)}, or the set {sets}.")
    return rows[name]


Entry = Entrant | Reference


def parse_entries(optimizers: str | Iterable[str | Entrant]) -> dict[str, Entry]:
    """Entrants by name, from text such as `adam,nadam:keras,mine.py:lion`. Files are not imported yet."""
    entries: dict[str, Entry] = {}
    seen: set[str] = set()
    for item in [optimizers] if isinstance(optimizers, str | Entrant) else optimizers:
        if not isinstance(item, str | Entrant):
            raise StudyError(f"{item!r} is not a name. Wrap it: Entrant(name, optimizer, space={{'lr': (low, high)}}).")
        for entry in [item] if isinstance(item, Entrant) else _parse_text(item):
            if entry.name.casefold() in seen:
                raise StudyError(f"{entry.name} is entered twice.")
            seen.add(entry.name.casefold())
            entries[entry.name] = entry
    return entries


def load_entrants(entries: Mapping[str, Entry]) -> dict[str, Entrant]:
    entrants = {name: entry if isinstance(entry, Entrant) else entry.load() for name, entry in entries.items()}
    for name, entrant in entrants.items():
        if not isinstance(entrant, Entrant):
            raise StudyError(f"{name} must be a steprule.compare.Entrant, not a {type(entrant).__name__}.")
    return entrants


def _parse_text(text: str) -> Iterable[Entry]:
    for word in filter(str.strip, text.split(",")):
        if reference := parse_reference(word):
            yield reference
            continue
        name, _, convention = (part.strip() for part in word.lower().partition(":"))
        suffix = "" if convention in ("", "torch") else f":{convention}"
        for member in catalogue.SETS.get(name, [name]):
            yield Entrant(member + suffix, member, convention=convention or "torch")
