"""Clipping, accumulation, sparse gradients and stepping in backward."""

import copy
import gc

import pytest
import torch
from support import ELEMENTWISE, NAMES, assert_identical, label, parameters, randn, run, snapshot, stateful

import steprule.torch as optim


def network(bias=True):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8, bias), torch.nn.Tanh(), torch.nn.Linear(8, 2, bias)).double()


def backward(model, batch):
    model(batch).square().mean().backward()


@pytest.mark.parametrize("limit", [0.01, 100.0])
def test_clipping_equals_torchs_two_calls(limit):
    model, twin = network(), network()
    ours = optim.SGD(
        [{"params": layer.parameters()} for layer in model], lr=0.5, max_grad_norm=limit, max_grad_value=0.05
    )
    theirs = torch.optim.SGD(twin.parameters(), lr=0.5)
    assert ours.grad_norm is None
    for each in (model, twin):
        backward(each, randn(6, 4, dtype=torch.float64))
    norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), limit)
    torch.nn.utils.clip_grad_value_(twin.parameters(), 0.05)
    ours.step(), theirs.step()
    torch.testing.assert_close((parameters(ours), ours.grad_norm), (parameters(theirs), norm), rtol=0, atol=1e-14)


@pytest.mark.filterwarnings("ignore:The gradient norm")
def test_a_skipped_first_step_leaves_no_state():
    weight = torch.ones(3, requires_grad=True)
    optimizer, weight.grad = optim.SGD([weight], momentum=0.9, max_grad_norm=1.0), torch.full((3,), torch.nan)
    optimizer.step()
    assert not optimizer.state and weight._version == 0 and optimizer.skipped_steps == 1


@pytest.mark.parametrize("name", NAMES)
def test_accumulation_equals_one_large_batch_and_a_last_short_one(name):
    model, twin, data = network(name != "Muon"), network(name != "Muon"), randn(8, 5, 4, dtype=torch.float64)
    settings = {"weight_decay": 0.1, "max_grad_norm": 0.1, **stateful(name)}
    ours, whole = (
        getattr(optim, name)(model.parameters(), accumulate=3, **settings),
        getattr(optim, name)(twin.parameters(), **settings),
    )
    for optimizer, trained, batches in ((ours, model, data), (whole, twin, data.split(3))):
        for batch in batches:
            optimizer.zero_grad()
            backward(trained, batch)
            optimizer.step()
    ours.flush(), ours.flush(), whole.flush()
    torch.testing.assert_close(parameters(ours), parameters(whole), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:The gradient norm")
def test_a_bad_window_is_dropped_whole():
    optimizer, twin = (optim.Adam([randn(3)], accumulate=2, max_grad_norm=1.0) for _ in range(2))
    parameters(optimizer)[0].grad = torch.full((3,), torch.inf)
    optimizer.step(), optimizer.step()
    assert_identical(run(optimizer, 4), run(twin, 4))


def embed(table, step):
    table.zero_grad()
    rows = torch.randint(table.num_embeddings, (6,), generator=torch.Generator().manual_seed(step))
    (table(torch.cat([rows, rows[:2]])) - 1).square().sum().backward()
    return rows


def tables(width=4, dtype=torch.float64):
    return [
        torch.nn.Embedding.from_pretrained(randn(20, width, dtype=dtype), False, sparse=flag) for flag in (True, False)
    ]


@pytest.mark.parametrize("name", NAMES)
def test_sparse_gradients_equal_dense_ones(name):
    results = []
    for table in tables():
        optimizer = getattr(optim, name)(
            table.parameters(), weight_decay=0.1, max_grad_norm=1.0, accumulate=2, **stateful(name)
        )
        for step in range(8):
            embed(table, step)
            optimizer.step()
        results.append(snapshot(optimizer))
    torch.testing.assert_close(*results)


def test_lazy_adam_equals_sparse_adam(backend):
    ours, theirs = tables()[0].to(backend), tables()[0]
    optimizers = (
        optim.Adam(ours.parameters(), 0.1, eps=1e-8, lazy=True, convention="tf1"),
        torch.optim.SparseAdam(theirs.parameters(), 0.1),
    )
    for step in range(8):
        embed(theirs, step)
        ours.weight.grad = theirs.weight.grad.to(backend)
        optimizers[0].step(), optimizers[1].step()
    torch.testing.assert_close(ours.weight.cpu(), theirs.weight)


@pytest.mark.parametrize(("width", "state_dtype"), [(5, None), (5, "int8"), (128, "int8")])
@pytest.mark.parametrize("name", ELEMENTWISE)
@pytest.mark.parametrize("path", ["cpu", "array"])
def test_lazy_touches_only_the_rows_present(use_backend, path, name, width, state_dtype):
    use_backend(path)
    table = tables(width, torch.float32)[0]
    optimizer = getattr(optim, name)(
        table.parameters(),
        0.1,
        weight_decay=0.1,
        lazy=True,
        max_grad_norm=5.0,
        state_dtype=state_dtype,
        **stateful(name),
    )
    for step in range(3):
        arrays = [table.weight, *(value for value in optimizer.state[table.weight].values() if value.ndim)]
        before, present = [array.clone() for array in arrays], embed(table, step)
        optimizer.step()
        changed = torch.stack([(array != old).any(1) for array, old in zip(arrays, before, strict=True)]).any(0)
        assert changed.nonzero().flatten().tolist() == present.unique().tolist()
        assert optimizer.grad_norm.item() == pytest.approx(table.weight.grad.to_dense().norm().item())


def test_lazy_with_no_rows_a_dense_gradient_and_a_row_that_does_not_exist():
    weight = torch.zeros(4, 2)
    optimizer = optim.SGD([weight], lr=1.0, lazy=True)
    for gradient in (torch.zeros(4, 2).to_sparse(1), torch.ones(4, 2), None, torch.eye(4, 2).to_sparse()):
        weight.grad = gradient
        optimizer.step()
    weight.grad = torch.sparse_coo_tensor([[9]], torch.ones(1, 2), (4, 2), check_invariants=False)
    with pytest.raises(ValueError, match="row that does not exist"):
        optimizer.step()
    assert_identical(weight, -1 - torch.eye(4, 2))


@pytest.mark.parametrize("name", ["NAdam", "Muon"])
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_step_in_backward_equals_the_ordinary_loop_and_frees_gradients(state_dtype, name):
    results = []
    for in_backward in (True, False):
        model = network()
        model[0].bias.requires_grad_(False)
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.1}]
        if name == "Muon":
            groups = optim.muon_groups(model, lr=0.1)
        optimizer = getattr(optim, name)(groups, step_in_backward=in_backward, state_dtype=state_dtype)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            model[0].bias.requires_grad_(step > 1)
            optimizer.zero_grad()
            backward(model, randn(6, 4, seed=step, dtype=torch.float64))
            assert all(param.grad is None for param in model.parameters()) == in_backward
            optimizer.step(), scheduler.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        results.append(snapshot(optimizer))
    assert_identical(*results)


