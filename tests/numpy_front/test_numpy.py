import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from own_rules import LION
from recurrences import exactly
from support import NAMES, run, stateful, suited

import steprule.numpy as optim
import steprule.torch
from steprule.numpy.probe import native_probe


@pytest.fixture(autouse=True, params=["native", "python"])
def probe(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr("steprule.numpy.host.native_probe", lambda: None)
    else:
        assert native_probe() is not None


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def train(optimizer, steps, start=0):
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for step in range(start, start + steps):
        optimizer.step([normal(*weight.shape, seed=step + 1, dtype=weight.dtype) for weight in weights])
    return weights


@pytest.mark.parametrize("name", NAMES)
def test_equals_the_torch_front_end(name):
    settings = {
        "lr": 0.1,
        "max_grad_norm": 1.0,
        "accumulate": 2,
        "state_dtype": "int8",
        **stateful(name),
        **exactly(name),
    }
    arrays = [normal(2, 128), normal(5, dtype=np.float16), normal(dtype=np.float64), normal(3, dtype=np.complex64)]
    if name == "Muon":
        arrays = [suited(name, array) for array in arrays if np.isrealobj(array)]
    ours, theirs = (
        getattr(optim, name)(arrays, **settings),
        getattr(steprule.torch, name)(map(torch.tensor, arrays), **settings),
    )
    for step in range(5):
        ours.step([tensor.grad.numpy() for tensor in run(theirs, 1, step)])
    ours.flush(), theirs.flush()
    for array, tensor in zip(arrays, theirs.param_groups[0]["params"], strict=True):
        # Each library has its own matrix products.
        np.testing.assert_allclose(array, tensor, rtol=0, atol=1e-5 if name == "Muon" else 0)
    assert ours.grad_norm == theirs.grad_norm and "fused CPU kernel" in ours.explain()


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


LAYOUTS = [
    np.copy,
    np.asfortranarray,
    lambda x: x[::-1].copy()[::-1],
    lambda x: np.repeat(x, 2, 1)[:, ::2],
    np.ma.array,
]


@pytest.mark.parametrize("of_weight", LAYOUTS)
def test_any_layout(of_weight):
    weight, expected = of_weight(normal(4, 6)), normal(4, 6)
    optimizers = optim.Adam([weight], lr=0.1), optim.Adam([expected], lr=0.1)
    for seed, of_gradient in enumerate([*LAYOUTS, read_only, np.float64]):
        optimizers[0].step([of_gradient(normal(4, 6, seed=seed))])
        optimizers[1].step([normal(4, 6, seed=seed)])
    np.testing.assert_allclose(weight, expected, atol=1e-6)


def test_names_groups_and_a_schedule_that_counts_updates():
    w, b = np.zeros(2), np.zeros(())
    optimizer = optim.SGD([{"params": {"w": w}}, {"params": {"b": b}, "lr": 10}], lr=lambda t: 2.0**t, accumulate=2)
    for call in range(6):
        optimizer.step({"b": np.float64(1) if call < 2 else None, "w": np.ones(2)})
    assert (w.tolist(), b) == ([-7, -7], -10)


@pytest.mark.parametrize(
    "params", [[np.ones(3, int)], [read_only(np.ones(3))], [[1.0]], [np.ones(3, ">f4")], {"w": 1.0}]
)
def test_weights_that_cannot_be_updated_in_place(params):
    with pytest.raises(ValueError, match=r"parameter .*(array of floats|read-only)"):
        optim.Adam(params)


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ([np.ones(3), np.ones(1)], r"'b'.*shape \(1,\), not \(4,\)"),
        ([np.ones(3), np.ones(4, int)], "'b'.*dtype int64"),
        ([np.ones(3), np.ones(4, complex)], "'b'.*dtype complex128"),
        ([np.ones(3), [1, 1, 1, 1]], "'b'.*must be an array"),
        ([np.ones(3)], "1 gradients for 2"),
        ({"w": np.ones(3), "c": np.ones(4)}, r"missing \['b'\], unknown \['c'\]"),
        (None, "'b'.*read-only"),
    ],
)
def test_a_bad_step_changes_nothing(gradients, message):
    optimizer = optim.Adam({"w": np.zeros(3), "b": np.zeros(4)})
    weights = train(optimizer, 1)
    before = copy.deepcopy((weights, optimizer.state_dict()))
    weights[1].flags.writeable = gradients is not None
    with pytest.raises(ValueError, match=message):
        optimizer.step(gradients or [np.ones(3), np.ones(4)])
    np.testing.assert_equal((weights, optimizer.state_dict()), before)


def test_a_weight_may_be_another_weights_gradient_but_not_listed_twice():
    x, y = np.full(3, 1.0), np.full(3, 2.0)
    optim.SGD([x, y], lr=0.25).step([y, x])
    assert (x[0], y[0]) == (0.5, 1.75)
    with pytest.raises(ValueError, match="listed twice"):
        optim.SGD([x, x])


@pytest.mark.parametrize("state_dtype", [None, "bfloat16", "int8"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_save_and_load_resume_exactly(tmp_path, dtype, state_dtype):
    settings = {"lr": lambda t: 0.1 / (1 + t), "accumulate": 2}
    source = optim.NAdam([normal(2, 128, dtype=dtype), normal(3, dtype=dtype)], state_dtype=state_dtype, **settings)
    target = optim.NAdam(copy.deepcopy(train(source, 5)), **settings)
    source.save(tmp_path / "state")
    target.load(tmp_path / "state")
    np.testing.assert_equal(train(target, 5, start=5), train(source, 5, start=5))
    assert source.plain_state_dict()["state"][0]["exp_avg"].dtype == np.float32


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: b"", lambda data: pickle.dumps({})])
def test_a_damaged_file_is_named(tmp_path, damage):
    optimizer, path = optim.Adam([normal(3)]), tmp_path / "state.npz"
    optimizer.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"state\.npz is damaged"):
        optimizer.load(path)


def test_a_checkpoint_with_names_in_another_order_is_refused():
    with pytest.raises(ValueError, match="another order"):
        optim.Adam({"a": normal(3), "b": normal(3)}).load_state_dict(
            optim.Adam({"b": normal(3), "a": normal(3)}).state_dict()
        )


@pytest.mark.parametrize("cls", [optim.NAdam, optim.from_rule(LION)])
def test_a_pickled_copy_steps_alone(cls):
    source = cls([normal(3)])
    train(source, 2)
    twin = pickle.loads(pickle.dumps(source))
    np.testing.assert_equal(train(twin, 2, start=2), train(source, 2, start=2))


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_a_step_on_any_view_changes_just_its_elements(dtype):
    rng = np.random.default_rng(0)
    for _ in range(25):
        base, expected = np.zeros((2, 3, 7, 140), dtype)
        cuts = tuple(
            slice(rng.choice([None, 1]), rng.choice([None, -1]), rng.choice([1, 1, 1, 2, 3, -1])) for _ in base.shape
        )
        axes = rng.permutation(3) if rng.random() < 0.2 else range(3)
        view = base[cuts].transpose(axes)
        gradient = rng.integers(1, 99, view.shape).astype(dtype)
        optim.SGD([view], lr=1.0, momentum=0.5).step([gradient])
        expected[cuts].transpose(axes)[...] = -gradient
        np.testing.assert_array_equal(base, expected)
