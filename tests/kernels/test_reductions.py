"""Rules that take norms and means, on every back end, against their float64 recurrences."""

import copy
import tracemalloc

import numpy as np
import pytest
import torch
from reducing import ANCHORED, CASES, FACTORED, SHAPES, expected_run, numbers
from support import as_float64, assert_identical, drift, parameters, randn, run, snapshot, true_weight

import steprule.numpy
import steprule.torch as optim
from steprule import Rule, Slot, TraceError, mean, norm, total
from steprule.backends.cpu import threads
from steprule.backends.cpu.launcher import CpuLauncher

every_rule = pytest.mark.parametrize("name", CASES)


def build(name, weights, **options):
    rule, settings, _ = CASES[name]
    return optim.from_rule(rule)(weights, **settings, **options)


def follow(name, weights, steps=3, **options):
    """The largest distance of a weight from its recurrence, as a share of the distance that it travelled."""
    starts = [as_float64(weight) for weight in weights]
    optimizer, references = build(name, weights, **options), [CASES[name][2](start) for start in starts]
    for step in range(steps):
        for weight, reference in zip(run(optimizer, 1, step + 1), references, strict=True):
            reference.step(as_float64(weight.grad))
    results = zip(weights, references, starts, strict=True)
    return max(drift(true_weight(optimizer, weight), reference.p, start) for weight, reference, start in results)


@every_rule
@pytest.mark.parametrize(("dtype", "allowed"), [(torch.float64, 1e-11), (torch.float32, 1e-4)], ids=str)
def test_tensors_of_every_rank(backend, name, dtype, allowed):
    assert (
        follow(name, [randn(*shape, dtype=dtype).to(backend) for shape in [*SHAPES, (33, 70), (3, 5, 1, 1)]]) < allowed
    )


@every_rule
@pytest.mark.exhaustive
def test_totals_that_cross_chunks(backend, name):
    # Long rows, long columns, and a stack whose matrices begin just before the end of a chunk.
    shapes = [(2, 17000), (2500, 7), (3, 127, 129), (3, 45, 96), (2, 300, 33)]
    assert follow(name, [randn(*shape, dtype=torch.float64).to(backend) for shape in shapes], steps=2) < 1e-11


LAYOUTS = {
    "transposed": lambda: randn(40, 6).t(),
    "channels last": lambda: randn(3, 5, 2, 4).contiguous(memory_format=torch.channels_last),
    "pointwise kernel": lambda: randn(3, 5, 1, 1).transpose(0, 1),
    "permuted": lambda: randn(4, 3, 5).permute(2, 0, 1),
    "long runs": lambda: randn(5, 100)[:, :64],
    "every other": lambda: randn(6, 10)[:, ::2],
    "transposed with gaps": lambda: randn(6, 6).t()[:2],
}


@every_rule
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout(backend, name, layout):
    assert follow(name, [LAYOUTS[layout]().to(backend)]) < 1e-4


@every_rule
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "allowed"),
    [(torch.bfloat16, None, 1e-4), (torch.float16, "bfloat16", 0.01), (torch.bfloat16, "int8", 0.06)],
    ids=str,
)
def test_every_format_with_blocks_that_cross_rows(backend, name, dtype, state_dtype, allowed):
    weights = [(randn(*shape) / 8).to(backend, dtype) for shape in [(61, 70), (4100,)]]
    assert follow(name, weights, state_dtype=state_dtype) < allowed


@every_rule
def test_with_clipping_accumulation_a_scaler_and_a_missing_gradient(backend, name):
    starts = [numbers(shape, 0) for shape in [(5, 9), (7,)]]
    weights, references = [torch.tensor(x, device=backend) for x in starts], list(map(CASES[name][2], starts))
    optimizer = build(name, weights, max_grad_norm=1.0, accumulate=2, fused=True)
    scaler = torch.amp.GradScaler(backend, init_scale=64)
    for window in range(3):
        batches = [[numbers(start.shape, 10 * window + batch) for start in starts] for batch in range(2)]
        present = weights[:1] if window == 1 else weights
        for grads in (batches[0], [np.full(start.shape, np.inf) for start in starts], batches[1]):
            optimizer.zero_grad()
            for weight, grad in zip(present, grads, strict=False):
                weight.grad = scaler.scale(torch.tensor(grad, device=backend))
            scaler.step(optimizer), scaler.update()
        means = [(first + second) / 2 for first, second in zip(*batches, strict=True)][: len(present)]
        length = np.sqrt(sum(np.sum(grad**2) for grad in means))
        for reference, grad in zip(references, means, strict=False):
            reference.step(grad / (length + 1e-6))
    for weight, reference in zip(weights, references, strict=True):
        np.testing.assert_allclose(as_float64(weight), reference.p, atol=1e-12)


