"""Apple silicon and Windows, through stand-ins for what is different there."""

import copy
import ctypes
import io
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from support import assert_identical, parameters, python, randn, run
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import steprule.torch as optim
from steprule.torch import arrays, probe

# Every build of torch accepts this device type.
STAND_IN = torch.device("lazy")


class OnStandIn(torch.Tensor):
    """It says that it is on the stand-in device, and keeps its values on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device=STAND_IN)
        tensor.values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return NotImplemented


class NoFloat64(TorchDispatchMode):
    """As on MPS, no operation that touches the device may take or give a float64 tensor."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        reads_device = any(isinstance(tensor, OnStandIn) for tensor in given)
        lands_on_device = kwargs["device"] == STAND_IN if kwargs.get("device") else reads_device
        if kwargs.get("device") == STAND_IN:
            kwargs["device"] = torch.device("cpu")
        args, kwargs = tree_map_only(OnStandIn, lambda tensor: tensor.values_on_cpu, (args, kwargs))
        result = function(*args, **kwargs)
        dtypes = [leaf.dtype for leaf in tree_leaves((given, result)) if isinstance(leaf, torch.Tensor)]
        if (reads_device or lands_on_device) and torch.float64 in dtypes:
            raise TypeError(f"{function}: this device has no float64")
        return tree_map_only(torch.Tensor, OnStandIn, result) if lands_on_device else result


@pytest.fixture
def without_float64():
    arrays.has_float64.cache_clear()
    with NoFloat64():
        yield
    arrays.has_float64.cache_clear()


def build(kind=optim.NAdam, **settings):
    return kind([randn(40).to(STAND_IN), randn(3, 2).to(STAND_IN)], **settings)


def on_cpu(optimizer):
    return [param.cpu() for param in parameters(optimizer)]


def moved(contents, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), contents)


def through_a_file(checkpoint):
    """As `torch.load(map_location=...)` leaves it, and as Accelerate does."""
    torch.save(moved(checkpoint, "cpu"), file := io.BytesIO())
    return moved(torch.load(io.BytesIO(file.getvalue())), STAND_IN)


@pytest.mark.parametrize("settings", [{}, {"accumulate": 2, "max_grad_norm": 1.0}], ids=str)
def test_a_checkpoint_that_was_moved_to_the_device_resumes_exactly(without_float64, settings):
    saved, loaded = build(**settings), build(**settings)
    run(saved, 2)
    for state in saved.state.values():
        state["step"] += 2**24 + 1
    torch._foreach_copy_(parameters(loaded), run(saved, 3, 2))
    loaded.load_state_dict(through_a_file(saved.state_dict()))
    run(saved, 3, 5), run(loaded, 3, 5)
    assert_identical(on_cpu(loaded), on_cpu(saved))
    ours, theirs = (optimizer.state_dict()["state"][0] for optimizer in (loaded, saved))
    assert ours["mu_product"] == theirs["mu_product"]
    assert ours["step"] == 2**24 + 1 + 8 // settings.get("accumulate", 1)


def test_lightning_may_move_live_state_to_the_device(without_float64):
    from lightning.fabric.utilities.optimizer import _optimizer_to_device

    optimizer, twin = build(), build()
    run(optimizer, 2)
    _optimizer_to_device(optimizer, STAND_IN)
    run(optimizer, 2, 2), run(twin, 4)
    assert_identical(on_cpu(optimizer), on_cpu(twin))
    counter = optimizer.state[parameters(optimizer)[0]]["mu_product"]
    assert copy.deepcopy(counter).item() == pickle.loads(pickle.dumps(counter)).item() == counter.item()
    assert counter.item() == twin.state_dict()["state"][0]["mu_product"]


@pytest.mark.parametrize("name", ["Adam", "NAdam", "Adagrad"])
def test_checkpoints_go_to_torch_and_back(without_float64, name):
    ours, expected = build(getattr(optim, name)), getattr(torch.optim, name)([randn(40), randn(3, 2)])
    run(ours, 2)
    theirs = getattr(torch.optim, name)(on_cpu(ours), foreach=True)
    theirs.load_state_dict(moved(ours.plain_state_dict(), "cpu"))
    theirs.param_groups[0]["foreach"] = True
    torch._foreach_copy_(parameters(ours), moved(run(theirs, 2, 2), STAND_IN))
    ours.load_state_dict(through_a_file(theirs.state_dict()))
    run(ours, 2, 4)
    torch.testing.assert_close(on_cpu(ours), run(expected, 6))


def test_keras_counts_beside_a_device_without_float64(without_float64):
    import keras

    import steprule.keras

    results = []
    for device in ("cpu", STAND_IN.type):
        with keras.device(device):
            weight, optimizer = keras.Variable(randn(9).to(device)), steprule.keras.Nadam(0.1)
            for step in range(3):
                optimizer.apply([randn(9, seed=step).to(device)], [weight])
            assert weight.value.device.type == optimizer.iterations.value.device.type == device
            results.append(weight.value.detach().cpu().numpy())
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_macos_gets_no_second_openmp_runtime():
    program = """
    import sys, numba, numpy as np, steprule.numpy
    weights = np.zeros(400_000, np.float32)
    optimizer = steprule.numpy.SGD([weights], lr=0.5)
    platform, sys.platform = sys.platform, "darwin"
    steprule.backends.cpu.threads.start_pool()
    sys.platform = platform
    optimizer.step([np.ones_like(weights)])
    print(numba.threading_layer(), weights.mean())
    """
    layer, result = python(program, env={**os.environ, "NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"}).split()
    assert layer in ("tbb", "workqueue") and result == "-0.5"


@pytest.mark.skipif(sys.platform != "linux", reason="stands in for Windows with a Linux build of torch")
def test_windows_finds_the_probes_symbols_in_torch_cpu(monkeypatch):
    # There, torch._C has none of its dependencies' symbols.
    libraries = {"torch_cpu.dll": ctypes.CDLL("libtorch_cpu.so"), torch._C.__file__: ctypes.CDLL("libm.so.6")}
    monkeypatch.setattr(probe, "ctypes", type("Loader", (), {**vars(ctypes), "CDLL": libraries.__getitem__}))
    monkeypatch.setattr(probe, "sys", type("System", (), {"platform": "win32"}))
    assert probe.native_probe.__wrapped__() is not None
