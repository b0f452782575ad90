"""A program written for torch.optim behaves the same."""

import copy
import inspect
import re

import pytest
import torch
from support import MUONS, VARIANTS, assert_identical, label, parameters, randn, run, snapshot, stateful, suited
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook

import steprule
import steprule.torch as optim
from steprule.torch import dispatch

SHARED = (
    "SGD",
    "Adagrad",
    "RMSprop",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "Adadelta",
    "ASGD",
    "Rprop",
    "Adafactor",
    "Muon",
)


def pair(name, dtype=torch.float64, **settings):
    weights = [randn(5, 7, dtype=dtype), randn(dtype=dtype), randn(3, seed=1, dtype=dtype)]
    return [
        getattr(module, name)([suited(name, weight).clone() for weight in weights], **settings)
        for module in (optim, torch.optim)
    ]


def assert_same_weights(ours, theirs, atol=1e-7):
    torch.testing.assert_close(parameters(ours), parameters(theirs), rtol=0, atol=atol)


@pytest.fixture
def float64_counters():
    """torch keeps NAdam's product in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 3e-5)], ids=str)
@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=label)
def test_200_steps(float64_counters, name, settings, dtype, tolerance):
    ours, theirs = pair(name, dtype, **settings)
    run(ours, 200), run(theirs, 200)
    assert_same_weights(ours, theirs, tolerance)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize(("name", "settings"), MUONS, ids=label)
def test_200_steps_of_muon(name, settings, dtype):
    ours, theirs = pair(name, dtype, **settings)
    run(ours, 200), run(theirs, 200)
    assert_same_weights(ours, theirs, 3e-3)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("name", [*SHARED, "SparseAdam"])
def test_signature_and_defaults(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (optim, torch.optim))

    def summary(signature):
        return [(each.name, each.kind, each.default) for each in signature.values()]

    assert summary(ours)[: len(theirs)] == summary(theirs)
    built, reference = pair(name)
    assert reference.defaults.items() <= built.defaults.items()
    assert all(
        ours[key].default == value
        for key, value in steprule.RULES[name.lower()].defaults("torch").items()
        if key in ours
    )
    assert isinstance(built, torch.optim.Optimizer) and len(built.state) == len(reference.state)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {key: -1.0}) for name in SHARED for key in ("lr", "weight_decay") if name != "Rprop"),
        ("Muon", {"momentum": -0.5}),
        ("Muon", {"lr": torch.ones(2)}),
        ("Muon", {"adjust_lr_fn": "other"}),
        ("Adadelta", {"rho": 1.5}),
        ("Rprop", {"etas": (1.2, 0.5)}),
        ("SparseAdam", {"lr": 0.0}),
        ("SparseAdam", {"eps": 0.0}),
        ("Adafactor", {"beta2_decay": 0.5}),
        ("Adafactor", {"eps": (-1.0, 0.1)}),
        ("Adafactor", {"eps": (None, -1.0)}),
        ("Adafactor", {"d": 0.5}),
        ("Adam", {"lr": float("nan")}),
        ("Adam", {"lr": torch.ones(2)}),
        ("Adam", {"eps": -1.0}),
        ("Adam", {"betas": (1.0, 0.9)}),
        ("Adamax", {"betas": (0.9, -0.1)}),
        ("Adam", {"fused": True, "foreach": True}),
        ("Adam", {"fused": True, "differentiable": True}),
        ("SGD", {"momentum": -0.5}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}),
        ("RMSprop", {"alpha": -0.5}),
        ("Adagrad", {"lr_decay": -0.5}),
        ("Adagrad", {"initial_accumulator_value": -0.5}),
        ("NAdam", {"momentum_decay": -0.5}),
    ],
    ids=label,
)
def test_validation_errors(name, settings):
    with pytest.raises((ValueError, RuntimeError)) as expected:
        getattr(torch.optim, name)([torch.ones(1, 1)], **settings)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        getattr(optim, name)([torch.ones(1, 1)], **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"state_dtype": "int4"},
        {"accumulate": 0},
        {"accumulate": 1.5},
        {"max_grad_norm": 0},
        {"max_grad_value": -1},
        {"lr": "0.1"},
        {"betas": 0.9},
    ],
    ids=label,
)
def test_a_bad_option_is_named_in_the_constructor_and_in_a_group(settings):
    name = next(iter(settings)).replace("lr", "learning rate")
    with pytest.raises(ValueError, match=name):
        optim.Adam([torch.ones(1)], **settings)
    optimizer = optim.Adam([torch.ones(1)])
    with pytest.raises(ValueError, match=name):
        optimizer.add_param_group({"params": [torch.ones(1)], **settings})
    assert len(optimizer.param_groups) == 1


def test_an_unknown_argument():
    with pytest.raises(TypeError, match="momentum"):
        optim.Adam([torch.ones(1)], momentum=0.9)


@pytest.mark.parametrize(
    "edit", [{"lr": float("nan")}, {"betas": (1.0, 0.9)}, {"eps": None}, {"max_grad_norm": 1.0}], ids=label
)
def test_a_bad_edit_raises_before_anything_changes_and_can_be_undone(edit):
    optimizer, twin = (optim.Adam([{"params": [randn(3)]}, {"params": [randn(4)]}]) for _ in range(2))
    run(optimizer, 2)
    before, good = snapshot(optimizer), dict(optimizer.param_groups[1])
    optimizer.param_groups[1].update(edit)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"Invalid|same in each"):
            optimizer.step()
    assert_identical(snapshot(optimizer), before)
    optimizer.param_groups[1].update(good)
    assert_identical(run(optimizer, 1, start=2), run(twin, 3))


@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("flag", ["foreach", "fused", "capturable"])
def test_mode_flags_never_change_the_result(name, flag):
    flagged, plain = (getattr(optim, name)([suited(name, randn(9))], **extra) for extra in ({flag: True}, {}))
    assert_identical(run(flagged, 3), run(plain, 3))


SCHEDULES = {
    "Lambda": lambda o: schedulers.LambdaLR(o, lambda step: 0.9**step),
    "Multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda step: 0.9),
    "Step": lambda o: schedulers.StepLR(o, 3),
    "MultiStep": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "Constant": schedulers.ConstantLR,
    "Linear": schedulers.LinearLR,
    "Exponential": lambda o: schedulers.ExponentialLR(o, 0.8),
    "Polynomial": schedulers.PolynomialLR,
    "Cosine": lambda o: schedulers.CosineAnnealingLR(o, 8),
    "Restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4),
    "Cyclic": lambda o: schedulers.CyclicLR(o, 1e-3, 1e-2, 3),
    "OneCycle": lambda o: schedulers.OneCycleLR(o, 0.1, 13),
    "Plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "Chained": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o), schedulers.StepLR(o, 3)]),
    "Sequential": lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.StepLR(o, 3)], [4]),
    "SWA": lambda o: optim.swa_utils.SWALR(o, 0.05),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("name", "tensor_rate"), [("NAdam", False), ("RMSprop", False), ("Adam", True)])
def test_schedulers(name, tensor_rate, schedule):
    optimizers = pair(name)
    for optimizer in optimizers:
        if tensor_rate:
            optimizer.param_groups[0]["lr"] = torch.tensor(0.01, dtype=torch.float64)
        scheduler = SCHEDULES[schedule](optimizer)
        for step in range(12):
            run(optimizer, 1, step)
            scheduler.step(*[1.0] * (schedule == "Plateau"))
    assert_same_weights(*optimizers)


def first_state(optimizer):
    return optimizer.state[parameters(optimizer)[0]]


def swap_moments(optimizer):
    state = first_state(optimizer)
    state["exp_avg"] = state.pop("exp_avg").abs()
    state["exp_avg"], state["exp_avg_sq"] = state["exp_avg_sq"], state["exp_avg"]


def move_parameter(optimizer):
    optimizer.add_param_group({"params": [], "lr": 0.5})
    run(optimizer, 1)
    optimizer.param_groups[1]["params"].append(optimizer.param_groups[0]["params"].pop())


EDITS = {
    "zero a moment": lambda o: first_state(o)["exp_avg"].zero_(),
    "replace a moment": lambda o: first_state(o).update(exp_avg=torch.ones(7, 5, dtype=torch.float64).t()),
    "swap moments": swap_moments,
    "rewind the step": lambda o: first_state(o)["step"].fill_(1),
    "replace the step": lambda o: first_state(o).update(step=torch.tensor(50.0)),
    "note something": lambda o: first_state(o).update(note="mine"),
    "clear one": lambda o: first_state(o).clear(),
    "delete one": lambda o: o.state.pop(parameters(o)[0]),
    "clear all": lambda o: o.state.clear(),
    "replace all": lambda o: setattr(o, "state", type(o.state)(dict)),
    "replace a dict": lambda o: o.state.update({parameters(o)[0]: {k: v * 2 for k, v in first_state(o).items()}}),
    "replace a parameter": lambda o: o.param_groups[0]["params"].__setitem__(0, randn(5, 7, dtype=torch.float64)),
    "drop a parameter": lambda o: o.param_groups[0]["params"].pop(0),
    "reverse": lambda o: o.param_groups[0]["params"].reverse(),
    "move a parameter": move_parameter,
    "copy the groups": lambda o: setattr(o, "param_groups", [{**o.param_groups[0], "lr": 0.3}]),
    "add a group": lambda o: o.add_param_group({"params": randn(4, dtype=torch.float64), "amsgrad": True, "eps": 0.1}),
    "settings": lambda o: o.param_groups[0].update(weight_decay=0.3, maximize=True, betas=[0.5, 0.6]),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_steps(edit):
    optimizers = pair("Adam", lr=0.1)
    for optimizer in optimizers:
        run(optimizer, 3)
        EDITS[edit](optimizer)
        run(optimizer, 3, start=3)
    assert_same_weights(*optimizers, atol=1e-12)


def test_momentum_switched_on_reset_and_off():
    optimizers = pair("SGD", lr=0.1, dampening=0.5)
    for optimizer in optimizers:
        for momentum in (0, 0.9, 0.9, 0, 0.5):
            optimizer.param_groups[0]["momentum"] = momentum
            run(optimizer, 2)
            if momentum == 0.9:
                first_state(optimizer)["momentum_buffer"] = None
    assert_same_weights(*optimizers, atol=1e-12)


def test_closure_and_named_parameters():
    model = torch.nn.Linear(3, 1)
    optimizer, before = optim.SGD(model.named_parameters(), lr=1.0), model.bias.item()

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.zeros(3)).sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure).item() == before
    assert model.bias.item() == pytest.approx(before - 1) and torch.is_grad_enabled()
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]
    optimizer.zero_grad(set_to_none=False)
    assert model.bias.grad.item() == 0


class Overriding(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("cls", [optim.Adam, Overriding])
def test_hooks_run_once_each(cls):
    optimizer, calls = cls([randn(3)]), []
    for kind in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{kind}_{when}_hook")(
                lambda o, *_, name=f"{when} {kind}": calls.append((name, len(o.state)))
            )
    run(optimizer, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert [count for _, count in calls] == [0, 1, 1, 1, 1, 1] and len(set(calls)) == 6
    with register_optimizer_step_post_hook(lambda *_: calls.append("global")):
        run(cls([randn(3)]), 1)
    assert calls.count("global") == 1


def test_the_profiler_sees_the_step():
    with torch.profiler.profile(acc_events=True) as profile:
        run(optim.NAdam([randn(3)]), 1)
    assert "Optimizer.step#NAdam.step" in {event.name for event in profile.events()}


def test_without_torchs_private_names_every_step_takes_its_wrapper(monkeypatch):
    monkeypatch.setattr(dispatch, "_global_pre_hooks", True)
    ours, theirs = pair("Adam")
    run(ours, 2), run(theirs, 2)
    assert_same_weights(ours, theirs)


def test_torch_compile_around_a_training_step():
    model = torch.nn.Linear(4, 2)
    twin = copy.deepcopy(model)

    def train(model, optimizer, batch):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()

    compiled = torch.compile(train, backend="aot_eager")
    ours, theirs = optim.NAdam(model.parameters()), torch.optim.NAdam(twin.parameters())
    for step in range(3):
        compiled(model, ours, randn(5, 4, seed=step))
        train(twin, theirs, randn(5, 4, seed=step))
    assert_same_weights(ours, theirs, 1e-6)


@pytest.mark.parametrize("name", [name for name in SHARED if name != "Muon"])
def test_differentiable(name):
    def after_two_steps(start, gradient, rate):
        weight = start.clone()
        optimizer = getattr(optim, name)([weight], lr=rate, weight_decay=0.1, differentiable=True, **stateful(name))
        for factor in (1, 2):
            weight.grad = gradient * factor + 1
            optimizer.step()
        assert "array path (differentiable=True)" in optimizer.explain()
        return weight

    inputs = (
        randn(3, dtype=torch.float64),
        randn(3, seed=1, dtype=torch.float64),
        torch.tensor(0.1, dtype=torch.float64),
    )
    assert torch.autograd.gradcheck(after_two_steps, [x.requires_grad_() for x in inputs])


def test_other_names_are_torchs():
    from steprule.torch.lr_scheduler import StepLR

    assert (optim.LBFGS, optim.Optimizer, StepLR) == (torch.optim.LBFGS, torch.optim.Optimizer, schedulers.StepLR)
    assert not hasattr(optim, "Nothing")


def test_explain():
    groups = [
        {"params": [randn(4, 128), randn(6, 6).t()[:2]]},
        {"params": [randn(2, 128).half()], "state_dtype": "int8"},
    ]
    optimizer = optim.NAdam(groups, convention="keras")
    run(optimizer, 1)
    assert optimizer.explain().splitlines() == [
        "group 0: NAdam, convention 'keras', 4,224 bytes of state",
        "  1 tensor, 512 elements: fused CPU kernel (dense CPU tensors); float32 weights, float32 state",
        "  1 tensor, 12 elements: array path (a view with gaps); float32 weights, float32 state",
        "group 1: NAdam, convention 'keras', 824 bytes of state",
        "  1 tensor, 256 elements: fused CPU kernel (dense CPU tensors); float16 weights + int8 remainder, int8 state",
    ]


def test_a_capture_that_could_not_replay_is_refused(use_backend, monkeypatch):
    device = use_backend("triton")
    warm, cold, plain = (optim.Adam([randn(3).to(device)], capturable=flag) for flag in (True, True, False))
    run(warm, 1)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    run(warm, 1)
    for optimizer, message in ((cold, "taken a fused step"), (plain, "capturable=True")):
        with pytest.raises(RuntimeError, match=message):
            run(optimizer, 1)
