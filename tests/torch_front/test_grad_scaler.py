"""GradScaler unscales before the step, as it does for torch.optim, unless the constructor had `fused=True`."""

import pytest
import torch
from support import assert_identical

import steprule.torch as optim


def scaled_step(optimizer, weight, scaler, gradient=1.0):
    weight.grad = None
    scaler.scale(weight.float().sum() * gradient).backward()
    scaler.step(optimizer)
    scaler.update()


class Forwarding:
    """As Lookahead and many trainers wrap an optimizer."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def clamp_gradients(optimizer, *_):
    for param in optimizer.param_groups[0]["params"]:
        param.grad.clamp_(max=0.5)


def subclassed(module, weight):
    class Clamping(module.SGD):
        def step(self):
            clamp_gradients(self)
            super().step()

    return Clamping([weight], lr=0.1)


def hooked(module, weight):
    optimizer = module.SGD([weight], lr=0.1)
    optimizer.register_step_pre_hook(clamp_gradients)
    return optimizer


def wrapped(module, weight):
    return Forwarding(module.SGD([weight], lr=0.1))


@pytest.mark.parametrize("build", [subclassed, hooked, wrapped])
def test_code_around_the_step_sees_true_gradients_and_no_overflow(build):
    weights = [torch.ones(3, requires_grad=True) for _ in range(2)]
    for module, weight in zip((optim, torch.optim), weights, strict=True):
        optimizer, scaler = build(module, weight), torch.amp.GradScaler("cpu")
        for gradient in (1.0, 1e37, 0.25):
            scaled_step(optimizer, weight, scaler, gradient)
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("constructor", [None, True])
@pytest.mark.parametrize("source", ["group", "checkpoint"])
def test_only_the_constructors_flag_decides_who_unscales(constructor, source):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = optim.SGD([weight], lr=1.0, fused=constructor)
    if source == "group":
        optimizer.param_groups[0]["fused"] = not constructor
    else:
        optimizer.load_state_dict(torch.optim.SGD([weight], lr=1.0, fused=not constructor).state_dict())
    scaled_step(optimizer, weight, torch.amp.GradScaler("cpu", init_scale=8.0))
    assert weight.tolist() == [-1, -1] and weight.grad[0] == (8 if constructor else 1)


@pytest.mark.parametrize("fused", [None, True])
def test_muon_skips_an_overflow_and_keeps_true_gradients_in_its_momentum(fused):
    weight, twin = (torch.ones(2, 3, requires_grad=True) for _ in range(2))
    optimizer, plain, scaler = optim.Muon([weight], fused=fused), optim.Muon([twin]), torch.amp.GradScaler("cpu")
    for gradient in (1.0, 1e37, 0.25):
        scaled_step(optimizer, weight, scaler, gradient)
    for gradient in (1.0, 0.25):
        twin.grad = torch.full_like(twin, gradient)
        plain.step()
    torch.testing.assert_close((weight, optimizer.state[weight]), (twin, plain.state[twin]))


def test_float16_gradients_need_fused():
    weight = torch.zeros(2, dtype=torch.float16, requires_grad=True)
    with pytest.raises(ValueError, match="unscale FP16"):
        scaled_step(optim.SGD([weight], lr=1.0), weight, torch.amp.GradScaler("cpu", init_scale=8.0))
    scaled_step(optim.SGD([weight], lr=1.0, fused=True), weight, torch.amp.GradScaler("cpu", init_scale=8.0))
    assert weight.tolist() == [-1, -1]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_huge_scale_does_not_overflow_a_folded_norm(backend, accumulate):
    weight = torch.zeros(4, device=backend, requires_grad=True)
    optimizer = optim.SGD([weight], lr=1.0, fused=True, max_grad_norm=10.0, accumulate=accumulate)
    scaler = torch.amp.GradScaler(backend, init_scale=2.0**100)
    for _ in range(accumulate):
        scaled_step(optimizer, weight, scaler)
    assert_identical(weight.detach().cpu(), -torch.ones(4))
    assert optimizer.grad_norm == 2


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Forwarding])
@pytest.mark.parametrize("fused", [None, True])
def test_step_in_backward_is_refused(wrap, fused):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = wrap(optim.SGD([weight], step_in_backward=True, fused=fused))
    with pytest.raises(RuntimeError, match="step_in_backward cannot be used with GradScaler"):
        scaled_step(optimizer, weight, torch.amp.GradScaler("cpu"))
