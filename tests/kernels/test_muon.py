"""Muon on every back end, against its float64 recurrence and against torch's."""

import copy
import inspect
import re

import numpy as np
import pytest
import torch
from recurrences import Recurrence, orthogonalized
from support import as_float64, assert_identical, drift, label, parameters, randn, run, snapshot, true_weight

import steprule.numpy
import steprule.torch as optim
from steprule.engine.planning import stacks
from steprule.torch import library

# Wide and tall ones of one family, two alike, a square, one that is nearly square, and the smallest.
SHAPES = [(8, 40), (40, 8), (8, 40), (8, 24), (12, 12), (12, 14), (1, 5), (1, 1)]


@pytest.fixture(params=[False, True], ids=["float32", "bfloat16"])
def bfloat16_hardware(request, monkeypatch):
    monkeypatch.setattr(library, "_cpu_has_bfloat16", lambda: request.param)
    return request.param


def recurrence(start, **settings):
    return Recurrence("Muon", start, lr=0.01, **settings)


def follow(weights, steps=3, state_dtype=None, **settings):
    starts = [as_float64(weight) for weight in weights]
    optimizer = optim.Muon(weights, lr=0.01, state_dtype=state_dtype, **settings)
    references = [recurrence(start, **settings) for start in starts]
    for step in range(steps):
        for weight, reference in zip(run(optimizer, 1, step + 1), references, strict=True):
            reference.step(as_float64(weight.grad))
    results = zip(weights, references, starts, strict=True)
    return max(drift(true_weight(optimizer, weight), reference.p, start) for weight, reference, start in results)


@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "ns_steps": 7, "adjust_lr_fn": "match_rms_adamw"}, {"ns_steps": 0}], ids=label
)
def test_float64(backend, settings):
    assert follow([randn(*shape, dtype=torch.float64).to(backend) for shape in SHAPES], **settings) < 1e-10


def test_float32_and_any_layout(backend, bfloat16_hardware):
    weights = [randn(8, 40), randn(40, 8).t(), randn(8, 80)[:, :40], randn(8, 80)[:, ::2], randn(12, 12).t()]
    allowed = 0.05 if bfloat16_hardware or backend == "cuda" else 1e-4
    assert follow([weight.to(backend) for weight in weights]) < allowed


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.bfloat16, None), (torch.float16, "bfloat16"), (torch.bfloat16, "int8")], ids=str
)
def test_every_format_follows_the_recurrence_and_resumes_bit_for_bit(backend, dtype, state_dtype):
    assert follow([(randn(16, 128) / 8).to(backend, dtype)], state_dtype=state_dtype) < 0.08
    source = optim.Muon([randn(4, 128).to(backend, dtype)], state_dtype=state_dtype)
    run(source, 2)
    target = optim.Muon([weight.clone() for weight in parameters(source)])
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    run(source, 2, 2), run(target, 2, 2)
    assert_identical(snapshot(target), snapshot(source))


@pytest.mark.parametrize("power", [0, 1, 2])
@pytest.mark.parametrize("shape", [(8, 768), (64, 256), (384, 128), (96, 96)], ids=str)
def test_it_is_about_as_near_to_float64_as_torchs(bfloat16_hardware, shape, power):
    distances = {optim: 0.0, torch.optim: 0.0}
    for seed in range(3):
        left, _, right = torch.linalg.svd(randn(*shape, seed=seed), full_matrices=False)
        grad = left * torch.arange(1.0, min(shape) + 1) ** -power @ right
        exact = orthogonalized(as_float64(grad / grad.norm())) * max(1, shape[0] / shape[1]) ** 0.5
        for module in distances:
            weight = torch.zeros(shape)
            weight.grad = grad
            module.Muon([weight], lr=1.0).step()
            distances[module] += np.linalg.norm(as_float64(-weight) - exact)
    assert distances[optim] < 2.5 * distances[torch.optim]