@every_rule
@pytest.mark.filterwarnings("ignore:The gradient norm")
def test_a_skipped_step_leaves_no_trace(backend, name):
    optimizer = build(name, [randn(5, 9).to(backend)], max_grad_norm=1.0)
    (weight,) = run(optimizer, 1)
    before, weight.grad[0, 0] = snapshot(optimizer), torch.nan
    optimizer.step()
    assert_identical(snapshot(optimizer), before)


@pytest.mark.parametrize("over", [None, "rows", "columns"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e30), (torch.float64, 1e250)], ids=str)
def test_a_norm_overflows_only_if_it_is_itself_too_large(backend, dtype, size, over):
    weight, grad = torch.zeros(6, 50, dtype=dtype, device=backend), randn(6, 50, dtype=dtype).to(backend)
    weight.grad = grad * size
    optim.from_rule(Rule("Unit", lambda g, h: h.lr * g / norm(g, over)))([weight], lr=1.0).step()
    torch.testing.assert_close(weight, -grad / grad.norm(dim={"rows": 1, "columns": 0}.get(over), keepdim=True))


@pytest.mark.parametrize("size", [1e30, 1e250])
def test_clipping_takes_any_finite_norm(backend, size):
    weights = [torch.zeros(4, dtype=dtype, device=backend) for dtype in (torch.float32, torch.float64)]
    weights[0].grad, weights[1].grad = torch.full_like(weights[0], 1e30), torch.full_like(weights[1], size)
    optimizer = optim.SGD(weights, lr=1.0, max_grad_norm=1.0)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(2 * np.hypot(1e30, size))
    assert torch.cat(weights).norm().item() == pytest.approx(1.0)


@every_rule
def test_totals_do_not_depend_on_the_number_of_threads(name, monkeypatch):
    monkeypatch.setattr(threads, "_STALL_SECONDS", float("inf"))
    results = []
    for serial_until in (float("inf"), 0.0):
        monkeypatch.setattr(threads._pool, "serial_until", serial_until)
        results.append(run(build(name, [randn(3000, 50), randn(9, 20000)]), 3))
    assert_identical(*results)


@every_rule
def test_an_empty_tensor_is_left_alone(backend, name):
    beside_empty, alone = (
        run(build(name, [randn(*shape).to(backend) for shape in shapes]), 2)[0]
        for shapes in ([(5, 9), (0, 4), (4, 0), (0,)], [(5, 9)])
    )
    assert_identical(beside_empty, alone)


@every_rule
@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_a_checkpoint_resumes_bit_for_bit(name, state_dtype):
    source = build(name, [randn(*shape, dtype=torch.bfloat16) for shape in [(4, 128), (9,)]], state_dtype=state_dtype)
    run(source, 3)
    target = build(name, [weight.clone() for weight in parameters(source)])
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    run(source, 3, 3), run(target, 3, 3)
    assert_identical(snapshot(target), snapshot(source))


def test_slots_have_the_shapes_of_their_kinds_and_a_copy_is_never_compact():
    weights = [randn(2, 3, 128, dtype=torch.bfloat16), randn(5)]
    factored, anchored = (build(name, weights, state_dtype="int8") for name in ("Factored", "Anchored"))
    first = weights[0].float()
    run(anchored, 1), run(factored, 1)
    shapes = [{key: tuple(value.shape) for key, value in factored.state[weight].items()} for weight in weights]
    assert shapes[0].items() >= {"rows": (2, 3, 1), "columns": (2, 1, 128)}.items() and "squares" not in shapes[0]
    assert shapes[1] == {"step": (), "squares": (5,)}
    assert_identical(anchored.state[weights[0]]["first"], first)
    assert anchored.state[weights[0]]["size"] != anchored.state[weights[1]]["size"]


