"""Completes and checks a rule's settings, for every front end."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from steprule.rules.rule import Rule
from steprule.rules.settings import ANY

# Rounded to 16 bits, these scale the step by under 1%. A beta of 0.999 becomes 1.
_COARSE = ("lr", "weight_decay", "lr_decay", "momentum_decay", "initial_accumulator_value", "max_grad_value")


def resolve(
    rule: Rule,
    convention: str,
    given: Mapping[str, Any],
    *,
    as_arguments: bool = False,
    either_sign: Collection[str] = (),
    unknowable: Collection[str] = (),
) -> dict[str, Any]:
    """`given`, completed by the convention. Raises ValueError for a value out of range.

    as_arguments: they were passed to a constructor, so an unknown name or a senseless combination is refused too.
    either_sign: numbers that the host framework allows to be negative here.
    unknowable: schedules and traced values, which pass unchecked.
    """
    settings, usual = rule.settings(convention, given), rule.conventions[convention]
    if as_arguments and (unknown := given.keys() - usual.keys() - {"convention"}):
        raise TypeError(f"{rule.name} got an unexpected keyword argument {min(unknown)!r}")
    if settings["lr"] is None and usual["lr"] is None:
        raise ValueError(f"{rule.name} has no default learning rate in {convention!r}: pass one")
    for name in rule.numbers:
        if name not in unknowable:
            rule.check_number(name, settings[name], ANY if name in either_sign else None)
    for name, example in rule.form.items():
        choices = {each[name] for each in rule.conventions.values()}
        if isinstance(example, str) and settings[name] not in choices:
            raise ValueError(f"Invalid {name} value: {settings[name]!r}. Choose from {sorted(choices)}")
    if as_arguments and rule.check and set(unknowable) <= {"lr", "weight_decay"}:
        rule.check(settings)
    return settings


def refuse_rounded(rule: Rule, settings: Mapping[str, Any], advice: str) -> None:
    """Raises if a setting that needs more than 16 bits has only those. `advice` is the way out."""
    for name in settings.keys() & rule.numbers.keys() - _COARSE:
        for number in settings[name] if isinstance(settings[name], Sequence) else [settings[name]]:
            dtype = str(getattr(number, "dtype", ""))
            # For an epsilon only the range matters, and bfloat16 has that of float32.
            if "float16" in dtype and not ("bfloat16" in dtype and name in ("eps", "eps_root")):
                raise ValueError(
                    f"{rule.name} got {name} in 16 bits ({dtype}), which is too few: "
                    f"bfloat16 rounds 0.999 to 1, and float16 rounds 1e-8 to 0. {advice}"
                )
