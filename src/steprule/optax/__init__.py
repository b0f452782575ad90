"""The optimizers as optax gradient transformations, under optax's names and arguments."""

from collections.abc import Callable

from steprule import helptext
from steprule.extras import needs_extra
from steprule.rules import Rule

with needs_extra("jax"):
    from steprule.optax import aliases
    from steprule.optax.aliases import (
        adadelta,
        adafactor,
        adagrad,
        adam,
        adamax,
        adamaxw,
        adamw,
        amsgrad,
        asgd,
        ftrl,
        lamb,
        lion,
        muon,
        nadam,
        nadamax,
        nadamw,
        radam,
        rmsprop,
        rprop,
        schedule_free_adamw,
        sgd,
        sparse_adam,
    )
    from steprule.optax.averaging import averaged_params
    from steprule.optax.transformation import RuleState, RuleTransformation

__all__ = [
    "RuleState",
    "RuleTransformation",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "amsgrad",
    "asgd",
    "averaged_params",
    "from_rule",
    "ftrl",
    "lamb",
    "lion",
    "muon",
    "nadam",
    "nadamax",
    "nadamw",
    "radam",
    "rmsprop",
    "rprop",
    "schedule_free_adamw",
    "sgd",
    "sparse_adam",
]


def from_rule(rule: Rule) -> Callable[..., RuleTransformation]:
    """A constructor that takes any rule's settings by torch's names: `from_rule(LION)(1e-4, betas=(0.9, 0.99))`."""
    construct = aliases.from_rule(rule)
    construct.__doc__ = helptext.describe(construct, helptext.OPTAX, rule)
    return construct


def _document(alias: Callable[..., RuleTransformation]) -> None:
    # An alias may differ from its rule's defaults, as `amsgrad` and `adamaxw` do. The default rate is the rule's.
    stepper = alias(1.0).stepper
    settings = {name: value for name, value in stepper.settings.items() if name != "lr"}
    alias.__doc__ = helptext.describe(alias, helptext.OPTAX, stepper.rule, summary=alias.__doc__, settings=settings)


for _name in __all__:
    if _name.islower() and _name not in ("from_rule", "averaged_params"):
        _document(globals()[_name])
