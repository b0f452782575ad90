"""The optimizers as optax gradient transformations, under optax's names and arguments."""

from steprule.extras import needs_extra

with needs_extra("jax"):
    from steprule.optax.aliases import (
        adagrad,
        adam,
        adamax,
        adamaxw,
        adamw,
        amsgrad,
        from_rule,
        nadam,
        nadamax,
        nadamw,
        rmsprop,
        sgd,
    )
    from steprule.optax.transformation import RuleState, RuleTransformation

__all__ = [
    "RuleState",
    "RuleTransformation",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "amsgrad",
    "from_rule",
    "nadam",
    "nadamax",
    "nadamw",
    "rmsprop",
    "sgd",
]
