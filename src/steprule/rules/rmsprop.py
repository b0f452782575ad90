"""RMSProp: divide by the root of a moving average of squared gradients."""

from steprule.graph.functions import maximum, ratio
from steprule.graph.symbols import Symbol
from steprule.rules.rule import Rule
from steprule.rules.settings import NOT_NEGATIVE
from steprule.rules.slot import Slot, has_long_momentum
from steprule.rules.terms import average, root
from steprule.rules.variant import Hyperparameters


def update(
    g: Symbol, h: Hyperparameters, t: Symbol, v: Symbol, b: Symbol | None, m: Symbol | None
) -> tuple[Symbol | None, ...]:
    correction = 1 - h.alpha**t if h.bias_correction else 1
    q = v = average(v, g * g, h.alpha)
    if m is not None:
        m = average(m, g, h.alpha)
        # Below its own rounding error the variance is noise, and may be negative.
        q = maximum(v - m * m / correction, h.resolution * v)
    eps_at = h.eps_at
    if eps_at == "inside_with_momentum":
        eps_at = "outside" if b is None else "inside"
    u = ratio(g, root(q, eps_at, h, correction))
    if b is None:
        return h.lr * u, v, b, m
    if h.velocity == "plain":
        b = h.momentum * b + u
        return h.lr * (u + h.momentum * b if h.nesterov else b), v, b, m
    sign = -1 if h.velocity == "negative_lr" else 1
    b = h.momentum * b + sign * h.lr * u
    return (h.lr * u + sign * h.momentum * b if h.nesterov else sign * b), v, b, m


RMSPROP = Rule(
    "RMSprop",
    update,
    state={
        "v": Slot("square_avg", "square", initial="initial_accumulator_value"),
        "b": Slot("momentum_buffer", when="momentum", delicate_when=has_long_momentum),
        "m": Slot("grad_avg", when="centered", relative_to="v", cancels="v"),
    },
    defaults={"alpha": 0.9, "eps": 1e-7, "momentum": 0, "centered": False},
    ranges={
        "alpha": (0.0, 1.0),
        **dict.fromkeys(("eps", "eps_root", "momentum", "initial_accumulator_value"), NOT_NEGATIVE),
    },
    form={
        "eps_at": "inside",
        "eps_root": 0.0,
        "velocity": "lr",
        "initial_accumulator_value": 0.0,
        "nesterov": False,
        "bias_correction": False,
    },
    conventions={
        "torch": {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "eps_at": "outside", "velocity": "plain"},
        "keras": {"lr": 1e-3},
        "optax": {"eps": 1e-8, "velocity": "negative_lr"},
        "keras_legacy": {"lr": 1e-3, "eps_at": "inside_with_momentum"},
        "tf1": {"eps": 1e-10, "initial_accumulator_value": 1.0},
        "textbook": {"lr": 1e-3},
    },
    usually_zero=("eps_root",),
)