@pytest.mark.parametrize("modules", [(optim, torch.optim), (torch.optim, optim)], ids=["to torch", "from torch"])
def test_checkpoints_go_both_ways(modules):
    source = modules[0].Muon([randn(8, 40)], lr=0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    run(source, 3)
    target, start = modules[1].Muon([parameters(source)[0].clone()]), as_float64(parameters(source)[0])
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert drift(run(target, 3, 3)[0], as_float64(run(source, 3, 3)[0]), start) < 0.05
    torch.testing.assert_close(target.state_dict()["state"], source.state_dict()["state"])


def test_torchs_signature_and_errors():
    ours, theirs = (inspect.signature(module.Muon).parameters.values() for module in (optim, torch.optim))
    assert [(each.name, each.default) for each in ours][: len(theirs)] == [(each.name, each.default) for each in theirs]
    assert isinstance(optim.Muon([randn(2, 2)]), torch.optim.Muon)
    for weight, settings in [(randn(3), {}), (randn(2, 2), {"adjust_lr_fn": "other"})]:
        with pytest.raises(ValueError) as expected:
            torch.optim.Muon([weight], **settings)
        with pytest.raises(ValueError, match=re.escape(str(expected.value))):
            optim.Muon([weight], **settings)
    for settings in ({"ns_steps": 100}, {"ns_steps": 2.5}, {"ns_coefficients": (1, 2)}, {"momentum": -1}):
        with pytest.raises(ValueError):
            optim.Muon([randn(2, 2)], **settings)


@pytest.mark.parametrize("edit", [{"ns_steps": 100}, {"adjust_lr_fn": "other"}], ids=label)
def test_a_bad_switch_is_refused_in_a_group_too(edit):
    optimizer = optim.Muon([randn(2, 3)])
    optimizer.param_groups[0].update(edit)
    with pytest.raises(ValueError, match=r"steps|not supported"):
        run(optimizer, 1)


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e30])
def test_gradients_of_any_size(size):
    weight, reference = torch.zeros(8, 40), recurrence(np.zeros((8, 40)))
    weight.grad = randn(8, 40) * size
    optim.Muon([weight], lr=0.01).step()
    reference.step(as_float64(weight.grad))
    np.testing.assert_allclose(weight, reference.p, atol=0.1 * np.abs(reference.p).max())


def test_a_matrix_is_not_touched_by_its_neighbours_in_the_stack():
    weights = [randn(8, 40, seed=seed) for seed in range(3)]
    alone, optimizer = weights[0].clone(), optim.Muon([*weights, torch.zeros(0, 4)])
    run(optimizer, 1)
    before, weights[1].grad = weights[1].clone(), None
    weights[2].grad.fill_(torch.nan)
    optimizer.step()
    twin = optim.Muon([alone])
    run(twin, 1), twin.step()
    torch.testing.assert_close(weights[:2], [alone, before], rtol=0, atol=1e-4)


def test_stacks_are_bounded_and_share_their_memory(monkeypatch):
    monkeypatch.setattr(stacks, "_ELEMENTS_ON_A_CPU", 4 * 320)
    weights = [randn(8, 40, dtype=torch.float64) for _ in range(20)]
    assert follow(weights) < 1e-10
    optimizer = optim.Muon(weights)
    run(optimizer, 1)
    storages = [entry.scratch["matrix"].untyped_storage() for entry in optimizer._engine.plan.entries]
    assert {(storage.data_ptr(), storage.nbytes()) for storage in storages} == {(storages[0].data_ptr(), 4 * 320 * 8)}


def test_one_huge_matrix_does_not_keep_the_others_apart(monkeypatch):
    monkeypatch.setattr(stacks, "_ELEMENTS_ON_A_CPU", 10 * 320)
    optimizer = optim.Muon([*(randn(8, 40) for _ in range(20)), randn(8, 4000)])
    run(optimizer, 1)
    assert [len(batch.entries) for batch in optimizer._engine.plan.batches] == [10, 10, 1]


def test_with_clipping_and_accumulation(backend):
    weight = randn(8, 40, dtype=torch.float64).to(backend)
    optimizer, reference = (
        optim.Muon([weight], lr=0.01, max_grad_norm=1.0, accumulate=2),
        recurrence(as_float64(weight)),
    )
    for window in range(2):
        mean = sum(as_float64(run(optimizer, 1, 2 * window + batch)[0].grad) for batch in range(2)) / 2
        reference.step(mean / (np.linalg.norm(mean) + 1e-6))
    np.testing.assert_allclose(as_float64(weight), reference.p, atol=1e-12)


