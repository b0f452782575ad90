"""One table of cases, on every back end, against the float64 recurrences."""

import numpy as np
import pytest
import torch
from recurrences import Recurrence, exactly, falling_rate, with_eps
from support import (
    MUONS,
    NAMES,
    VARIANTS,
    as_float64,
    assert_identical,
    drift,
    label,
    randn,
    run,
    snapshot,
    stateful,
    suited,
    true_weight,
)

import steprule.torch as optim

# The weights' dtype, the state's, and the share of the distance travelled by which a run may stray.
FORMATS = [
    (torch.float32, "bfloat16", 0.01),
    (torch.float32, "int8", 0.04),
    (torch.bfloat16, None, 1e-5),
    (torch.float16, None, 1e-5),
    (torch.bfloat16, "int8", 0.04),
    (torch.float16, "bfloat16", 0.01),
]
LAMBS = [
    ("Lamb", {"weight_decay": 0}),
    ("Lamb", {"bias_correction": False, "grad_averaging": False, "trust_clip": True}),
    ("Lamb", {"weight_decay": 0.5, "decoupled_weight_decay": True, "maximize": True}),
]


def compare(name, settings, weights, steps, state_dtype=None):
    settings = {**with_eps(name), **exactly(name), **settings}
    starts = [as_float64(weight) for weight in weights]
    references = [Recurrence(name, start, **settings) for start in starts]
    optimizer = getattr(optim, name)(weights, lr=0.01, state_dtype=state_dtype, **settings)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = falling_rate(10 * step)
        for weight, reference in zip(run(optimizer, 1, step), references, strict=True):
            reference.step(as_float64(weight.grad), falling_rate(10 * step))
    results = zip(weights, references, starts, strict=True)
    return max(drift(true_weight(optimizer, weight), reference.p, start) for weight, reference, start in results)


@pytest.mark.parametrize(
    ("name", "settings"), [*VARIANTS, ("NAdamax", {"max_grad_value": 0.5}), *LAMBS, *MUONS], ids=label
)
def test_every_rule_in_float64(backend, name, settings):
    assert compare(name, settings, [suited(name, randn(2100, dtype=torch.float64)).to(backend)], 4) < 1e-12


@pytest.mark.parametrize("convention", ["keras", "optax", "keras_legacy", "tf1", "textbook"])
def test_conventions_in_float32(backend, convention):
    for name, settings in (("RMSprop", {"momentum": 0.9}), ("Adam" if convention == "textbook" else "NAdam", {})):
        assert compare(name, {**settings, "convention": convention}, [randn(40).to(backend)], 3) < 1e-4


@pytest.mark.parametrize(("dtype", "state_dtype", "allowed"), FORMATS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_every_rule_in_every_format(backend, name, dtype, state_dtype, allowed):
    weight = (randn(17, 128) / 8).to(backend, dtype)
    assert compare(name, stateful(name), [weight], 3, state_dtype) < max(allowed, 2e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adam", {"amsgrad": True}),
        ("RMSprop", {"momentum": 0.9, "centered": True}),
        ("Adagrad", {"convention": "keras"}),
    ],
    ids=label,
)
def test_optional_buffers_in_blocks_with_a_ragged_end(backend, name, settings):
    assert compare(name, settings, [randn(4200).to(backend)], 3, "int8") < 0.04