def test_row_state_follows_a_weight_into_another_layout():
    moved, stayed = (build("Factored", [randn(3, 5, 2, 4, dtype=torch.float64)]) for _ in range(2))
    (weight,), _ = run(moved, 2), run(stayed, 2)
    weight.data = weight.data.contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(run(moved, 2, 2), run(stayed, 2, 2), rtol=0, atol=1e-13)


@every_rule
def test_numpy(name):
    starts, grads, expected = expected_run(name)
    optimizer = steprule.numpy.from_rule(CASES[name][0])(starts, **CASES[name][1])
    for step in grads:
        optimizer.step(step)
    for weight, last in zip(starts, expected, strict=True):
        np.testing.assert_allclose(weight, last, atol=1e-13)


@every_rule
@pytest.mark.parametrize("shape", [(1024, 1024), (1024, 1024, 1, 1)], ids=str)
def test_a_step_makes_no_temporary_of_a_parameters_size(name, shape):
    weights = np.ones(shape, np.float32)
    optimizer, grads = steprule.numpy.from_rule(CASES[name][0])([weights], lr=0.1), [np.ones_like(weights)]
    optimizer.step(grads)
    tracemalloc.start()
    optimizer.step(grads)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (entry,) = optimizer._engine.plan.entries
    assert peak < 20_000 and sum(array.nbytes for array in entry.scratch.values()) < weights.nbytes / 50


def test_lamb_takes_two_passes_of_which_only_the_last_writes(monkeypatch):
    passes, original = [], CpuLauncher.run
    monkeypatch.setattr(CpuLauncher, "run", lambda *args: passes.append(args[1]) or original(*args))
    run(optim.Lamb([randn(9), randn(4, 3)]), 1)
    assert [(len(each.loads), len(each.stores), len(each.counters)) for each in passes] == [(4, 0, 0), (4, 3, 1)]


@every_rule
def test_autograd_can_follow_the_step(name):
    def after_two_steps(start, gradient):
        weight = start.clone()
        optimizer = build(name, [weight], differentiable=True)
        for factor in (1, 2):
            weight.grad = gradient * factor + 1
            optimizer.step()
        return weight

    inputs = [randn(2, 3, seed=seed, dtype=torch.float64).requires_grad_() for seed in range(2)]
    assert torch.autograd.gradcheck(after_two_steps, inputs)


def test_a_complex_weight_has_a_norm_but_no_rows():
    weight = randn(4, 3, dtype=torch.complex128)
    pairs = torch.view_as_real(weight).clone()
    run(optim.Lamb([weight]), 1)
    pairs.grad = torch.view_as_real(weight.grad)
    optim.Lamb([pairs]).step()
    assert_identical(torch.view_as_real(weight), pairs)
    with pytest.raises(ValueError, match=r"complex.*rows or columns"):
        optim.from_rule(FACTORED)([weight]).step()


def test_lazy_rows_are_refused_with_the_reason():
    weight = torch.zeros(4, 2)
    weight.grad = torch.eye(4, 2).to_sparse()
    with pytest.raises(ValueError, match="Lamb needs the whole tensor"):
        optim.Lamb([weight], lazy=True).step()
    assert not weight.any()


def test_a_rule_owns_the_ranges_of_its_settings():
    optimizer = optim.from_rule(ANCHORED)([randn(3)], alpha=5)
    with pytest.raises(ValueError, match=r"Invalid alpha value: 0\.5"):
        optim.from_rule(ANCHORED)([randn(3)], alpha=0.5)
    optimizer.param_groups[0]["alpha"] = 11
    with pytest.raises(ValueError, match="Invalid alpha value: 11"):
        run(optimizer, 1)
    with pytest.raises(ValueError, match="ranges names 'beta'"):
        Rule("Mine", lambda g: g, ranges={"beta": (0, 1)})


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda g, r: (g, mean(g, over="columns")), "row slot 'r' cannot hold a number for each column"),
        (lambda g, r: (total(g, over="row"), r), "over must be 'rows' or 'columns'"),
    ],
)
def test_a_misshapen_reduction(update, message):
    with pytest.raises(TraceError, match=message):
        Rule("Mine", update, state={"r": Slot("r", "row")})