@pytest.mark.parametrize(("dtype", "allowed"), [("float64", 1e-12), ("float32", 1e-6)])
def test_numpy(dtype, allowed):
    weights = [as_float64(randn(*shape)).astype(dtype) for shape in SHAPES]
    optimizer, references = steprule.numpy.Muon(weights, lr=0.01), list(map(recurrence, weights))
    for step in range(3):
        grads = [as_float64(randn(*shape, seed=step + 1)) for shape in SHAPES]
        optimizer.step(grads)
        for reference, grad in zip(references, grads, strict=True):
            reference.step(grad)
    for weight, reference in zip(weights, references, strict=True):
        np.testing.assert_allclose(weight, reference.p, atol=allowed)


@pytest.mark.parametrize(
    ("weight", "settings", "reason"),
    [
        (randn(2, 3), {"lazy": True}, "whole tensor"),
        (randn(2, 3), {"differentiable": True}, "matrix products"),
        (randn(2, 3, dtype=torch.complex64), {}, "complex"),
    ],
)
def test_what_cannot_work_is_refused(weight, settings, reason):
    with pytest.raises(ValueError, match=reason):
        run(optim.Muon([weight], **settings), 1)


DEFAULT, CUBIC = (3.4445, -4.775, 2.0315), (1.5, -0.5, 0.0)


def first_updates(grads, **settings):
    weights = [torch.zeros_like(grad) for grad in grads]
    for weight, grad in zip(weights, grads, strict=True):
        weight.grad = grad
    optim.Muon(weights, **{"lr": 1.0, "adjust_lr_fn": "off", **settings}).step()
    return weights


def low_rank_gradients():
    """A few strong directions beside weak ones, in rows of unlike sizes. And those of a network on small batches."""
    grads = []
    for seed, (rows, columns) in enumerate([(2, 16), (8, 64), (32, 64), (256, 64), (24, 24)] * 12):
        sizes = torch.tensor([1, 1, 0.3, 0.1, 0.03, 0.01])[seed % 3 :]
        left = randn(rows, len(sizes), seed=seed) * randn(rows, 1, seed=seed + 1) ** (seed % 4)
        grads.append(left * sizes @ randn(len(sizes), columns, seed=seed) + seed % 2 * 0.05 * randn(rows, columns))
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(96, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    for batch in (1, 2, 5, 32):
        loss = network(torch.rand(batch, 96)).logsumexp(1).sum()
        grads += torch.autograd.grad(loss, [network[0].weight, network[2].weight])
    return grads


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 5, 6, 8, 10, 99])
@pytest.mark.parametrize(("coefficients", "exact"), [(DEFAULT, 1.2024), (CUBIC, 1.0)], ids=["default", "cubic"])
def test_no_singular_value_runs_away(bfloat16_hardware, coefficients, exact, steps):
    updates = first_updates(low_rank_gradients(), ns_steps=steps, ns_coefficients=coefficients)
    assert max(torch.linalg.matrix_norm(update, 2) for update in updates) < 1.03 * exact


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [3, 5, 8, 99])
def test_none_runs_away_in_a_gpus_products(steps):
    large = [
        randn(512, rank, seed=1) @ randn(rank, 4096) + noise * randn(512, 4096) for rank in (1, 4) for noise in (0, 0.1)
    ]
    updates = first_updates([grad.cuda() for grad in (*low_rank_gradients(), *large)], ns_steps=steps)
    assert max(torch.linalg.matrix_norm(update.cpu(), 2) for update in updates) < 1.03 * 1.2024


@pytest.mark.parametrize("coefficients", [CUBIC, (1.2, 0.0, -0.2), (0.0, 3.0, -2.0), (1.0, 0.0, 0.0)], ids=str)
def test_a_coefficient_may_be_zero(bfloat16_hardware, coefficients):
    grads = [randn(64, 64), randn(32, 128)]
    for grad, update in zip(grads, first_updates(grads, ns_steps=3, ns_coefficients=coefficients), strict=True):
        left, values, right = torch.linalg.svd(grad.double() / grad.norm(), full_matrices=False)
        for _ in range(3):
            values = sum(each * values**power for each, power in zip(coefficients, (1, 3, 5), strict=True))
        assert drift(-update, as_float64(left * values @ right), 0) < 0.15


@pytest.mark.parametrize("shape", [(4, 16), (16, 4)], ids=str)
def test_spectral_unclamped_scales_by_the_root_of_rows_over_columns(shape):
    plain, scaled = (first_updates([randn(*shape)], adjust_lr_fn=name)[0] for name in ("off", "spectral_unclamped"))
    torch.testing.assert_close(scaled, plain * (shape[0] / shape[1]) ** 0.5)