def test_sizes_and_neighbours(backend):
    sizes = [0, 1, 31, 32, 1031, 2048, 8193, 16385]
    memory = torch.zeros(sum(sizes) + len(sizes) + 1, device=backend)
    starts = np.cumsum([1, *(size + 1 for size in sizes[:-1])])
    weights = [memory[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = optim.Adam(weights, lr=0.5, eps=0)
    optimizer.step()
    torch.testing.assert_close(torch.cat(weights), torch.full((sum(sizes),), -0.5, device=backend))
    assert memory.count_nonzero() == sum(sizes)
    assert [state["step"].item() for state in optimizer.state.values()] == [1] * len(sizes)


def test_clipping_accumulation_groups_and_a_missing_gradient(backend):
    weights = [randn(size, dtype=torch.float64).to(backend) for size in (3000, 5, 7)]
    rates = (0.1, 0.01, 0.01)
    references = [Recurrence("NAdam", as_float64(weight), lr=rate) for weight, rate in zip(weights, rates, strict=True)]
    groups = [{"params": weights[:1], "lr": 0.1}, {"params": weights[1:]}]
    optimizer = optim.NAdam(groups, lr=0.01, max_grad_norm=2.0, accumulate=2)
    # The second weight misses a batch, and the third a whole window.
    for window, absent in enumerate([[(), (1,)], [(2,), (2,)], [(1,), ()]]):
        sums = [0.0] * 3
        for batch, missing in enumerate(absent):
            for at, weight in enumerate(weights):
                weight.grad = None if at in missing else randn(len(weight), seed=9 * window + 3 * batch + at).to(weight)
                sums[at] = sums[at] + (0.0 if at in missing else as_float64(weight.grad) / 2)
            optimizer.step()
        norm = np.sqrt(sum(np.sum(total**2) for total in sums))
        assert optimizer.grad_norm.item() == pytest.approx(norm, rel=1e-12)
        for reference, total in zip(references, sums, strict=True):
            if np.ndim(total):
                reference.step(total * 2 / (norm + 1e-6))
    for weight, reference in zip(weights, references, strict=True):
        np.testing.assert_allclose(as_float64(weight), reference.p, atol=1e-13)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_norm_that_is_not_finite_skips_the_step(backend, poison):
    optimizer = optim.NAdam([randn(40).to(backend)], max_grad_norm=1.0)
    (weight,) = run(optimizer, 1)
    before, weight.grad[3] = snapshot(optimizer), poison
    with pytest.warns(RuntimeWarning, match="not finite") as warned:
        optimizer.step()
        optimizer.step()
        assert optimizer.skipped_steps == 2
    assert sum("not finite" in str(warning.message) for warning in warned) == 1
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_grad_scaler_with_overflows_and_a_changing_scale(backend, accumulate, fused):
    settings = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "max_grad_norm": 3.0, "accumulate": accumulate}
    weight, twin = (randn(40).to(backend).requires_grad_() for _ in range(2))
    optimizer, unscaled = optim.SGD([weight], fused=fused, **settings), optim.SGD([twin], **settings)
    scaler = torch.amp.GradScaler(backend, init_scale=1024, growth_interval=1)
    for step in range(6):
        gradient, overflows = randn(40, seed=step).to(backend), step in (0, 2)
        optimizer.zero_grad()
        scaler.scale((weight * gradient).sum() * (float("inf") if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        if not overflows:
            twin.grad = gradient
            unscaled.step()
    torch.testing.assert_close(weight, twin)
    torch.testing.assert_close(optimizer.grad_norm, unscaled.grad_norm)
    assert optimizer.skipped_steps == (2 if fused else 0)


def test_a_tensor_rate_is_read_on_every_step(backend):
    weight, rate = torch.zeros(3, device=backend), torch.tensor(1.0, device=backend)
    optimizer, weight.grad = optim.SGD([weight], lr=rate), torch.ones_like(weight)
    optimizer.step()
    rate.fill_(0.25)
    optimizer.step()
    assert weight.tolist() == [-1.25] * 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_survives_a_step_of_zero(backend, dtype):
    values = torch.arange(-(2**15), 2**15, 1 if backend == "cuda" else 3).short().view(dtype)
    values = values[~((values.abs() < torch.finfo(torch.float32).tiny) & (values != 0))].to(backend)
    weight = values.clone()
    weight.grad = torch.zeros_like(weight)
    optim.SGD([weight], lr=0.1).step()
    assert_identical(weight, values)


@pytest.mark.parametrize("other", ["array", "triton"])
def test_back_ends_round_with_the_same_noise(use_backend, other):
    codes = []
    for name in ("cpu", other):
        weight = randn(2, 4, 8, 16).to(use_backend(name), torch.bfloat16, memory_format=torch.channels_last)
        optimizer = optim.Adam([weight], state_dtype="int8")
        run(optimizer, 1)
        codes.append(torch.stack([x.cpu().int() for x in optimizer.state[weight].values() if x.itemsize == 1]))
    assert (codes[0] == codes[1]).float().mean() > 0.99


@pytest.mark.parametrize(
    "name", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("triton", marks=pytest.mark.gpu)]
)
def test_more_than_two_to_the_31_elements(use_backend, name):
    weight = torch.zeros(2**31 + 1031, dtype=torch.bfloat16, device=use_backend(name))
    weight.grad = torch.ones_like(weight)
    optim.SGD([weight], lr=0.5, state_dtype="int8").step()
    assert [end.item() for end in weight.aminmax()] == [-0.5, -0.5]
