"""What programs do around an optimizer that steps in backward."""

import copy
import gc

import pytest
import torch

import steprule.torch as optim


def zeros(count):
    return [torch.zeros((), requires_grad=True) for _ in range(count)]


def values(weights):
    return [weight.item() for weight in weights]


def test_a_second_gradient_is_refused_and_never_applied():
    (weight,) = zeros(1)
    optimizer = optim.SGD([("gain", weight)], lr=1.0, step_in_backward=True)
    weight.backward()
    with pytest.raises(RuntimeError, match=r"'gain'.*call step\(\) after each backward"):
        weight.backward()
    optimizer.step()
    assert weight.item() == -1
    weight.backward()
    assert weight.item() == -2


@pytest.mark.parametrize(
    "between", [lambda o: o.step(), lambda o: o.zero_grad(), lambda o: o.zero_grad(set_to_none=False)]
)
def test_step_or_zero_grad_lets_the_next_gradient_in(between):
    (weight,) = zeros(1)
    optimizer = optim.SGD([weight], lr=1.0, step_in_backward=True)
    for _ in range(3):
        (weight + weight).backward()
        between(optimizer)
    assert weight.item() == -6


def test_a_closure_and_separate_backwards_for_separate_parameters():
    a, b = zeros(2)
    optimizer = optim.SGD([a, b], lr=1.0, step_in_backward=True)
    for _ in range(2):
        optimizer.step(lambda: (a.backward(), b.backward()))
    assert values([a, b]) == [-2, -2]


EDITS = {
    "remove a group": lambda o, w: o.param_groups.pop(0),
    "remove the last group": lambda o, w: o.param_groups.pop(),
    "reverse the groups": lambda o, w: o.param_groups.reverse(),
    "copy the groups": lambda o, w: setattr(o, "param_groups", [{**g, "lr": 2 * g["lr"]} for g in o.param_groups]),
    "remove a parameter": lambda o, w: o.param_groups[0]["params"].pop(0),
    "move a parameter": lambda o, w: o.param_groups[1]["params"].append(o.param_groups[0]["params"].pop()),
    "append a parameter": lambda o, w: o.param_groups[1]["params"].append(w[3]),
    "replace a parameter": lambda o, w: o.param_groups[0]["params"].__setitem__(0, w[3]),
    "add a group": lambda o, w: o.add_param_group({"params": [w[3]], "lr": 7.0}),
}


@pytest.mark.parametrize("edit", EDITS)
def test_hooks_follow_edits_to_the_groups(edit):
    results = []
    for module, settings in ((optim, {"step_in_backward": True}), (torch.optim, {})):
        weights = zeros(4)
        groups = [{"params": weights[:2], "lr": 1.0}, {"params": weights[2:3], "lr": 0.25}]
        optimizer = module.SGD(groups, momentum=0.5, **settings)
        for step in range(4):
            if step == 1:
                weights[3].grad = None
                EDITS[edit](optimizer, weights)
            sum(weights).backward()
            if settings and step > 1:
                assert all(param.grad is None for group in optimizer.param_groups for param in group["params"])
            optimizer.step()
            if not settings:
                optimizer.zero_grad()
        results.append(values(weights))
    assert results[0] == results[1]


@pytest.mark.parametrize("in_backward", [False, True])
def test_hooks_yield_just_the_parameters_that_a_newer_optimizer_holds(in_backward):
    a, b = zeros(2)
    old = optim.SGD([a, b], lr=1.0, step_in_backward=True)
    new = optim.SGD([b], lr=0.25, step_in_backward=in_backward)
    for _ in range(2):
        old.zero_grad()
        (a + b).backward()
        new.step()
    assert values([a, b]) == [-2, -0.5]


def test_a_newer_optimizer_that_is_thrown_away_does_not_spoil_training():
    (weight,) = zeros(1)
    optimizer = optim.SGD([weight], lr=1.0, step_in_backward=True)
    optim.Adam([weight])
    gc.collect()
    for _ in range(3):
        weight.backward()
        optimizer.step()
    assert weight.item() == -3


def test_a_copy_hooks_its_own_parameters():
    (weight,) = zeros(1)
    optimizer = optim.SGD([weight], lr=1.0, step_in_backward=True)
    twin = copy.deepcopy(optimizer)
    (other,) = twin.param_groups[0]["params"]
    (weight + 2 * other).backward()
    assert values([weight, other]) == [-1, -2]


def test_it_is_not_a_setting_of_one_group():
    with pytest.raises(ValueError, match="pass it to the constructor"):
        optim.SGD([{"params": zeros(1), "step_in_backward": True}])
