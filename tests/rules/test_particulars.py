"""What single optimizers need beyond the shared tables."""

import copy

import pytest
import torch
from support import NAMES, assert_identical, randn, run

import steprule.torch as optim


def test_sparse_adam_follows_torch_and_its_checkpoints_go_both_ways():
    def train(optimizer, steps):
        weight = optimizer.param_groups[0]["params"][0]
        for step in steps:
            rows = torch.tensor([step % 7, 3 * step % 7, 2])
            optimizer.zero_grad()
            torch.nn.functional.embedding(rows, weight, sparse=True).square().sum().backward()
            optimizer.step()
        return weight

    ours, theirs = (
        module.SparseAdam([randn(9, 4, dtype=torch.float64).requires_grad_()], 0.1, eps=1e-3)
        for module in (optim, torch.optim)
    )
    torch.testing.assert_close(train(ours, range(20)), train(theirs, range(20)), rtol=0, atol=1e-12)
    saved = copy.deepcopy((theirs.state_dict(), ours.state_dict()))
    ours.load_state_dict(saved[0]), theirs.load_state_dict(saved[1])
    torch.testing.assert_close(train(ours, range(5)), train(theirs, range(5)), rtol=0, atol=1e-12)


def test_sparse_adam_refuses_what_torchs_does():
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        run(optim.SparseAdam([randn(3)]), 1)
    with pytest.raises(ValueError, match=r"Complex params at indices \[\[0, 1\]\]"):
        optim.SparseAdam([randn(3), randn(3, dtype=torch.complex64)])


@pytest.mark.parametrize(("dtype", "state_dtype"), [(torch.bfloat16, None), (torch.float32, "int8")], ids=str)
def test_adafactors_default_epsilon_is_float32s_in_any_format(backend, dtype, state_dtype):
    start = randn(8, 16, dtype=dtype)
    weights = start.to(backend, copy=True), start.float().clone()
    optimizers = optim.Adafactor(weights[:1], state_dtype=state_dtype), torch.optim.Adafactor(weights[1:])
    for step in range(20):
        # Rows on both sides of the floor, and one of zeros.
        grad = (randn(8, 16, seed=step + 1) * torch.tensor([0, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-4])[:, None]).to(
            dtype
        )
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = grad.to(weight)
            optimizer.step()
    torch.testing.assert_close(weights[0].cpu(), weights[1].to(dtype))


def test_adafactors_epsilon_can_be_set_and_unset_between_steps():
    optimizers = [module.Adafactor([randn(4, 5)]) for module in (optim, torch.optim)]
    for step, eps in enumerate([None, 3.0, None]):
        for optimizer in optimizers:
            optimizer.param_groups[0]["eps"] = (eps, 1e-3)
        torch.testing.assert_close(*(run(optimizer, 1, step) for optimizer in optimizers))


def test_rprop_starts_a_late_parameter_at_the_present_rate():
    early, late = torch.zeros(1), torch.zeros(1)
    optimizer = optim.Rprop([early, late], 1.0)
    early.grad = torch.ones(1)
    optimizer.step()
    optimizer.param_groups[0]["lr"], late.grad = 0.25, torch.ones(1)
    optimizer.step()
    assert late.item() == -0.25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_ftrl_gives_exact_zeros_and_stands_still_at_a_rate_of_zero(backend, dtype):
    weight = (randn(200, dtype=dtype) / 100).to(backend)
    optimizer = optim.Ftrl([weight], 0.1, l1_regularization_strength=2.0)
    run(optimizer, 5)
    inside = optimizer.state[weight]["linear"].abs() <= 2
    assert 0 < inside.sum() < 200 and torch.equal(weight == 0, inside)
    before, optimizer.param_groups[0]["lr"] = weight.clone(), 0.0
    assert_identical(run(optimizer, 1), [before])


@pytest.mark.parametrize("name", ["Rprop", "ASGD", "Ftrl"])
def test_state_that_cannot_bear_rounding_is_never_compacted(name):
    plain, compact = (getattr(optim, name)([randn(4, 128)], state_dtype=dtype) for dtype in (None, "int8"))
    assert_identical(run(compact, 5), run(plain, 5))


@pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("name", ["RAdam", "Adadelta", "Lion", "ScheduleFreeAdamW"])
def test_compact_state_travels_as_far_as_plain_state(name, state_dtype):
    weights = [torch.zeros(8, 128) for _ in range(2)]
    optimizers = [getattr(optim, name)([w], state_dtype=d) for w, d in zip(weights, (None, state_dtype), strict=True)]
    for step in range(600):
        weights[0].grad = weights[1].grad = (0.3 + randn(8, 128, seed=step)) * torch.logspace(-2, 0, 128)
        optimizers[0].step(), optimizers[1].step()
    assert (weights[1].mean() / weights[0].mean()).item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("dtype", "state_dtype"), [(torch.float32, "bfloat16"), (torch.bfloat16, "int8")], ids=str)
@pytest.mark.parametrize("name", [*NAMES, "SparseAdam"])
def test_each_resumes_bit_for_bit(name, dtype, state_dtype):
    source = getattr(optim, name)([randn(17, 128, dtype=dtype)], state_dtype=state_dtype, lazy=False)
    target = getattr(optim, name)([weight.clone() for weight in run(source, 6)])
    target.load_state_dict(source.state_dict())
    assert_identical(run(target, 2, 6), run(source, 2, 6))