def test_step_in_backward_belongs_to_the_newest_optimizer_and_ends_with_it():
    weight = torch.zeros(1, requires_grad=True)
    optimizers = [optim.SGD([weight], lr=rate, step_in_backward=True) for rate in (1.0, 2.0)]
    weight.sum().backward()
    optimizers.clear()
    gc.collect()
    weight.sum().backward()
    assert (weight.item(), weight.grad.item()) == (-2, 1)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"step_in_backward": True, "max_grad_norm": 1.0}, "needs every gradient"),
        ({"step_in_backward": True, "accumulate": 2}, "memory that it saves"),
        ({"step_in_backward": True, "differentiable": True}, "being differentiated"),
        ({"lazy": True, "accumulate": 2}, "is dense"),
    ],
    ids=label,
)
def test_what_cannot_work_is_refused_with_the_reason(settings, reason):
    with pytest.raises(ValueError, match=reason):
        optim.Adam([randn(3)], **settings)


def test_lazy_can_be_switched_off_while_there_is_no_gradient():
    weight = torch.ones(4, 2)
    optimizer, weight.grad = optim.SGD([weight], lr=0.5, weight_decay=1.0, lazy=True), torch.zeros(4, 2).to_sparse(1)
    optimizer.step()
    optimizer.param_groups[0]["lazy"] = False
    for gradient in (None, torch.zeros(4, 2).to_sparse(1), torch.zeros(4, 2)):
        weight.grad = gradient
        optimizer.step()
    assert_identical(weight, torch.full((4, 2), 0.25))


@pytest.mark.parametrize("lazy", [False, True])
def test_a_sparse_gradient_of_one_element(lazy):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    table(torch.tensor([1])).sum().backward()
    optim.SGD(table.parameters(), lr=0.5, lazy=lazy).step()
    assert table.weight.flatten().tolist() == [0, -0.5, 0]


def test_explain_says_that_a_frozen_weight_has_no_state():
    model = torch.nn.Linear(4, 2)
    model.bias.requires_grad_(False)
    _, trained, frozen = optim.AdamW(model.parameters()).explain().splitlines()
    assert "8 elements" in trained and "float32 state" in trained
    assert frozen.endswith("2 elements: frozen, with no state")
