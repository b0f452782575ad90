"""No GPU kernel touches live data before it has passed a check, and one that fails leaves the array path."""

import itertools
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import reducing
import torch
from support import NAMES, assert_identical, parameters, randn, run, stateful

import steprule.torch as optim
from steprule import Rule, mean, sign, sqrt, where
from steprule.backends.triton import calculation, kernels, launcher, shares
from steprule.torch import gpu, self_check
from steprule.torch.arrays import TorchStateKeeping
from steprule.torch.host import device_route
from steprule.torch.library import TORCH

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="Triton has no build for this platform")
FORMATS = [
    (torch.float64, None),
    (torch.float32, None),
    (torch.float32, "bfloat16"),
    (torch.float16, None),
    (torch.bfloat16, "int8"),
]


@pytest.fixture
def device(use_backend, monkeypatch):
    monkeypatch.setattr(gpu, "self_check", self_check.self_check)
    monkeypatch.setattr(gpu, "_findings", {})
    gpu._warn_once.cache_clear()
    forget_kernels()
    yield use_backend("triton")
    forget_kernels()


def forget_kernels():
    calculation._kernels_of.cache_clear()
    launcher._add_shares_kernels.cache_clear()


def assert_passes(optimizer):
    assert "fused Triton kernel" in optimizer.explain()
    assert list(gpu._findings.values()) == [None]


def cases():
    """Each rule takes one format in turn, and the other pairs are slow."""
    for (at, name), (place, storage) in itertools.product(enumerate(NAMES), enumerate(FORMATS)):
        yield pytest.param(name, *storage, marks=() if at % len(FORMATS) == place else pytest.mark.slow)


@pytest.mark.parametrize(("name", "dtype", "state_dtype"), list(cases()), ids=str)
def test_a_sound_kernel_passes(device, name, dtype, state_dtype):
    assert_passes(getattr(optim, name)([randn(2, 128).to(device, dtype)], state_dtype=state_dtype, **stateful(name)))


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [("Adafactor", (4, 3, 1, 1), {}), ("Muon", (4, 8), {}), ("AdamW", (5,), {"ema_decay": 0.9})],
    ids=["collapsed", "with a call", "with an average"],
)
def test_other_kinds_of_program_pass(device, name, shape, settings):
    optimizer = getattr(optim, name)([randn(*shape).to(device, torch.bfloat16)], **settings)
    assert "fused Triton kernel" in optimizer.explain()
    assert set(gpu._findings.values()) == {None}


def test_a_rule_that_sits_on_its_discontinuities_passes(device):
    def update(g, p, h):
        return h.lr * (sign(sqrt(g) * sqrt(g) - g) + where(g * g > mean(g * g), p, -p) + sign(g / 3 - g * (1 / 3)))

    assert_passes(optim.from_rule(Rule("Edgy", update))([randn(5).to(device)], lr=0.1))


def break_text(monkeypatch, old, new):
    for module in (launcher, shares, calculation):
        monkeypatch.setattr(module, "module_text", lambda *args, to=module.module_text: to(*args).replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "rule", "settings"),
    [
        ("done += 1024", "done += 2048", "AdamW", {}),
        ("left = length - done", "left = length - done - 1", "AdamW", {"state_dtype": "int8"}),
        ("done += 512", "done += 1024", "AdamW", {}),
        ("+ piece, total", "+ piece, 2 * total", "ANCHORED", {}),
        (
            "tl.arange(0, 256)[None, :]\n                index",
            "2 * tl.arange(0, 256)[None, :]\n                index",
            "FACTORED",
            {},
        ),
        ("done = part * 256", "done = part * 256 + 1", "FACTORED", {}),
        ("done = part * 32", "done = part * 32 + 1", "FACTORED", {}),
        ("share < count", "share < count - 1", "FACTORED", {}),
        ("share < count", "share < count - 1", "ANCHORED", {}),
        ("place < plain_count", "place < plain_count - 1", "AdamW", {"max_grad_norm": 1.0}),
        ("tl.load(loss_scale_at", "1 + tl.load(loss_scale_at", "AdamW", {"accumulate": 2}),
    ],
    ids=[
        "tile",
        "ragged end",
        "misaligned",
        "total",
        "along",
        "across",
        "short",
        "parts",
        "split",
        "norm",
        "loss scale",
    ],
)
def test_a_wrong_kernel_never_steps_live_data(device, monkeypatch, old, new, rule, settings):
    break_text(monkeypatch, old, new)
    kind = getattr(optim, rule, None) or optim.from_rule(getattr(reducing, rule))
    ours, on_arrays = (kind([randn(17, 128).to(device)], **settings) for _ in range(2))
    on_arrays._engine = type(ours._engine)(kind.rule, self_check.on_one_path(ours._engine.host, "array"), ours.defaults)
    with pytest.warns(RuntimeWarning, match="differs from the array path's"):
        run(ours, 2)
    assert_identical(parameters(ours), run(on_arrays, 2))


