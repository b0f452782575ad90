"""Who takes part in a comparison, and over which ranges each is tuned."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import steprule
from steprule.compare import usercode
from steprule.compare.errors import StudyError
from steprule.compare.fingerprint import code_fingerprints

RATE_NAMES = ("lr", "learning_rate")
DECAY_SETTINGS = ("weight_decay", "decoupled_weight_decay")
MAX_NAME_LENGTH = 60


@dataclass(frozen=True)
class Range:
    """A log-uniform range. With `one_minus`, it bounds one minus the setting, which suits momentum."""

    low: float
    high: float
    one_minus: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.low < self.high < math.inf:
            raise StudyError(f"A range is log-uniform, so it needs 0 < low < high, not {self.low} and {self.high}.")

    def at(self, position: float) -> float:
        """The setting at a position from 0 to 1. Four digits are kept, so that the report shows it in full."""
        value = float(f"{self.low * (self.high / self.low) ** position:.4g}")
        return round(1 - value, 15) if self.one_minus else value


_ADAPTIVE_RATE = Range(1e-5, 0.1)
_MAX_NORM_RATE = Range(3e-5, 0.3)
_MODERATE_RATE = Range(1e-4, 1.0)
_MOMENTUM = Range(5e-3, 0.5, one_minus=True)
_EPSILON = {"eps": Range(1e-10, 1e-3)}
_ADAM_SPACE = {"lr": _ADAPTIVE_RATE, "beta1": _MOMENTUM, **_EPSILON}
_ADAMAX_SPACE = {**_ADAM_SPACE, "lr": _MAX_NORM_RATE}
_MOMENTUM_SPACE = {"lr": _MODERATE_RATE, "momentum": _MOMENTUM}

# Each name's rule, fixed settings and widest search space.
BUILT_IN: dict[str, tuple[str, dict[str, Any], dict[str, Range]]] = {
    "sgd": ("sgd", {}, {"lr": Range(1e-3, 10.0)}),
    "momentum": ("sgd", {"momentum": 0.9}, _MOMENTUM_SPACE),
    "nag": ("sgd", {"momentum": 0.9, "nesterov": True}, _MOMENTUM_SPACE),
    "adagrad": ("adagrad", {}, {"lr": _MODERATE_RATE, **_EPSILON}),
    "rmsprop": ("rmsprop", {}, {"lr": _ADAPTIVE_RATE, "alpha": Range(1e-3, 0.2, one_minus=True), **_EPSILON}),
    "adam": ("adam", {}, _ADAM_SPACE),
    "adamw": ("adamw", {}, _ADAM_SPACE),
    "nadam": ("nadam", {}, _ADAM_SPACE),
    "adamax0": ("adamax", {"beta1": 0.0}, {"lr": _MAX_NORM_RATE, **_EPSILON}),
    "adamax": ("adamax", {}, _ADAMAX_SPACE),
    "nadamax": ("nadamax", {}, _ADAMAX_SPACE),
}
SETS = {"paper": ("sgd", "momentum", "nag", "rmsprop", "adam", "nadam", "adamax0", "adamax", "nadamax")}


class Entrant:
    """One optimizer in a comparison.

    `optimizer` is a built-in name, a `steprule.Rule`, or a third-party constructor. `space` maps settings to a
    `Range` or a `(low, high)` pair, and is searched whole under every preset; only built-in names can go without.
    `settings` stay fixed. For a rule, `beta1` and `beta2` stand for the parts of `betas`.
    """

    def __init__(
        self,
        name: str,
        optimizer: "str | steprule.Rule | Callable[..., Any]",
        *,
        space: Mapping[str, Range | tuple[float, float]] | None = None,
        settings: Mapping[str, Any] | None = None,
        convention: str = "torch",
    ) -> None:
        self.name = name.strip()
        if not 0 < len(self.name) <= MAX_NAME_LENGTH or not self.name.isprintable():
            raise StudyError(f"An entrant's name needs 1 to {MAX_NAME_LENGTH} printable characters, unlike {name!r}.")
        self.convention = convention.strip().lower()
        self.settings = dict(settings or {})
        self.space = {key: span if isinstance(span, Range) else Range(*span) for key, span in (space or {}).items()}
        self._follows_preset = space is None
        self._optimizer = optimizer
        if isinstance(optimizer, str):
            self._optimizer = self._adopt_built_in(optimizer.strip().lower())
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
        return next(key for key in RATE_NAMES if key in self.space)

    def search_space(self, tuned: int, widen: int) -> dict[str, Range]:
        """The ranges to search, learning rate first. `tuned` is 1 for the rate, 2 to add momentum, 3 to add ε."""
        rate = self.space[self.rate_name]
        space = {self.rate_name: Range(rate.low / 10**widen, rate.high * 10**widen)}
        for key, span in self.space.items():
            if key not in space and (not self._follows_preset or tuned >= (3 if key == "eps" else 2)):
                space[key] = span
        return space

    def arguments(self, tuned: Mapping[str, float]) -> dict[str, Any]:
        """The constructor's keywords for one point of the search space."""
        arguments = {**self.settings, **tuned}
        if self.rule is not None and {"beta1", "beta2"} & arguments.keys():
            first, second = arguments.get("betas", self.rule.defaults(self.convention)["betas"])
            arguments["betas"] = (arguments.pop("beta1", first), arguments.pop("beta2", second))
        return arguments

    def decay_arguments(self, weight_decay: float, form: str) -> dict[str, Any]:
        """Keywords that put the study's weight decay in place of the optimizer's default."""
        if self.rule is not None:
            return {"weight_decay": weight_decay, "decoupled_weight_decay": form == "decoupled"}
        has_own_default = "weight_decay" in inspect.signature(self.constructor).parameters
        return {"weight_decay": weight_decay} if weight_decay or has_own_default else {}

    def default_rate(self) -> float | None:
        """None if the optimizer cannot be built without choosing a setting."""
        if self.rate_name in self.settings:
            return self.settings[self.rate_name]
        if self.rule is not None:
            return self.rule.defaults(self.convention)["lr"]
        parameters = inspect.signature(self.constructor).parameters
        defaults = {key: p.default for key, p in parameters.items() if p.default is not p.empty} | self.settings
        return defaults[self.rate_name] if self.space.keys() <= defaults.keys() else None

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a study to go on."""
        return {
            "optimizer": self._optimizer if isinstance(self._optimizer, str) else code_fingerprints(self._optimizer),
            "convention": self.convention,
            "settings": {key: repr(value) for key, value in self.settings.items()},
            "space": {key: list(astuple(span)) for key, span in self.space.items()},
            "space follows the preset": self._follows_preset,
        }

    def _adopt_built_in(self, name: str) -> str:
        if name not in BUILT_IN:
            raise StudyError(
                f"Unknown optimizer {name!r}. Choose from {', '.join(BUILT_IN)}, or the set {', '.join(SETS)}."
            )
        rule_name, fixed, space = BUILT_IN[name]
        if self._follows_preset:
            accepted = self._accepted_settings(steprule.RULES[rule_name]) - (self.settings.keys() - {"lr"})
            self.space = {key: span for key, span in space.items() if key in accepted}
        self.settings = fixed | self.settings
        return rule_name

    def _accepted_settings(self, rule: "steprule.Rule") -> set[str]:
        try:
            names = {*rule.defaults(self.convention), *rule.conventions[self.convention]}
        except ValueError as error:
            raise StudyError(str(error)) from error
        return names | {"beta1", "beta2"} if "betas" in names else names

    def _check(self) -> None:
        if self.rule is None and not callable(self._optimizer):
            raise StudyError(f"{self.name}: give a built-in name, a Rule or a constructor, not {self._optimizer!r}.")
        if not any(key in self.space for key in RATE_NAMES):
            raise StudyError(f"{self.name} needs a range of learning rates, such as space={{'lr': (1e-5, 0.1)}}.")
        if any(key in self.space or key in self.settings for key in DECAY_SETTINGS):
            raise StudyError(f"{self.name} sets its own weight decay. All entrants share the study's weight_decay.")
        if self.rule is not None and (unknown := {*self.space, *self.settings} - self._accepted_settings(self.rule)):
            raise StudyError(f"{self.name} has no setting named {', '.join(sorted(unknown))}.")


Entry = Entrant | usercode.Reference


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
        if reference := usercode.parse_reference(word):
            yield reference
            continue
        name, _, convention = (part.strip() for part in word.lower().partition(":"))
        suffix = "" if convention in ("", "torch") else f":{convention}"
        for member in SETS.get(name, [name]):
            yield Entrant(member + suffix, member, convention=convention or "torch")
