"""Keras's Muon is two rules: Muon for the matrices that are not excluded, and AdamW for the other variables."""

from collections.abc import Sequence
from typing import Any

import keras

from steprule.backends.arrays.functional import resolve_arguments
from steprule.engine.several_rules import INHERITED
from steprule.keras.names import snapshot, stepped
from steprule.keras.optimizer import RuleOptimizer, value_of
from steprule.keras.settings import KEEP_WIDE
from steprule.rules import Rule, Slot, Variant
from steprule.rules.adam import ADAMW, MOMENTS
from steprule.rules.muon import MUON
from steprule.rules.resolving import refuse_rounded
from steprule.rules.settings import NOT_NEGATIVE, check_setting, plain_setting

# What `rms_rate=None` means to the rule.
UNSCALED = {"rms_rate": 1.0, "adjust_lr_fn": "off"}
_ADAMW_WORDS = ("adam_beta_1", "adam_beta_2", "epsilon", "adam_weight_decay", "adam_lr_ratio")
_PIECES_OF_THE_STOCK_STEP = ("_muon_update_step", "_adamw_update_step", "zeropower_via_newtonschulz5", "lr_adjust")
_BUFFER, _MEAN, _SQUARE = MUON.state["b"], MOMENTS["m"], MOMENTS["v"]
# Added to `adam_lr_ratio`, so that the decay can be divided by a ratio of 0.
_NEGLIGIBLE = 2.0**-64


class MuonWithAdamW(RuleOptimizer):
    def _configure(self, arguments: dict[str, Any]) -> None:
        for method in _PIECES_OF_THE_STOCK_STEP:
            if getattr(type(self), method) is not getattr(keras.optimizers.Muon, method):
                raise TypeError(f"{method} is overridden, but this Muon never calls it. Override update_step instead")
        super()._configure(arguments)
        check_setting("adam_lr_ratio", snapshot(self.adam_lr_ratio), NOT_NEGATIVE)
        adamw = self._adamw_arguments()
        resolve_arguments(ADAMW, self.convention, {"lr": 0.0} | {name: snapshot(adamw[name]) for name in adamw})

    def _take_further_settings(self, arguments: dict[str, Any], convention: str) -> dict[str, Any]:
        usual = ADAMW.defaults(convention)
        defaults = dict(zip(_ADAMW_WORDS, (*usual["betas"], usual["eps"], usual["weight_decay"], 1), strict=True))
        taken = {word: plain_setting(arguments.pop(word, default)) for word, default in defaults.items()}
        patterns = arguments.pop("exclude_layers", None) or []
        if isinstance(patterns, str):
            raise TypeError(f"exclude_layers must be a list of patterns, such as [{patterns!r}]")
        taken |= {"exclude_layers": list(patterns), "exclude_embeddings": arguments.pop("exclude_embeddings", True)}
        if arguments.get("rms_rate", 0) is None:
            taken["rms_rate"] = arguments.pop("rms_rate")
        return taken

    def _setting_words(self) -> list[str]:
        return [*super()._setting_words(), *_ADAMW_WORDS]

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        return settings | UNSCALED if self.rms_rate is None else settings

    def get_config(self) -> dict[str, Any]:
        words = (*_ADAMW_WORDS, "exclude_embeddings", "rms_rate", "adjust_lr_fn")
        own = {word: snapshot(getattr(self, word)) for word in words}
        return {**super().get_config(), **own, "exclude_layers": list(self.exclude_layers)}

    def _state_order(self, variant: Variant, variables: Sequence[Any]) -> list[tuple[Slot, int | None]]:
        order: list[tuple[Slot, int | None]] = []
        for at in stepped(variables):
            order += [(_MEAN, at), (_SQUARE, at)] if self._should_use_adamw(variables[at]) else [(_BUFFER, at)]
        return order

    def _show_state_as_stock(self) -> None:
        self.momentums = [arrays.get(_BUFFER.key, arrays.get(_MEAN.key)) for arrays in self.held.arrays]
        self.adam_velocities = [arrays.get(_SQUARE.key) for arrays in self.held.arrays]

    def _rule_for(self, variable: Any) -> Rule:
        return MUON if _BUFFER.key in self.held.arrays[self._get_variable_index(variable)] else ADAMW

    def _rate_for(self, rule: Rule, learning_rate: Any) -> Any:
        return learning_rate if rule is MUON else learning_rate * self._adamw_ratio()

    def _settings_for(self, rule: Rule) -> dict[str, Any]:
        if rule is MUON:
            return super()._settings_for(rule)
        given = {name: value_of(value) for name, value in self._adamw_arguments().items()}
        if self.decoupled_weight_decay:
            # Keras shrinks these weights at the main rate, not at AdamW's.
            given["weight_decay"] = given["weight_decay"] / self._adamw_ratio()
        given |= {name: value_of(getattr(self, name)) for name in (*INHERITED, "decoupled_weight_decay")}
        return ADAMW.settings(self.convention, given)

    def _adamw_ratio(self) -> Any:
        return value_of(self.adam_lr_ratio) + _NEGLIGIBLE

    def _adamw_arguments(self) -> dict[str, Any]:
        given = {"betas": (self.adam_beta_1, self.adam_beta_2), "eps": self.epsilon}
        refuse_rounded(ADAMW, given, KEEP_WIDE)
        given["weight_decay"] = 0 if self.adam_weight_decay is None else self.adam_weight_decay
        return {name: plain_setting(value) for name, value in given.items()}

    def _decay_rates(self) -> dict[Rule, Any]:
        return {MUON: self.weight_decay, ADAMW: self.adam_weight_decay}
