"""Keras's names for a rule's settings, and the order in which Keras keeps its state."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras

from steprule.backends.arrays.functional import shared_slots
from steprule.rules import RULES, Rule, Slot, Variant

_KERAS_NAMES = {"lr": ("learning_rate",), "eps": ("epsilon",), "alpha": ("rho",), "betas": ("beta_1", "beta_2")}
_NAMES_IN_RULE: dict[Rule, dict[str, tuple[str, ...]]] = {
    RULES["asgd"]: {"alpha": ("alpha",)},
    RULES["adafactor"]: {"beta2_decay": ("beta_2_decay",), "eps": ("epsilon_1", "epsilon_2"), "d": ("clip_threshold",)},
    # Its `epsilon` is AdamW's.
    RULES["muon"]: {"eps": ("eps",), "ns_coefficients": ("muon_a", "muon_b", "muon_c")},
}
_MOMENTS = {"exp_avg": "_momentums", "exp_avg_sq": "_velocities"}
# For each stock optimizer, the attribute that holds each slot: one variable, or a list with one for each weight.
_STOCK_ATTRIBUTES: dict[type, dict[str, str]] = {
    keras.optimizers.SGD: {"momentum_buffer": "momentums"},
    keras.optimizers.Adagrad: {"sum": "_accumulators"},
    keras.optimizers.RMSprop: {
        "square_avg": "_velocities", "momentum_buffer": "_momentums", "grad_avg": "_average_gradients",
    },
    keras.optimizers.Adam: {**_MOMENTS, "max_exp_avg_sq": "_velocity_hats"},
    keras.optimizers.Adamax: {"exp_avg": "_m", "exp_inf": "_u"},
    keras.optimizers.Lamb: _MOMENTS,
    keras.optimizers.Nadam: {**_MOMENTS, "mu_product": "_u_product"},
    keras.optimizers.Adadelta: {"square_avg": "_accumulated_grads", "acc_delta": "_accumulated_delta_vars"},
    keras.optimizers.Adafactor: {"row_var": "_r", "col_var": "_c", "variance": "_v"},
    keras.optimizers.Lion: {"exp_avg": "_momentums"},
    keras.optimizers.Ftrl: {"accumulator": "_accumulators", "linear": "_linears"},
    keras.optimizers.ScheduleFreeAdamW: {"z": "_momentums", "exp_avg_sq": "_velocities"},
    keras.optimizers.Muon: {"momentum_buffer": "momentums", "exp_avg_sq": "adam_velocities"},
}  # fmt: skip


def stock_class(optimizer: Any) -> type | None:
    """The stock class that this optimizer is an instance of. For AdamW, that is Adam."""
    return next((cls for cls in _STOCK_ATTRIBUTES if isinstance(optimizer, cls)), None)


def stock_attributes(optimizer: Any) -> dict[str, str]:
    cls = stock_class(optimizer)
    return _STOCK_ATTRIBUTES[cls] if cls else {}


def snapshot(value: Any) -> Any:
    """A setting as Python's own values, with the present number of any variable or tensor."""
    if isinstance(value, tuple):
        return tuple(map(snapshot, value))
    if not hasattr(value, "shape"):
        return value
    array = keras.ops.convert_to_numpy(value)
    return array.item() if array.size == 1 else tuple(array.tolist())


def spellings(rule: Rule) -> dict[str, tuple[str, ...]]:
    """For each setting, its name in Keras, or the name of each of its numbers."""
    names = {name: words for name, words in _KERAS_NAMES.items() if len(words) == (rule.numbers.get(name) or 1)}
    names |= _NAMES_IN_RULE.get(rule, {})
    return {name: names.get(name, (name,)) for name in (*rule.numbers, *rule.switches)}


def take_settings(rule: Rule, convention: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes the rule's settings from `arguments`, in either spelling, and gives them under torch's names."""
    usual, given = rule.settings(convention, {}), {}
    for name, spelling in spellings(rule).items():
        spelled = [word for word in spelling if word in arguments and word != name]
        if name in arguments:
            if spelled:
                raise TypeError(f"{name} means {' and '.join(spelling)}: give only one of them")
            given[name] = arguments.pop(name)
        elif spelled and len(spelling) > 1:
            given[name] = tuple(map(arguments.pop, spelling, usual[name]))
        elif spelled:
            given[name] = arguments.pop(spelled[0])
    return given


def in_keras_names(rule: Rule, settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        word: value
        for name, spelling in spellings(rule).items()
        if name in settings
        for word, value in zip(spelling, settings[name] if len(spelling) > 1 else [settings[name]], strict=True)
    }


def dtype_of(variable: Any) -> str:
    return keras.backend.standardize_dtype(variable.dtype)


def stepped(variables: Sequence[Any]) -> list[int]:
    """The indices of the variables that have state."""
    return [at for at, variable in enumerate(variables) if not getattr(variable, "overwrite_with_gradient", False)]


def state_order(variant: Variant, variables: Sequence[Any]) -> list[tuple[Slot, int | None]]:
    """The slot of each state variable, and the index of the weight that it serves, or None if it serves them all.

    It is the stock optimizers' order, so that their saved weights load.
    """
    state, shared, indices = variant.rule.state, shared_slots(variant), stepped(variables)
    own = [state[name] for name in variant.switched_on if name not in shared]
    pairs = [(slot, at) for at in indices for slot in own if not slot.when]
    pairs += [(slot, at) for slot in own if slot.when for at in indices]
    existing = [(slot, at) for slot, at in pairs if slot.exists_for(len(variables[at].shape))]
    return [*existing, *((state[name], None) for name in shared)]
