"""The loop for 8-bit state: its batches of blocks, its noise, and the processors that it is compiled for."""

import os
import platform

import pytest
import torch
from support import assert_identical, python, randn, run

import steprule.torch as optim
from steprule import RULES, Rule, Slot, ratio, sqrt, where
from steprule.backends.cpu import launcher
from steprule.graph.shapes import ELEMENT
from steprule.graph.symbols import leaf
from steprule.storage.shortcuts import with_shortcuts


def never(settings):
    """As `delicate_when`, it keeps a slow slot in 8 bits."""
    return False


def decoded(optimizer):
    return optimizer.plain_state_dict()["state"][0]


@pytest.mark.parametrize("size", [128, 4096 + 1, 4096 + 127, 6144 - 31, 16384 + 2048 + 160])
@pytest.mark.parametrize(("name", "settings"), [("Adam", {}), ("SGD", {"momentum": 0.9})])
def test_each_block_gets_its_own_scales(use_backend, name, settings, size):
    scales = (10 ** randn(-(-size // 128), seed=1)).repeat_interleave(128)[:size]
    states = []
    for backend in ("cpu", "array"):
        weight = torch.zeros(size, dtype=torch.bfloat16, device=use_backend(backend))
        weight.grad = (randn(size) * scales).to(weight)
        optimizer = getattr(optim, name)([weight], state_dtype="int8", **settings)
        optimizer.step()
        states.append({key: value for key, value in optimizer.state[weight].items() if value.is_floating_point()})
    torch.testing.assert_close(*states, rtol=1e-5, atol=0, check_device=False)


def test_slots_that_are_constant_or_unchanged_and_a_comparison_that_is_used_twice(backend):
    def update(g, h, constant, unchanged, size):
        is_positive = g > 0
        return ratio(where(is_positive, 1, 3), g), h.lr, unchanged, where(is_positive, g, 1)

    state = {
        "constant": Slot("constant"),
        "unchanged": Slot("unchanged", initial=2.0, delicate_when=never),
        "size": Slot("size", "magnitude"),
    }
    weight = torch.zeros(2, 128, device=backend)
    gradient = weight.grad = torch.tensor([4.0, -0.5], device=backend).repeat(2, 64)
    optimizer = optim.from_rule(Rule("Odd", update, state=state))([weight], lr=0.25, state_dtype="int8")
    optimizer.step(), optimizer.step()
    torch.testing.assert_close(weight, torch.where(gradient > 0, -0.5, 12))
    expected = {"constant": 0 * gradient + 0.25, "unchanged": 0 * gradient + 2, "size": gradient.clamp(min=1)}
    assert_identical({key: decoded(optimizer)[key] for key in expected}, expected)


@pytest.mark.parametrize("state_dtype", ["int8", "bfloat16"])
def test_shared_noise_leaves_slow_moments_unbiased(state_dtype, monkeypatch):
    """Each step changes them by far less than their rounding, so a slight bias in it would add up."""
    monkeypatch.setitem(RULES["adam"].state, "m", Slot("exp_avg", relative_to="v", delicate_when=never))
    gradient = (randn(64, 128).sign() * torch.logspace(-1, 0, 128)).bfloat16()
    states = []
    for dtype in (state_dtype, None):
        weight = torch.ones_like(gradient)
        optimizer, weight.grad = optim.Adam([weight], betas=(0.999, 0.9999), state_dtype=dtype), gradient
        for _ in range(4000):
            optimizer.step()
        states.append(decoded(optimizer))
    for key in ("exp_avg", "exp_avg_sq"):
        for side in (gradient > 0, gradient < 0):
            assert (states[0][key] / states[1][key])[side].mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("zero", [0.0, torch.tensor(0.0)], ids=["number", "tensor"])
def test_zero_over_zero_stays_guarded_when_eps_is_edited_to_zero(backend, zero):
    weight = torch.ones(2, 128, device=backend)
    weight.grad = torch.tensor([0.0, 1.0], device=backend).repeat(2, 64)
    optimizer = optim.Adam([weight], lr=0.125, state_dtype="int8")
    optimizer.step()
    optimizer.param_groups[0]["eps"] = zero
    optimizer.step()
    torch.testing.assert_close(weight, 1 - 0.25 * weight.grad, rtol=0, atol=0.005)


@pytest.mark.parametrize(
    ("divisor", "is_guarded"),
    [
        (lambda g, eps: sqrt(g) + eps, False),
        (lambda g, eps: sqrt(g) / sqrt(eps) + eps, False),
        (lambda g, eps: g + eps, True),
        (lambda g, eps: -2 * sqrt(g) + eps, True),
        (lambda g, eps: sqrt(g) - eps, True),
        (lambda g, eps: sqrt(g) + leaf("other"), True),
    ],
)
def test_only_a_divisor_that_cannot_be_zero_loses_its_guard(divisor, is_guarded):
    g, eps = leaf("g", ELEMENT), leaf("eps")
    (quotient,) = with_shortcuts([ratio(g, divisor(g, eps))], {eps})
    assert quotient.op == ("where" if is_guarded else "quick_div")


def test_the_longer_chunks_of_a_large_model_store_the_same(monkeypatch):
    ends = []
    for plenty in (1, 1024):
        monkeypatch.setattr(launcher, "_PLENTY_OF_CHUNKS", plenty)
        optimizer = optim.AdamW([randn(150_001, dtype=torch.bfloat16)], state_dtype="int8")
        (weight,) = run(optimizer, 3)
        ends.append({"weight": weight, **optimizer.state[weight]})
    assert_identical(*ends)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="compares x86 processors")
def test_a_processor_without_byte_permutes_stores_the_same(tmp_path):
    start = randn(4200, dtype=torch.bfloat16)
    optimizer = optim.AdamW([start.clone()], state_dtype="int8")
    (weight,) = run(optimizer, 1)
    torch.save((start, weight.grad), tmp_path / "given.pt")
    program = """
        import torch, steprule.torch
        weight, weight.grad = torch.load("given.pt")
        optimizer = steprule.torch.AdamW([weight], state_dtype="int8")
        optimizer.step()
        torch.save((weight, optimizer.state[weight]), "found.pt")
    """
    python(program, cwd=tmp_path, env={**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""})
    other_weight, other_state = torch.load(tmp_path / "found.pt")
    pairs = [(value, optimizer.state[weight][key]) for key, value in other_state.items() if value.itemsize == 1]
    # Without fused multiply-add, a few roundings fall the other way.
    assert all((theirs == ours).float().mean() > 0.98 for theirs, ours in [(other_weight, weight), *pairs])
