"""What surrounds the GPU's kernels: launches, decisions, checkpoints and capture. None of it needs a device."""

import copy
import math
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import assert_identical, parameters, randn, run
from torch.utils._python_dispatch import TorchDispatchMode

import steprule.torch as optim
from steprule.backends.triton import kernels
from steprule.torch import arrays, host


@pytest.fixture
def device(use_backend):
    return use_backend("triton")


def scaled(optimizer, overflow=0.0):
    """As GradScaler leaves it for the length of a step."""
    device = parameters(optimizer)[0].device
    optimizer.grad_scale, optimizer.found_inf = (
        torch.full((), 4.0, device=device),
        torch.full((), overflow, device=device),
    )
    return optimizer


class Operations(TorchDispatchMode):
    """Lists torch's operations and Triton's launches, but not what the interpreter does inside a launch."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.names, self._is_launching = [], False
        launch = kernels.Launch.__call__

        def noted(each, *args):
            self._is_launching = True
            launch(each, *args)
            self._is_launching = False
            self.names.append(each._kernel.fn.__name__)

        monkeypatch.setattr(kernels.Launch, "__call__", noted)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not self._is_launching:
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("settings", "count"),
    [({}, 2), ({"max_grad_norm": 1.0}, 5), ({"max_grad_norm": 1.0, "accumulate": 4, "fused": True}, 8)],
    ids=str,
)
def test_a_step_is_a_few_launches(device, monkeypatch, settings, count):
    optimizer = optim.AdamW([randn(40).to(device), randn(7).to(device)], **settings)
    run(scaled(optimizer) if "fused" in settings else optimizer, 1)
    with Operations(monkeypatch) as operations:
        optimizer.step()
    assert len(operations.names) == count, operations.names


@pytest.mark.parametrize(("name", "count"), [("Adafactor", 12), ("Lamb", 4)])
def test_the_passes_of_a_stage_share_their_launches(device, monkeypatch, name, count):
    optimizer = getattr(optim, name)([randn(*shape).to(device) for shape in [(300, 40), (5, 9), (7,)]])
    run(optimizer, 1)
    with Operations(monkeypatch) as operations:
        optimizer.step()
    assert len(operations.names) == count, operations.names


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_kernel_decides_as_python_does(use_backend, accumulate):
    records = {}
    for name in ("cpu", "triton"):
        device = use_backend(name)
        weights = [randn(9000).to(device), randn(5).to(device, torch.float64), randn(4, 4).to(device).t()[:2]]
        optimizer = optim.SGD(weights, lr=0.1, max_grad_norm=30.0, accumulate=accumulate, fused=True)
        records[name] = []
        for step, (size, overflow) in enumerate([(1, 0), (1, 1), (9, 0), (1e30, 0), (math.nan, 0), (1, 0), (0, 0)]):
            for weight in weights:
                weight.grad = (size * randn(*weight.shape, seed=step)).to(weight)
            with warnings.catch_warnings(action="ignore"):
                scaled(optimizer, float(overflow)).step()
                counts = optimizer.skipped_steps, int(optimizer.param_groups[0].get("accumulated_batches", 0))
            records[name].append((optimizer.grad_norm, counts, copy.deepcopy(weights)))
    torch.testing.assert_close(
        records["triton"], records["cpu"], equal_nan=True, check_device=False, rtol=1e-5, atol=1e-6
    )


def test_there_is_no_norm_before_the_first_update(device):
    optimizer = scaled(optim.Adam([randn(9).to(device)], max_grad_norm=1.0, accumulate=2, fused=True))
    run(optimizer, 1)
    assert optimizer.grad_norm is None
    run(optimizer, 1)
    assert optimizer.grad_norm.item() == pytest.approx(randn(9).norm().item() / 4)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_resumes_inside_a_scaled_window(device, tmp_path):
    saved, loaded = (optim.Adam([randn(9).to(device)], accumulate=3, fused=True) for _ in range(2))
    run(scaled(saved), 2), run(loaded, 1)
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path)
    dcp.load(contents := loaded.state_dict(), checkpoint_id=tmp_path)
    loaded.load_state_dict(contents)
    assert_identical(run(scaled(loaded), 1, 2), run(saved, 1, 2))
    assert not torch.equal(parameters(saved)[0].cpu(), randn(9))


def test_plain_state_keeps_its_counters_on_the_cpu(device, monkeypatch):
    optimizer = optim.NAdam([randn(9).to(device)])
    run(optimizer, 1)
    paths, counter = [], arrays.TorchStateKeeping.counter
    monkeypatch.setattr(arrays.TorchStateKeeping, "counter", lambda *args: paths.append(args[3]) or counter(*args))
    state = optimizer.plain_state_dict()["state"][0]
    assert set(paths) == {"array"} and state["step"].is_cpu and state["mu_product"].is_cpu


def test_a_step_can_be_captured_straight_after_loading(device, monkeypatch):
    saved, loaded = (optim.Adam([randn(9).to(device)], capturable=True, accumulate=2) for _ in range(2))
    run(saved, 3)
    parameters(loaded)[0].copy_(parameters(saved)[0])
    loaded.load_state_dict(saved.state_dict())
    plan, count = loaded._engine.plan, loaded.param_groups[0]["accumulated_batches"]
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "is_initialized", lambda: True)
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        capturing.setattr(torch.cuda, "CUDAGraph", object)
        run(loaded, 1, 3)
    # A replay would start from the loaded count again, if the captured step had put it on the device.
    assert loaded._engine.plan is plan and loaded.param_groups[0]["accumulated_batches"] is count and count == 0
    assert_identical(parameters(loaded), run(saved, 1, 3))


def test_the_tests_choice_of_a_back_end_never_gives_device_memory_to_the_cpu_kernel(use_backend):
    use_backend("cpu")
    assert host.device_route(torch.device("xpu"))[0] == "array"


@pytest.mark.parametrize(("dtype", "state_dtype"), [(torch.float32, None), (torch.bfloat16, "int8")], ids=str)
def test_alignment_changes_no_result(device, dtype, state_dtype):
    def placed(values, offset):
        return torch.empty(offset + 4200, dtype=dtype, device=device)[offset:].copy_(values)

    results = []
    for weight_offset, grad_offset in ((0, 0), (0, 1), (3, 0), (1, 2)):
        weight = placed(randn(4200), weight_offset)
        optimizer = optim.Adam([weight], state_dtype=state_dtype)
        for step in range(2):
            weight.grad = placed(randn(4200, seed=step + 1), grad_offset)
            optimizer.step()
        results.append(weight)
    torch.testing.assert_close(results[1:], results[:1] * 3)
