"""Nothing about a tensor is assumed from an earlier step. Each test runs with the native probe and the plain one."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import torch
from recurrences import Recurrence
from support import NAMES, as_float64, assert_identical, randn, run, snapshot, stateful, suited
from torch.testing._internal.two_tensor import TwoTensor

import steprule.torch as optim
from steprule.torch.probe import native_probe


@pytest.fixture(autouse=True, params=["native", "python"])
def probe(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr("steprule.torch.host.native_probe", lambda: None)
    else:
        assert native_probe() is not None


class Followed:
    """An Adam with a float64 run beside it."""

    def __init__(self, weight, **settings):
        self.weight, self.optimizer = weight, optim.Adam([weight], lr=0.1, **settings)
        self.reference = Recurrence("Adam", as_float64(weight), lr=0.1)

    def step(self, arrange=lambda gradient: gradient):
        self.weight.grad = arrange(randn(*self.weight.shape, seed=self.reference.t).to(self.weight.dtype))
        self.reference.p = as_float64(self.weight)
        self.reference.step(as_float64(self.weight.grad.to_dense().resolve_neg()))
        self.optimizer.step()
        np.testing.assert_allclose(as_float64(self.weight), self.reference.p, atol=1e-5)
        return self


LAYOUTS = [
    torch.Tensor.contiguous,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    lambda x: torch.stack([x, x], -1)[..., 0],
]


def test_any_strides_of_weight_gradient_and_state():
    followed = Followed(randn(4, 3, 5, 5)).step()
    for of_weight, of_gradient, of_state in itertools.product(LAYOUTS, repeat=3):
        followed.weight.data = of_weight(followed.weight.data)
        state = followed.optimizer.state[followed.weight]
        state["exp_avg"] = of_state(state["exp_avg"])
        followed.step(of_gradient)


@pytest.mark.parametrize(
    "view", [lambda x: x[:, :4], lambda x: x.view(-1)[1:38], lambda x: x[2], lambda x: x.diagonal()]
)
def test_only_the_view_changes(view):
    base = torch.zeros(6, 8)
    Followed(view(base)).step().step()
    assert base.count_nonzero() == view(base).numel()


@pytest.mark.parametrize("state_dtype", [None, "int8"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, 7:135],
        lambda x: x[1:, :70],
        lambda x: x[::2, None, 1:4, :40],
        lambda x: x[..., 1::2],
        lambda x: x[:, :70, :200:3],
        lambda x: x[..., 5],
    ],
)
def test_a_view_is_fused_and_equals_a_dense_copy(view, state_dtype):
    base = torch.zeros(4, 80, 256)
    optimizer, twin = (
        optim.Adam([each], state_dtype=state_dtype, max_grad_norm=1.0) for each in (view(base), view(base).clone())
    )
    torch.testing.assert_close(run(optimizer, 3), run(twin, 3), rtol=0, atol=1e-4 if state_dtype else 1e-8)
    assert base.count_nonzero() == view(base).numel()
    assert "fused CPU kernel (a view)" in optimizer.explain()


def test_memory_that_is_not_aligned_to_its_elements():
    Followed(torch.frombuffer(bytearray(4 * 100 + 1), dtype=torch.float32, offset=1)).step().step()


@pytest.mark.parametrize("from_start", [True, False])
def test_overlapping_weights_are_stepped_in_turn(from_start):
    bases = []
    for module in (optim, torch.optim):
        base = randn(100_000)
        weights = [base[:70_000], base[30_000:] if from_start else base[30_000:].clone()]
        optimizer = module.AdamW(weights, lr=0.1, weight_decay=0.5)
        run(optimizer, 1)
        weights[1].data = base[30_000:]
        run(optimizer, 2)
        bases.append(base)
    torch.testing.assert_close(*bases)


def swap_in(weight):
    weight.grad = None
    torch.utils.swap_tensors(weight, weight * 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: setattr(w, "data", w.data * 2),
        lambda w: setattr(w, "data", w.data.double()),
        lambda w: w.set_(w * 2),
        lambda w: w.t_(),
        lambda w: w.share_memory_(),
        lambda w: w.untyped_storage().resize_(4096),
        swap_in,
    ],
)
def test_a_weight_that_changes_under_the_optimizer(change):
    followed = Followed(randn(6, 6)).step().step()
    change(followed.weight)
    followed.step().step()


def test_old_memory_is_neither_written_nor_kept_alive():
    followed = Followed(randn(6, 6)).step()
    state, old_weight = followed.optimizer.state[followed.weight], followed.weight.data
    before, old_objects = old_weight.clone(), [weakref.ref(state["exp_avg"]), weakref.ref(followed.weight.grad)]
    followed.weight.data, followed.weight.grad, state["exp_avg"] = before.clone(), None, state["exp_avg"].clone()
    gc.collect()
    assert [reference() for reference in old_objects] == [None, None]
    followed.step()
    assert_identical(old_weight, before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda w, state: state.update(exp_avg=torch.zeros(8)), r"'exp_avg' has shape \(8,\)"),
        (lambda w, state: state["exp_avg"].resize_(2), "has shape"),
        (lambda w, state: state.update(exp_avg=torch.zeros(64, dtype=torch.int8)), "array of floats"),
        (lambda w, state: state.update(exp_avg="text"), "array of floats"),
        (lambda w, state: state.update(step=torch.zeros(2)), "one number"),
        (lambda w, state: state["exp_avg"].untyped_storage().resize_(8), "freed or shrunk"),
        (lambda w, state: w.untyped_storage().resize_(0), "freed or shrunk"),
        (lambda w, state: w.grad.untyped_storage().resize_(8), "freed or shrunk"),
        (lambda w, state: setattr(w.grad, "data", torch.zeros(8)), "gradient has shape"),
        (lambda w, state: setattr(w, "data", torch.zeros(8)), "gradient has shape"),
        (lambda w, state: setattr(w, "data", torch.zeros(1).expand(64)), "share one place"),
        (lambda w, state: setattr(w, "data", torch.zeros(64, dtype=torch.int32)), "dtype"),
    ],
)
def test_what_cannot_fit_is_named_and_nothing_changes(damage, message):
    optimizer = optim.Adam([("sound", randn(3)), ("damaged", randn(64))])
    sound, damaged = run(optimizer, 2)
    before = sound.clone()
    damage(damaged, optimizer.state[damaged])
    with pytest.raises(ValueError, match=f"parameter 'damaged'.*{message}"):
        optimizer.step()
    assert torch.equal(sound, before) and optimizer.state[sound]["step"] == 2


@pytest.mark.parametrize(
    "arrange",
    [
        lambda g: g[0].expand(g.shape),
        lambda g: torch.complex(g, g).conj().imag,
        lambda g: torch._efficientzerotensor(g.shape),
        lambda g: g.to_sparse(),
        lambda g: g.requires_grad_() * 2,
    ],
)
@pytest.mark.parametrize("size", [1, 9])
def test_unusual_gradients_come_and_go(arrange, size):
    Followed(randn(size)).step().step(arrange).step().step(arrange)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Tagged), lambda x: TwoTensor(x, x.clone())])
@pytest.mark.parametrize("name", NAMES)
def test_tensor_subclasses_take_the_array_path(name, wrap):
    weight, twin = wrap(suited(name, randn(9))), suited(name, randn(9))
    optimizer, plain = (getattr(optim, name)([each], **stateful(name)) for each in (weight, twin))
    for step in range(3):
        (expected,) = run(plain, 1, step)
        weight.grad = wrap(expected.grad)
        optimizer.step()
    torch.testing.assert_close(torch.tensor(getattr(weight, "b", weight).tolist()), expected)
    assert "array path (the tensor subclass" in optimizer.explain()


def test_another_device_takes_the_array_path():
    optimizer = optim.NAdam([torch.empty(4, device="meta"), randn(4)])
    assert_identical(run(optimizer, 2)[1], run(optim.NAdam([torch.empty(0), randn(4)]), 2)[1])
    assert "no kernel for meta" in optimizer.explain()


@pytest.mark.parametrize(("name", "settings"), [("SGD", {"momentum": 0.9, "dampening": 0.5}), ("NAdam", {})])
def test_each_parameter_has_its_own_count(name, settings):
    results = []
    for module in (optim, torch.optim):
        weights = [randn(5, seed=at) for at in range(6)]
        optimizer, rng = getattr(module, name)(weights, lr=0.1, **settings), np.random.default_rng(0)
        for step in range(20):
            for at, weight in enumerate(weights):
                weight.grad = randn(5, seed=step) if step >= at and rng.random() < 0.6 and at < 5 else None
            optimizer.step()
        assert weights[5] not in optimizer.state
        results.append(weights)
    torch.testing.assert_close(*results)


def test_a_duplicate_warns_and_is_stepped_once():
    weight = torch.zeros(3)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = optim.SGD([weight, weight], lr=1.0)
    weight.grad = torch.ones(3)
    optimizer.step(), optimizer.step()
    assert weight.tolist() == [-2] * 3


def test_the_gradient_is_never_changed(backend):
    optimizer = optim.SGD([randn(5).to(backend)], momentum=0.9, nesterov=True, weight_decay=0.1, max_grad_norm=0.1)
    assert_identical(run(optimizer, 2)[0].grad.cpu(), randn(5, seed=1000))


def test_backward_through_a_graph_from_before_the_step_raises():
    weight, frozen = randn(3).requires_grad_(), randn(3)
    optimizer, weight.grad = optim.Adam([weight, frozen]), randn(3)
    stale, sound = (weight * weight).sum(), (frozen * randn(3).requires_grad_()).sum()
    optimizer.step()
    sound.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RMSprop", "Adam", "Adamax", "NAdam"])
def test_complex_weights_are_pairs_of_reals(name):
    results = []
    for module in (optim, torch.optim):
        weight = randn(3, 4, dtype=torch.complex64)
        optimizer = getattr(module, name)([weight], **stateful(name))
        run(optimizer, 3)
        weight.grad = weight.grad.conj() if module is optim else weight.grad.conj_physical()
        optimizer.step()
        results.append(snapshot(optimizer))
    torch.testing.assert_close(*results, check_dtype=False)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_negated_view_as_the_first_gradient_of_a_weight_that_already_has_state(lazy):
    late, early = torch.zeros(()), torch.zeros(2)
    optimizer, early.grad = optim.Adagrad([late, early], lr=0.5, lazy=lazy), torch.ones(2)
    optimizer.step()
    late.grad = torch.tensor(2j).conj().imag
    optimizer.step()
    assert late.item() == 0.5
