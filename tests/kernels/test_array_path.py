"""The array path gives the same results however it cuts the work, with few operations and bounded temporaries."""

import gc
import math
import weakref
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from support import NAMES, VARIANTS, assert_identical, label, parameters, randn, run, snapshot, stateful, true_weight
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import steprule.numpy
import steprule.torch as optim
from steprule.backends.arrays import arrangement, eager
from steprule.backends.arrays.library import NUMPY
from steprule.backends.arrays.pieces import Layout
from steprule.torch import library

# The weights' dtype, and the settings that choose a format.
FORMATS = [
    (torch.float32, {}),
    (torch.float32, {"state_dtype": "int8"}),
    (torch.bfloat16, {}),
    (torch.bfloat16, {"state_dtype": "int8"}),
    (torch.bfloat16, {"state_dtype": "bfloat16", "weight_rounding": "stochastic"}),
    (torch.float16, {"state_dtype": "bfloat16"}),
    (torch.float64, {"state_dtype": "int8"}),
]
# Changes to the CPU's `Device`. The last makes it compute as an accelerator does.
CUTS = {
    "spans": {"longest_piece": 1024, "cost_of_a_call": 0},
    "bundles": {"longest_piece": 2**15, "cost_of_a_call": 2**15},
    "accelerator": {"longest_piece": 2048, "cost_of_a_call": 2**15, "avoids_where": False, "_is_cpu": False},
}


class Tagged(torch.Tensor):
    pass


class Operations(TorchDispatchMode):
    """Counts the operations that compute, and notes the most memory that their results held at once."""

    def __init__(self):
        super().__init__()
        self.counts, self.peak, self._held = Counter(), 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given, made = (
            {x.untyped_storage() for x in tree_leaves(some) if isinstance(x, torch.Tensor)}
            for some in ((args, kwargs), result)
        )
        self._held.update({storage: storage.nbytes() for storage in made - given})
        self.peak = max(self.peak, sum(self._held.values()))
        name = function.overloadpacket.__name__
        if not function.is_view and name != "_local_scalar_dense":
            self.counts[name] += 1
        return result


@pytest.fixture
def cut_as(use_backend, monkeypatch):
    def change(name=None):
        use_backend("array")
        for attribute, value in CUTS.get(name, {}).items():
            monkeypatch.setattr(library._device(torch.device("cpu")), attribute, value)

    return change


def mixed_weights(name, dtype):
    """Whole and ragged blocks, other memory orders, gaps, and tensors of one element or none."""
    shapes = [(4200,), (9, 128), (3, 128), (33, 131), (7,), (), (0,)]
    weights = [randn(*shape, seed=at, dtype=dtype) for at, shape in enumerate(shapes)]
    weights.append(randn(6, 16, 7, 7, dtype=dtype).to(memory_format=torch.channels_last))
    weights += [randn(130, 40, dtype=dtype).T, randn(40, 260, dtype=dtype)[:, ::2]]
    return [weight for weight in weights if weight.ndim == 2] if name == "Muon" else weights


def stored(optimizer):
    """A remainder of 16 bits is the last of a float32's, and so is compared as part of its weight."""
    weights = [true_weight(optimizer, weight) for weight in parameters(optimizer)]
    return weights, [x for x in tree_leaves(list(optimizer.state.values())) if x.dtype != torch.int16]


def run_unevenly(optimizer, steps):
    """Each tensor misses other steps, so that their counts differ."""
    for step in range(steps):
        for at, param in enumerate(parameters(optimizer)):
            param.grad = None if (at + step) % 4 == 3 else randn(*param.shape, seed=100 * step + at, dtype=param.dtype)
        optimizer.step()
    return stored(optimizer)


