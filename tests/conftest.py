"""`backend` runs a test on each back end. With --gpu, Triton's kernels and the array path run on a real device."""

import os
from importlib.util import find_spec

import pytest
from sampling import quick_cases

GPU_FOLDERS = ("kernels", "rules", "storage", "engine", "torch_front")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the Triton kernels on a CUDA device")
    parser.addoption("--self-check", action="store_true", help="check each Triton kernel first, as --gpu always does")
    parser.addoption("--slow", action="store_true", help="also run the tests that need minutes, or 12 GB of memory")
    parser.addoption("--part", choices=("quick", "exhaustive"), help="a sample of each table of cases, or all the rest")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and runs only with --gpu")
    config.addinivalue_line("markers", "exhaustive: left out of make test, which has a quicker test of its kind")
    config.addinivalue_line("markers", "slow: runs only with --slow")
    # A kernel that fails its check must fail the test, which would otherwise pass on the array path.
    config.addinivalue_line("filterwarnings", "error:.*Triton kernels failed their check")
    # Test processes share the cores, so a spinning OpenMP thread would hold up the others.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("KERAS_BACKEND", "torch")
    if not config.getoption("--gpu"):
        os.environ["TRITON_INTERPRET"] = "1"


def uses_the_gpu(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return item.get_closest_marker("gpu") or ("use_backend" in item.fixturenames and backend != "cpu")


def pytest_ignore_collect(collection_path, config):
    """A machine with a GPU needs only torch."""
    tests = config.rootpath / "tests"
    if config.getoption("--gpu") and collection_path.parent == tests and collection_path.name not in GPU_FOLDERS:
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if config.getoption("--gpu"):
        items[:] = filter(uses_the_gpu, items)
    for item in items:
        for marker in ("gpu", "slow"):
            if item.get_closest_marker(marker) and not config.getoption(marker):
                item.add_marker(pytest.mark.skip(reason=f"run make test-{marker}"))
    if part := config.getoption("--part"):
        quick = quick_cases(items)
        config.hook.pytest_deselected(items=[item for item in items if (item in quick) != (part == "quick")])
        items[:] = [item for item in items if (item in quick) == (part == "quick")]


@pytest.fixture(params=["cpu", "array", "triton"])
def backend(request, use_backend):
    """The device to put tensors on."""
    return use_backend(request.param)


@pytest.fixture
def use_backend(request, monkeypatch):
    import numpy as np

    from steprule.torch import gpu
    from steprule.torch.host import device_route

    on_gpu = request.config.getoption("--gpu")
    if not (on_gpu or request.config.getoption("--self-check")):
        # It would double the interpreter's work. test_self_check.py has it.
        monkeypatch.setattr(gpu, "self_check", lambda *details: None)

    def use(name):
        if name == "triton" and not find_spec("triton"):
            pytest.skip("Triton has no build for this platform")

        def route(device):
            if (device.type != "cpu" and name != "array") or (name == "triton" and on_gpu):
                return device_route(device)
            return {"triton": "gpu"}.get(name, name), "chosen by the test"

        for module in ("host", "optimizer"):
            monkeypatch.setattr(f"steprule.torch.{module}.device_route", route)
        return "cuda" if name != "cpu" and on_gpu else "cpu"

    # The interpreter computes both sides of a `where` in NumPy.
    with np.errstate(all="ignore"):
        yield use