@pytest.fixture
def attempts(monkeypatch):
    """Triton builds its launcher with a C compiler, at the first launch."""
    made = []

    def launch(*args):
        made.append(args)
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(kernels.Launch, "__call__", launch)
    return made


def test_without_a_compiler_there_is_one_attempt_one_warning_and_a_reason(device, attempts):
    ours = [optim.Adam([randn(9).to(device), randn(3).to(device)], max_grad_norm=1.0, fused=True) for _ in range(2)]
    with pytest.warns(RuntimeWarning, match="find C compiler") as warned:
        for optimizer in ours:
            optimizer.grad_scale = torch.ones((), device=device)
            for step, overflow in ((0, 0.0), (7, 1.0), (1, 0.0)):
                optimizer.found_inf = torch.full((), overflow, device=device)
                run(optimizer, 1, step)
    assert (len(attempts), len(warned), ours[1].skipped_steps) == (1, 1, 1)
    assert "array path" in ours[1].explain() and "find C compiler" in ours[1].explain()
    theirs = torch.optim.Adam([randn(9).to(device), randn(3).to(device)])
    theirs.register_step_pre_hook(lambda *_: (torch.nn.utils.clip_grad_norm_(parameters(theirs), 1.0), None)[1])
    torch.testing.assert_close(parameters(ours[1]), run(theirs, 2))


def test_one_of_several_processes_raises_and_changes_nothing(device, attempts, monkeypatch):
    optimizer = optim.Adam([randn(9).to(device)])
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"find C compiler.*STEPRULE_TRITON=0 in every process"):
            run(optimizer, 1)
    assert not optimizer.state and torch.equal(parameters(optimizer)[0].cpu(), randn(9))


def test_the_check_never_runs_during_a_capture(device, attempts, monkeypatch):
    monkeypatch.setattr(gpu, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="take a step before you capture"):
        run(optim.Adam([randn(9).to(device)]), 1)
    assert not attempts


def test_the_check_leaves_the_random_generator_alone(device):
    before = torch.get_rng_state()
    assert_passes(optim.SGD([randn(9).to(device)]))
    assert torch.equal(before, torch.get_rng_state())


def test_a_switch_turns_triton_off(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.delenv("STEPRULE_TRITON", raising=False)
    assert device_route.__wrapped__(torch.device("cuda", 0))[0] == "gpu"
    monkeypatch.setenv("STEPRULE_TRITON", "0")
    path, reason = device_route.__wrapped__(torch.device("cuda", 0))
    assert path == "array" and "STEPRULE_TRITON=0" in reason


@pytest.mark.parametrize(
    ("capability", "architecture", "path", "has_bfloat16"),
    [
        ((6, 1), None, "array", False),
        ((7, 0), None, "gpu", False),
        ((7, 5), None, "gpu", False),
        ((8, 0), None, "gpu", True),
        ((9, 0), "gfx906:sramecc+", "gpu", False),
        ((9, 0), "gfx90a", "gpu", True),
        ((10, 3), "gfx1030", "gpu", False),
        ((11, 0), "gfx1100", "gpu", True),
    ],
    ids=str,
)
def test_each_kind_of_card(monkeypatch, capability, architecture, path, has_bfloat16):
    monkeypatch.delenv("STEPRULE_TRITON", raising=False)
    monkeypatch.setattr(torch.version, "hip", architecture and "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(gcnArchName=architecture))
    assert device_route.__wrapped__(torch.device("cuda", 0))[0] == path
    assert TORCH.has_bfloat16(SimpleNamespace(is_cuda=True, device=None)) == has_bfloat16


def test_keras_keeps_its_count_when_a_plan_moves_the_counters(monkeypatch):
    """A failed check does that, after the counters have been made on the GPU."""
    import keras

    import steprule.keras

    def train():
        weight, optimizer = keras.Variable(randn(9).numpy()), steprule.keras.Nadam(0.1)
        for step in range(4):
            optimizer.apply([keras.ops.convert_to_tensor(randn(9, seed=step))], [weight])
            optimizer.iterations.assign(10 * step)
        return weight.value

    expected, counter = train(), TorchStateKeeping.counter
    monkeypatch.setattr(TorchStateKeeping, "counter", lambda *args: counter(*args).clone())
    assert_identical(train(), expected)