def assert_same_up_to_rounding(actual, expected):
    """A last place may tip a stochastic rounding now and then. Wrong noise, or a wrong block, would change most."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        size = theirs.double().abs().max() if theirs.numel() and theirs.is_floating_point() else 0
        assert ((ours.double() - theirs.double()).abs() > 1e-5 * size).sum() <= 1 + 0.04 * ours.numel()


@pytest.mark.parametrize(("dtype", "storage"), FORMATS, ids=lambda value: label(value) or str(value))
@pytest.mark.parametrize(
    ("name", "cut"), [("AdamW", cut) for cut in CUTS] + list(zip(["NAdam", "SGD", "Lamb"], CUTS, strict=True))
)
def test_every_format_agrees_with_the_kernels(use_backend, cut_as, name, cut, dtype, storage):
    results = []
    for choose in (lambda: use_backend("cpu"), lambda: cut_as(cut)):
        choose()
        results.append(run_unevenly(getattr(optim, name)(mixed_weights(name, dtype), **stateful(name), **storage), 3))
    assert_same_up_to_rounding(*results)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", NAMES)
def test_every_rule_with_clipping_accumulation_and_an_average(use_backend, cut_as, name, cut):
    settings = {"max_grad_norm": 5.0, "accumulate": 2, **stateful(name)}
    settings |= {} if name in ("ScheduleFreeAdamW", "ASGD") else {"ema_decay": 0.5}
    results = []
    for choose in (lambda: use_backend("cpu"), lambda: cut_as(cut)):
        choose()
        optimizer = getattr(optim, name)(mixed_weights(name, torch.float64), **settings)
        run_unevenly(optimizer, 4)
        # The first two sit out a whole window.
        for at, param in enumerate(parameters(optimizer)):
            param.grad = None if at < 2 else torch.ones_like(param)
        optimizer.step(), optimizer.step()
        results.append(snapshot(optimizer))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", ["NAdam", "Rprop", "Lion"])
def test_the_cut_changes_no_code(use_backend, cut_as, name, cut):
    results = []
    for chosen in (None, cut):
        cut_as(chosen)
        optimizer = getattr(optim, name)(
            [randn(rows, 128, dtype=torch.bfloat16) for rows in (40, 3, 1)], state_dtype="int8"
        )
        run(optimizer, 3)
        results.append(snapshot(optimizer))
    assert_identical(*results)


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Tagged), lambda x: TwoTensor(x, x.clone())])
@pytest.mark.parametrize("storage", [{}, {"state_dtype": "int8"}], ids=label)
def test_subclasses_beside_plain_tensors(cut_as, wrap, storage):
    cut_as("spans")
    weights = [wrap(randn(40, 128)), randn(40, 128)]
    optimizer, plain = (optim.NAdam(each, **storage) for each in (weights, [randn(40, 128), randn(40, 128)]))
    for step in range(2):
        expected = run(plain, 1, step)
        weights[0].grad, weights[1].grad = wrap(expected[0].grad), expected[1].grad
        optimizer.step()
    assert_same_up_to_rounding([getattr(weights[0], "a", weights[0]), weights[1]], expected)


@pytest.mark.parametrize("name", ["Adam", "Lamb", "Adafactor"])
def test_numpys_reversed_views_in_pieces(monkeypatch, name):
    monkeypatch.setattr(NUMPY.device_of(np.zeros(1)), "longest_piece", 1024)
    start, results = randn(33, 131).numpy(), []
    for weight in (start.copy(), start[::-1].copy()[::-1]):
        optimizer = getattr(steprule.numpy, name)([weight], state_dtype="int8")
        optimizer.step([randn(33, 131, seed=1).numpy()])
        results.append(weight)
    assert "array path" in optimizer.explain()
    np.testing.assert_allclose(*results, atol=1e-6)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_boxes_cover_any_run_of_elements(order):
    layout = Layout((3, 4, 5), order)
    numbers = np.moveaxis(np.arange(60).reshape([layout.shape[axis] for axis in order]), (0, 1, 2), order)
    for start, stop in combinations(range(61), 2):
        found = [numbers[box].transpose(order).ravel() for box in layout.boxes(start, stop)]
        assert np.concatenate(found).tolist() == list(range(start, stop)) and len(found) <= 5


def counted_step(optimizer):
    run_unevenly(optimizer, 3)
    run(optimizer, 1)
    with Operations() as operations:
        optimizer.step()
    return operations.counts


@pytest.mark.parametrize(("dtype", "storage"), FORMATS[:6], ids=lambda value: label(value) or str(value))
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Lion", "Lamb"])
def test_operations_do_not_grow_with_the_number_of_small_tensors(cut_as, name, dtype, storage):
    cut_as()
    few, many = (
        counted_step(
            getattr(optim, name)([randn(2, 128, dtype=dtype) for _ in range(count)], max_grad_norm=1.0, **storage)
        )
        for count in (4, 24)
    )
    assert few == many


@pytest.mark.parametrize(("dtype", "storage"), FORMATS[:4], ids=lambda value: label(value) or str(value))
@pytest.mark.parametrize("name", ["AdamW", "Rprop", "Lamb", "Adafactor"])
def test_temporaries_are_bounded(cut_as, monkeypatch, name, dtype, storage):
    cut_as()
    monkeypatch.setattr(arrangement, "MOST_BYTES", 2**18)
    weights = [randn(512, 1024, dtype=dtype), randn(300, 1024, dtype=dtype)[:, ::2]]
    optimizer = getattr(optim, name)(weights, max_grad_norm=1.0, ema_decay=0.5, **storage)
    run(optimizer, 1)
    # A new plan makes a new buffer, once the old one has gone.
    optimizer._engine.plan = None
    gc.collect()
    with Operations() as operations:
        optimizer.step()
    assert operations.peak < 1.3 * 2**18


def test_converting_state_takes_bounded_temporaries_and_gives_the_same_codes(monkeypatch):
    monkeypatch.setattr(arrangement, "MOST_BYTES", 2**18)
    results = []
    for largest_whole in (math.inf, 2**12):
        monkeypatch.setattr(eager, "_LARGEST_WHOLE", largest_whole)
        optimizer = optim.Adam([randn(257, 1031)])
        (weight,) = run(optimizer, 1)
        optimizer.param_groups[0]["state_dtype"] = "int8"
        with Operations() as operations:
            optimizer.step()
        results.append(snapshot(optimizer))
    assert operations.peak < sum(x.nbytes for x in optimizer.state[weight].values()) + 1.3 * 2**18
    assert_same_up_to_rounding(*results)


FUSED = {"SGD": "_fused_sgd_", "Adagrad": "_fused_adagrad_", "Adam": "_fused_adam", "AdamW": "_fused_adamw_"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "settings"), [case for case in VARIANTS if case[0] in FUSED], ids=label)
def test_torchs_fused_operation_takes_the_same_steps(use_backend, name, settings, dtype):
    results = []
    for path in ("cpu", "array"):
        use_backend(path)
        optimizer = getattr(optim, name)(mixed_weights(name, dtype), lr=0.1, **settings)
        with Operations() as operations:
            weights = run(optimizer, 3)
        assert all(
            weight.grad.equal(randn(*weight.shape, seed=2000 + at, dtype=dtype)) for at, weight in enumerate(weights)
        )
        results.append(run_unevenly(optimizer, 3))
    assert any(each.startswith(FUSED[name]) for each in operations.counts)
    assert_same_up_to_rounding(*results)


def test_a_float32_step_is_one_fused_operation_whatever_the_counts(cut_as):
    cut_as()
    counts = counted_step(optim.AdamW([randn(size) for size in (1, 5, 300, 2**19, 7)]))
    assert counts["_fused_adamw_"] == 1 and not counts.keys() & {"mul", "add", "copy_"}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Adam", {"convention": "keras"}),
        ("Adam", {"convention": "textbook"}),
        ("Adam", {"convention": "optax", "amsgrad": True}),
        ("Adam", {"eps": 0.0}),
        ("Adam", {"betas": (0.9, 1 - 1e-8)}),
        ("AdamW", {"max_grad_value": 0.5}),
        ("Adagrad", {"convention": "keras"}),
        ("SGD", {"convention": "keras", "momentum": 0.9}),
        ("SGD", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
    ids=str,
)
def test_another_recurrence_is_not_given_to_a_fused_operation(cut_as, name, settings):
    cut_as()
    assert not any("fused" in each for each in counted_step(getattr(optim, name)([randn(9)], lr=0.1, **settings)))


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
@pytest.mark.parametrize(
    "odd",
    [
        lambda x: x.T.contiguous().T,
        lambda x: x[:1].expand_as(x),
        lambda x: torch.complex(x, x).conj().imag,
        torch.Tensor.to_sparse,
    ],
)
def test_a_gradient_may_change_its_layout(use_backend, name, odd):
    results = []
    for plain in (True, False):
        use_backend("array")
        optimizer = getattr(optim, name)([randn(70, 60), randn(3, 2), randn(1, 1)], lr=0.1)
        for weight in run(optimizer, 2):
            weight.grad = odd(weight.grad).to_dense().resolve_neg().contiguous() if plain else odd(weight.grad)
        optimizer.step()
        results.append(run(optimizer, 1, 3))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("which", ["weight", "gradient", "state"])
def test_freed_memory_is_refused_before_a_fused_operation_sees_it(cut_as, which):
    cut_as()
    optimizer = optim.AdamW([randn(300), randn(300)])
    first, second = run(optimizer, 2)
    before = first.clone()
    {"weight": second, "gradient": second.grad, "state": optimizer.state[second]["exp_avg"]}[
        which
    ].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        optimizer.step()
    assert_identical(first, before)


def test_state_with_other_strides_is_noticed(cut_as):
    cut_as()
    optimizer, twin = (optim.AdamW([randn(70, 60)]) for _ in range(2))
    (weight,), _ = run(optimizer, 1), run(twin, 1)
    optimizer.state[weight]["exp_avg"] = optimizer.state[weight]["exp_avg"].T.contiguous().T
    assert_identical(run(optimizer, 1, 1), run(twin, 1, 1))


def test_no_state_or_gradient_is_kept_alive(cut_as):
    cut_as()
    optimizer = optim.NAdam([randn(size) for size in (5, 7, 2**19)])
    weights = run(optimizer, 2)
    arrays = [
        weakref.ref(x.untyped_storage()) for each in weights for x in (each.grad, optimizer.state[each]["exp_avg"])
    ]
    optimizer.zero_grad()
    for state in optimizer.state.values():
        state.clear()
    assert not any(array() is not None for array in arrays)


def test_the_buffer_may_be_made_in_inference_mode(cut_as):
    cut_as()
    optimizer = optim.SGD([randn(5), randn(7)], lr=0.1, max_grad_value=0.5)
    gc.collect()
    with torch.inference_mode():
        run(optimizer, 1)
    run(optimizer, 1)


class TaggedParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("name", ["NAdam", "RMSprop"])
@pytest.mark.parametrize("steps_apart", [0, 1])
def test_subclasses_that_share_memory_each_take_their_step(name, steps_apart):
    results = []
    for module in (optim, torch.optim):
        first, second = (TaggedParameter(randn(4, 8, seed=seed)) for seed in range(2))
        optimizer = getattr(module, name)([first, second], lr=0.1, foreach=False)
        run(optimizer, steps_apart)
        second.data = first.data
        results.append(run(optimizer, 3, 1)[0].detach())
    torch.testing.assert_close(*results)


def test_another_default_device_changes_nothing(use_backend):
    use_backend("array")
    usual, other = (optim.AdamW([randn(4, 128)], state_dtype="bfloat16") for _ in range(2))
    parameters(other)[0].grad = run(usual, 1)[0].grad
    with torch.device("meta"):
        other.step()
    assert_identical(snapshot(other), snapshot(usual))


def test_a_plain_group_in_a_differentiable_optimizer(use_backend):
    use_backend("array")
    optimizer = optim.NAdam(
        [{"params": [randn(3, 2).requires_grad_().clone()], "differentiable": False}], differentiable=True
    )
    torch.testing.assert_close(run(optimizer, 2), run(torch.optim.NAdam([randn(3, 2)]), 2))
