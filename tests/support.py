"""What the tests of the torch front end share."""

import copy
import math
import subprocess
import sys
import textwrap

import numpy as np
import torch
from recurrences import shape_for

from steprule import RULES

# All but SparseAdam, which takes no dense gradient in torch.
NAMES = tuple(rule.name for rule in RULES.values() if rule.name != "SparseAdam")
ELEMENTWISE = tuple(name for name in NAMES if name not in ("Lamb", "Adafactor", "Muon"))

# Every optimizer with every option that changes its kernel.
VARIANTS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.01, "initial_accumulator_value": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "alpha": 0.95, "maximize": True}),
    ("RMSprop", {"momentum": 0.8, "centered": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "betas": (0.8, 0.9), "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "maximize": True}),
    ("Adamax", {}),
    ("Adamax", {"betas": (0.0, 0.9), "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {}),
    ("NAdam", {"momentum_decay": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {}),
    ("RAdam", {"betas": (0.8, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1, "maximize": True}),
    ("ASGD", {"lambd": 0.1, "t0": 1, "weight_decay": 0.1, "maximize": True}),
    ("Rprop", {"etas": (0.4, 1.3), "step_sizes": (1e-3, 0.02), "maximize": True}),
    ("Adafactor", {}),
    ("Adafactor", {"beta2_decay": -0.5, "eps": (2.0, 1.0), "d": 1.1, "weight_decay": 0.1, "maximize": True}),
]
# torch's Muon iterates in bfloat16 even for float64 weights, so only its state can be compared exactly.
MUONS = [
    ("Muon", {}),
    ("Muon", {"momentum": 0.8, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0}),
]


def label(value):
    return ",".join(value) or "plain" if isinstance(value, dict) else None


def stateful(name):
    """Settings under which this optimizer has state."""
    return {"momentum": 0.9} if name == "SGD" else {}


def suited(name, array):
    """Muon takes only matrices, so it gets any other array's elements as one."""
    if name != "Muon" or array.ndim == 2:
        return array
    return array.reshape(shape_for(name, math.prod(array.shape)))


def randn(*shape, seed=0, dtype=torch.float32):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=wide).to(dtype)


def parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run(optimizer, steps, start=0):
    """Steps on gradients that depend only on the step, the position and the shape."""
    for step in range(start, start + steps):
        for at, param in enumerate(parameters(optimizer)):
            param.grad = randn(*param.shape, seed=1000 * step + at, dtype=param.dtype).to(param.device)
        optimizer.step()
    return parameters(optimizer)


def snapshot(optimizer):
    return copy.deepcopy(([param.detach() for param in parameters(optimizer)], optimizer.state_dict()["state"]))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def as_float64(tensor):
    return tensor.detach().cpu().double().numpy().copy()


def true_weight(optimizer, weight):
    """With its remainder: the low bits that follow the 16 visible ones."""
    remainder = optimizer.state[weight].get("weight_remainder")
    if remainder is None:
        return weight
    bits = weight.view(torch.int16)
    outward = (bits + torch.where(remainder < 0, -1, 1).short()).view(weight.dtype).double() - weight.double()
    return weight.double() + outward.nan_to_num() * remainder.double().abs() / 2 ** (8 * remainder.itemsize)


def drift(actual, expected, start):
    """The distance from the expected weights, as a share of the distance that they travelled."""
    return np.linalg.norm(as_float64(actual) - expected) / np.linalg.norm(expected - start)


def python(code, **options):
    """Runs a program in a new process, and gives what it printed."""
    result = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
