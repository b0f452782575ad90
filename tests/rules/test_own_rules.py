import linecache
import math
import pickle

import numpy as np
import pytest
import torch
from own_rules import LION
from support import as_float64, assert_identical, randn, run

import steprule
import steprule.numpy
import steprule.torch as optim
from steprule import Rule, Slot, TraceError


def branches(g, h):
    return h.lr * (g if g > 0 else -g)


def builtin_max(g, h):
    return h.lr * max(g, 0)


def numpy_function(g, h):
    return h.lr * np.tanh(g)


def torch_function(g, h):
    return h.lr * torch.sign(g)


def math_function(g, h):
    return h.lr * math.sqrt(g)


def method(g, h):
    return h.lr * g.clamp(0)


def reduces(g, h):
    return h.lr * g / g.norm()


def numpy_reduction(g, h):
    return h.lr * g / np.sum(g)


def unknown_setting(g, h):
    return h.rate * g


@pytest.mark.parametrize(
    ("update", "advice"),
    [
        (branches, "steprule.where"),
        (builtin_max, "steprule.maximum"),
        (numpy_function, "sqrt, exp, log"),
        (torch_function, "sqrt, exp, log"),
        (math_function, "sqrt, exp, log"),
        (method, "sqrt, exp, log"),
        (reduces, "steprule.total"),
        (numpy_reduction, "steprule.total"),
        (unknown_setting, "Add it to the rule's defaults"),
    ],
)
def test_a_rule_that_cannot_be_traced_is_shown_its_line_and_what_to_write(update, advice):
    line = update.__code__.co_firstlineno + 1
    with pytest.raises(TraceError, match=advice) as error:
        Rule("Mine", update)
    assert f"test_own_rules.py, line {line}: {linecache.getline(__file__, line).strip()}" in str(error.value)


@pytest.mark.parametrize(
    ("update", "state", "message"),
    [
        (lambda g, m: g, {"m": Slot("m")}, "must return: the change, m"),
        (lambda g, velocity: g, {}, "asks for 'velocity'"),
        (lambda g, m: (g, g), {"m": Slot("m", "scalar")}, "cannot hold a number for each element"),
        (lambda g, m: (g, m), {"m": Slot("step")}, "a key of its own"),
        (lambda g, m: (g, m), {"m": Slot("m", when="heavy")}, "unknown setting 'heavy'"),
        (lambda g, m: (g, m), {"m": Slot("m", relative_to="v")}, "relative to a square"),
    ],
)
def test_a_malformed_rule(update, state, message):
    with pytest.raises((TraceError, ValueError), match=message):
        Rule("Mine", update, state=state)


def test_numpy_numbers_may_stand_in_a_rule():
    weights = np.zeros(3)
    steprule.numpy.from_rule(Rule("Mine", lambda g, h: np.sqrt(4.0) * h.lr * g))([weights], lr=1).step([np.ones(3)])
    assert weights.tolist() == [-2, -2, -2]


def test_a_rule_with_no_source_file_never_runs_a_stale_kernel(backend):
    notebook = {}
    exec("def helper(g): return g\ndef update(g, h): return h.lr * helper(g)", notebook)
    rule, results = Rule("Mine", notebook["update"]), []
    for edit in ("", "def helper(g): return 3 * g"):
        exec(edit, notebook)
        weight = torch.zeros(5, device=backend)
        weight.grad = torch.ones_like(weight)
        optim.from_rule(rule)([weight], lr=1.0).step()
        results.append(weight[0].item())
    assert results == [-1, -3]


def everything(xp, g, p, h, t, old, older, steps):
    wobble = xp.exp(-abs(g)) * xp.log(2 + g * g) + abs(g) ** 0.7 - 1 / (1 + p**2)
    agrees = ((g * old > 0) & ~(older >= 1)) | (g == 0)
    change = xp.where(agrees, h.lr, -h.lr / t) * xp.minimum(wobble, 0.5) + 0.01 * xp.sign(g) * (old <= older) * steps
    return change + 0.01 * xp.maximum(0.1, older) / xp.sqrt(1 + abs(old)), g, old, steps + 0.5


def test_the_whole_vocabulary(backend):
    def update(g, p, h, t, old, older, steps):
        return everything(steprule, g, p, h, t, old, older, steps)

    state = {"old": Slot("old"), "older": Slot("older", initial=0.25), "steps": Slot("steps", "scalar", initial=1.0)}
    weight = randn(70, dtype=torch.float64).to(backend)
    optimizer = optim.from_rule(Rule("Mine", update, state=state))([weight], lr=0.1)
    expected, slots, h = as_float64(weight), (np.zeros(70), np.full(70, 0.25), 1.0), type("h", (), {"lr": 0.1})
    for step in range(5):
        run(optimizer, 1, step)
        change, *slots = everything(np, as_float64(weight.grad), expected, h, step + 1, *slots)
        expected = expected - change
    np.testing.assert_allclose(as_float64(weight), expected, atol=1e-13)


def test_a_rule_of_your_own_gets_every_feature_and_pickles():
    settings = {"lr": 0.01, "state_dtype": "int8", "max_grad_norm": 1.0, "accumulate": 2}
    optimizer = optim.from_rule(LION)([randn(4, 128, dtype=torch.bfloat16)], **settings)
    run(optimizer, 3)
    twin = pickle.loads(pickle.dumps(optimizer))
    assert_identical(run(twin, 5, start=3), run(optimizer, 5, start=3))
    assert "fused CPU kernel" in twin.explain() and "int8 state" in twin.explain()
    assert optim.from_rule(steprule.RULES["nadam"]) is optim.NAdam
