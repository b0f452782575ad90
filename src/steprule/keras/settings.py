"""A Keras optimizer's settings: from the constructor's arguments to attributes, and on to a config."""

from typing import Any, ClassVar

import keras

from steprule.backends.arrays.functional import resolve_arguments
from steprule.keras.names import in_keras_names, snapshot, spellings, stock_class, take_settings
from steprule.rules import Rule
from steprule.rules.resolving import refuse_rounded
from steprule.rules.settings import plain_setting

FORMAT_VERSION = 1
KEEP_WIDE = "Pass it as a Python number, or in a float32 variable"
_OWN_ATTRIBUTES = ("rule", "library", "settings", "held")


class ConfiguredOptimizer(keras.optimizers.Optimizer):
    """Each setting is an attribute under Keras's name for it. A number may be a variable or a tensor."""

    rule: ClassVar[Rule]
    decoupled_weight_decay: bool
    _learning_rate: Any

    @property
    def _past_stock(self) -> Any:
        """`super()`, but past the stock optimizer, which is a base class only so that `isinstance` holds."""
        return super(stock_class(self) or ConfiguredOptimizer, self)

    def _configure(self, arguments: dict[str, Any]) -> None:
        if (version := arguments.pop("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            raise ValueError(f"the optimizer was saved in format version {version}: upgrade steprule to load it")
        for word in arguments.pop("variable_settings", ()):
            arguments[word] = keras.Variable(arguments[word], dtype="float32", trainable=False, name=word)
        convention = arguments.pop("convention", self.rule.convention_for("keras"))
        further = self._take_further_settings(arguments, convention)
        given = take_settings(self.rule, convention, arguments)
        refuse_rounded(self.rule, given, KEEP_WIDE)
        given = {name: plain_setting(value) for name, value in given.items()}
        if given.get("weight_decay", 0) is None:
            given["weight_decay"] = 0
        present = {name: snapshot(value) for name, value in given.items()}
        settings = resolve_arguments(self.rule, convention, present, ["lr"] if callable(given.get("lr")) else [])
        attributes = in_keras_names(self.rule, settings | given) | further
        rate, decay = attributes.pop("learning_rate"), attributes.pop("weight_decay")
        self._past_stock.__init__(rate if callable(rate) else float(settings["lr"]), **arguments)
        if hasattr(rate, "assign"):
            self._untrack_variable(self._learning_rate)
            self._learning_rate = rate if isinstance(rate, keras.Variable) else keras.Variable(rate, trainable=False)
        self.convention = convention
        self.weight_decay = (decay or None) if isinstance(decay, int | float) else decay
        for name, value in attributes.items():
            if name in (*vars(self), *_OWN_ATTRIBUTES) or hasattr(keras.optimizers.Optimizer, name):
                raise ValueError(f"{self.rule.name}'s setting {name!r} has a name that Keras's optimizers already use")
            setattr(self, name, value)

    def _take_further_settings(self, arguments: dict[str, Any], convention: str) -> dict[str, Any]:
        """Removes the arguments that are no settings of the rule, and gives the attributes that they become."""
        return {}

    def _setting_words(self) -> list[str]:
        """The attributes that a step reads, but for the learning rate."""
        return [word for name, spelling in spellings(self.rule).items() if name != "lr" for word in spelling]

    def settings(self) -> dict[str, Any]:
        """The present settings under torch's names, but for the learning rate."""
        settings = {}
        for name, spelling in spellings(self.rule).items():
            if name != "lr":
                values = tuple(plain_setting(getattr(self, word)) for word in spelling)
                settings[name] = values if len(values) > 1 else values[0]
        if settings["weight_decay"] is None:
            settings["weight_decay"] = 0
        return {**settings, "convention": self.convention}

    def get_config(self) -> dict[str, Any]:
        usual = self.rule.settings(self.convention, {})
        present = {name: snapshot(value) for name, value in self.settings().items()}
        # Whatever the convention implies is left to it, so that a config with another convention gets that one's form.
        shown = {
            name: value for name, value in present.items() if name in self.rule.own_settings or value != usual[name]
        }
        config = {**self._past_stock.get_config(), **in_keras_names(self.rule, shown)}
        config |= {"weight_decay": snapshot(self.weight_decay)}
        config |= {"convention": self.convention, "format_version": FORMAT_VERSION}
        if variables := self._variable_settings():
            config |= {word: snapshot(variable) for word, variable in variables.items()}
            config["variable_settings"] = list(variables)
        return config

    def _variable_settings(self) -> dict[str, keras.Variable]:
        attributes = {word: getattr(self, word) for word in self._setting_words()}
        return {word: value for word, value in attributes.items() if isinstance(value, keras.Variable)}
