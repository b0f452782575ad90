"""torch's fused optimizers, and the variants of our rules that they compute."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steprule.backends.arrays.fused import COUNT, FusedStep, fused_step
from steprule.graph.symbols import Symbol, lift
from steprule.program import Program
from steprule.rules import Rule
from steprule.rules.adagrad import ADAGRAD
from steprule.rules.adam import ADAM
from steprule.rules.sgd import SGD
from steprule.rules.variant import Hyperparameters

# Where the denominator is zero, our step is zero, and torch's is NaN.
_SMALLEST_EPS = 1e-30
# On a GPU, torch rounds the betas to float32 before it subtracts them from 1.
_LARGEST_BETA = 0.9999


class _Operation(NamedTuple):
    """`call` takes torch's function, the lists of gradients, weights and slots, and then the `numbers`."""

    name: str
    call: Callable[..., None]
    numbers: tuple[Symbol, ...]
    condition: Symbol


def _counts(count: float | np.ndarray, weights: list[Tensor]) -> list[Tensor]:
    device = weights[0].device
    if isinstance(count, np.ndarray):
        return list(torch.from_numpy(count.astype(np.float32)).to(device, non_blocking=weights[0].is_cuda).unbind())
    return [torch.scalar_tensor(count, dtype=torch.float32, device=device)] * len(weights)


def _adam(h: Hyperparameters, slots: int) -> _Operation:
    switches = {"amsgrad": h.amsgrad, "maximize": h.maximize}

    def call(function: Callable[..., None], grads: list[Tensor], weights: list[Tensor], *rest: Any) -> None:
        *state, count, lr, beta1, beta2, eps, decay = rest
        arrays = (weights, grads, *state, *[[]] * (3 - slots), _counts(count, weights))
        function(*arrays, lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=decay, **switches)

    condition = (h.eps > _SMALLEST_EPS) & (h.betas[0] <= _LARGEST_BETA) & (h.betas[1] <= _LARGEST_BETA)
    name = "_fused_adamw_" if h.decoupled_weight_decay else "_fused_adam_"
    return _Operation(name, call, (COUNT, h.lr, *h.betas, h.eps, h.weight_decay), condition)


def _adagrad(h: Hyperparameters, slots: int) -> _Operation:
    def call(function: Callable[..., None], grads: list[Tensor], weights: list[Tensor], *rest: Any) -> None:
        sums, count, lr, lr_decay, eps, decay = rest
        arrays = (weights, grads, sums, _counts(count, weights))
        function(*arrays, lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=decay, maximize=h.maximize)

    return _Operation("_fused_adagrad_", call, (COUNT, h.lr, h.lr_decay, h.eps, h.weight_decay), h.eps > _SMALLEST_EPS)


def _sgd(h: Hyperparameters, slots: int) -> _Operation:
    switches = {"nesterov": h.nesterov, "maximize": h.maximize, "is_first_step": False}

    def call(function: Callable[..., None], grads: list[Tensor], weights: list[Tensor], *rest: Any) -> None:
        *buffers, lr, momentum, dampening, decay = rest
        arrays = (weights, grads, *(buffers or [[]]))
        function(*arrays, lr=lr, momentum=momentum, dampening=dampening, weight_decay=decay, **switches)

    if not slots:
        return _Operation("_fused_sgd_", call, (h.lr, lift(0), lift(0), h.weight_decay), lift(True, "bool"))
    # Dampening spares the first step.
    condition = (h.momentum > 0) & (COUNT > 1 if h.dampening.op == "leaf" else True)
    return _Operation("_fused_sgd_", call, (h.lr, h.momentum, h.dampening, h.weight_decay), condition)


# The switches that each rule's operation takes.
_KNOWN: list[tuple[Rule, tuple[str, ...], Callable[[Hyperparameters, int], _Operation]]] = [
    (ADAM, ("maximize", "amsgrad", "decoupled_weight_decay"), _adam),
    (ADAGRAD, ("maximize",), _adagrad),
    (SGD, ("maximize", "nesterov"), _sgd),
]


def find_fused_step(program: Program, device: torch.device) -> FusedStep | None:
    variant = program.variant
    for rule, switches, describe in _KNOWN:
        if variant.rule.update is rule.update and program.precision == "float32":
            computed = rule.variant(_in_torchs_convention(rule, switches, dict(variant.fixed), bool(variant.slots)))
            name, call, numbers, condition = describe(computed.hyperparameters(0.0), len(computed.slots))
            if _exists(name, device):
                return fused_step(program, computed, numbers, condition, partial(call, getattr(torch, name)))
    return None


def _in_torchs_convention(
    rule: Rule, switches: tuple[str, ...], fixed: Mapping[str, object], has_slots: bool
) -> dict[str, Any]:
    """Settings that keep only what torch's operation takes. Of a number, all that matters is whether it is zero."""
    numbers = {"weight_decay": fixed.get("weight_decay", 1.0), "dampening": fixed.get("dampening", 1.0)}
    return rule.settings("torch", {**numbers, "momentum": float(has_slots), **{name: fixed[name] for name in switches}})


def _exists(name: str, device: torch.device) -> bool:
    has_kernel = getattr(torch._C, "_dispatch_has_kernel_for_dispatch_key", None)
    return bool(has_kernel and hasattr(torch, name) and has_kernel(f"aten::{name}", device.type.upper()))
