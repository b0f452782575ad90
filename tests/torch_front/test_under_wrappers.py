"""Inside torch's modes, behind a trainer's wrapper, and before a lazy module has its shapes."""

import copy

import pytest
import torch
from saving import Forwarding
from support import assert_identical, parameters, randn, run, snapshot
from torch import nn

import steprule.torch as optim


def layer(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Linear(128, 4, bias=False).to(dtype)


INFERRED = {
    "step": lambda optimizer, model: run(optimizer, 1),
    "load": lambda optimizer, model: optimizer.load_state_dict(optimizer.state_dict()),
    "expand": lambda optimizer, model: optimizer.expand_state(),
    "eval": lambda optimizer, model: optimizer.eval(),
    "float32": lambda optimizer, model: optimizer.load_float32_state_dict(model, layer().state_dict()),
}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("action", INFERRED)
def test_nothing_that_lasts_is_made_in_inference_mode(action, steps):
    model = layer(torch.bfloat16)
    optimizer = optim.ScheduleFreeAdamW(model.parameters(), state_dtype="int8")
    run(optimizer, steps)
    with torch.inference_mode():
        INFERRED[action](optimizer, model)
        assert torch.is_inference_mode_enabled() and not torch.is_grad_enabled()
    assert not any(value.is_inference() for value in optimizer.state[model.weight].values() if value is not None)


@pytest.mark.parametrize("name", ["Muon", "Adagrad"])
def test_a_run_goes_on_after_it_began_in_inference_mode(backend, name):
    weights = [randn(4, 12).to(backend) for _ in range(3)]
    with torch.inference_mode():
        began, stays = (getattr(optim, name)([weight]) for weight in (weights[0], weights[1].clone()))
        run(began, 1), run(stays, 2)
    right = run(getattr(optim, name)(weights[2:]), 2)
    assert_identical((run(began, 1, 1), parameters(stays)), (right, right))


def test_autocast_forgets_weights_that_were_replaced():
    model, x = layer(), randn(2, 128)
    optimizer = optim.ScheduleFreeAdamW(model.parameters(), lr=0.1)
    run(optimizer, 5)

    def assert_current():
        assert_identical(model(x), nn.functional.linear(x, model.weight.detach().clone()))

    with torch.autocast("cpu", torch.bfloat16):
        assert_current()
        with optimizer.averaged_weights():
            assert_current()
        assert_current()
        for change in (optimizer.eval, optimizer.train, lambda: INFERRED["float32"](optimizer, model)):
            change()
            assert_current()


@pytest.mark.parametrize("opens_through_wrapper", [False, True])
def test_a_wrapper_and_its_optimizer_know_of_each_others_blocks(opens_through_wrapper):
    optimizer = optim.AdamW([randn(3)], ema_decay=0.9)
    saver, opener = (optimizer, Forwarding(optimizer))[:: 1 if opens_through_wrapper else -1]
    with opener.averaged_weights(), pytest.raises(RuntimeError, match="leave the block"):
        saver.state_dict()
    assert saver.state_dict()["state"] == {}


def test_a_load_through_a_wrapper_reaches_the_optimizer():
    source, target = optim.AdamW([randn(3)], lr=0.5), optim.AdamW([randn(3)])
    run(source, 2)
    Forwarding(target).load_state_dict(source.state_dict())
    assert_identical(snapshot(target)[1], snapshot(source)[1])
    assert target.param_groups[0]["lr"] == 0.5


def flattened(optimizer):
    """As DeepSpeed does: each group gets one flat copy of its parameters, which a model goes on holding."""
    optimizer.replaced = parameters(optimizer)
    for group in optimizer.param_groups:
        group["params"] = [nn.utils.parameters_to_vector(group["params"]).detach().requires_grad_()]
    return optimizer


def step_group_by_group(optimizer):
    groups = optimizer.param_groups
    for group in groups:
        optimizer.param_groups = [group]
        run(optimizer, 1)
    optimizer.param_groups = groups


def vectors_and_matrices():
    return [{"params": [randn(3), randn(4)], "rule": "adamw"}, {"params": [randn(64, 64), randn(2, 3)]}]


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("AdamW", {"max_grad_norm": 1.0}, "max_grad_norm"),
        ("AdamW", {"accumulate": 2}, "accumulate"),
        ("AdamW", {"ema_decay": 0.9}, "average"),
        ("ScheduleFreeAdamW", {}, "average"),
        ("Adafactor", {}, "Adafactor, which needs"),
        ("Lamb", {}, "Lamb, which needs"),
        ("Muon", {}, "Muon, which needs"),
    ],
)
@pytest.mark.parametrize("step", [step_group_by_group, lambda optimizer: run(optimizer, 1)])
def test_flat_pieces_are_refused_where_they_would_change_the_result(step, name, settings, reason):
    optimizer = flattened(getattr(optim, name)(vectors_and_matrices()[::-1], **settings))
    pieces = parameters(optimizer)
    before = copy.deepcopy(pieces)
    with pytest.raises(ValueError, match=f"flat pieces.*{reason}"):
        step(optimizer)
    assert_identical(pieces, before)
    assert not optimizer.state


@pytest.mark.parametrize("state_dtype", [None, "int8"])
def test_flat_pieces_step_as_plain_vectors_do(state_dtype):
    optimizer = flattened(optim.AdamW(vectors_and_matrices(), state_dtype=state_dtype))
    alone = [optim.AdamW([piece.detach().clone()], state_dtype=state_dtype) for piece in parameters(optimizer)]
    for _ in range(3):
        step_group_by_group(optimizer)
        assert_identical(parameters(optimizer), [run(each, 1)[0] for each in alone])
    assert ("exp_avg_codes" in optimizer.state[parameters(optimizer)[1]]) == bool(state_dtype)


def test_parameters_that_the_user_replaces_or_removes_are_not_flat_pieces():
    regrown, emptied, vectors = (
        optim.AdamW(params, max_grad_norm=1.0)
        for params in (vectors_and_matrices(), vectors_and_matrices(), [randn(3)])
    )
    for optimizer in (regrown, vectors):
        for group in optimizer.param_groups:
            group["params"] = [torch.cat([param, param]) for param in group["params"]]
    del emptied.param_groups[1]
    for optimizer in (regrown, emptied, vectors):
        run(optimizer, 1)
        assert optimizer.grad_norm > 0


def test_a_parameter_that_the_user_reshapes_is_not_a_flat_piece():
    optimizer = optim.AdamW([weight := randn(3, 3)], max_grad_norm=1.0)
    weight.data = weight.data.flatten()
    run(optimizer, 1)
    assert optimizer.grad_norm > 0


@pytest.mark.parametrize(("name", "settings"), [("AdamW", {"ema_decay": 0.9}), ("ScheduleFreeAdamW", {})])
def test_the_average_of_master_weights_is_not_shown_in_vain(name, settings):
    model = nn.Linear(3, 2).bfloat16()
    optimizer = getattr(optim, name)(model.parameters(), **settings)
    optimizer.param_groups[0]["params"] = [param.detach().float().requires_grad_() for param in model.parameters()]
    run(optimizer, 2)
    with pytest.raises(RuntimeError, match="copies, which the model does not use"), optimizer.averaged_weights():
        pass


def fit(model, optimizer, steps):
    for step in steps:
        model(randn(2, 3, seed=step)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(model.parameters())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {"step_in_backward": True, "ema_decay": 0.9}),
        ("AdamW", {"capturable": True}),
        ("Adagrad", {}),
        ("ScheduleFreeAdamW", {}),
        ("Muon", {}),
    ],
)
def test_a_lazy_module_trains_and_resumes_as_any_other(name, settings):
    def start(model):
        optimizer = getattr(optim, name)(model.parameters(), **settings)
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step(), optimizer.zero_grad(), optimizer.explain()
        return model, optimizer

    torch.manual_seed(0)
    plain = start(nn.Linear(3, 2, bias=False))
    lazy, resumed = (start(nn.LazyLinear(2, bias=False)) for _ in range(2))
    if "ema_decay" in settings:
        with lazy[1].averaged_weights():
            assert lazy[0].has_uninitialized_params()
    torch.manual_seed(0)
    assert_identical(fit(*lazy, range(3)), fit(*plain, range(3)))
    resumed[1].load_state_dict(lazy[1].state_dict())
    resumed[0].load_state_dict(lazy[0].state_dict())
    assert_identical(fit(*resumed, range(3, 5)), fit(*plain, range(3, 5)))


def test_muon_needs_a_lazy_modules_shapes_to_split_it_and_checks_them_when_they_come():
    model = nn.Sequential(nn.LazyLinear(2), nn.Linear(2, 2))
    for given in (model, model.parameters()):
        with pytest.raises((ValueError, RuntimeError), match="forward"):
            optim.muon_groups(given)
    with pytest.raises(ValueError, match="only supports 2D"):
        fit(model[0], optim.Muon(model[0].parameters()), [0])


def test_step_in_backward_inside_a_compiled_step():
    models = [layer(), layer()]
    compiled, eager = (optim.AdamW(model.parameters(), step_in_backward=True) for model in models)

    def step(model, optimizer):
        model(torch.ones(128)).square().sum().backward()
        optimizer.step()

    for _ in range(2):
        torch.compile(step, backend="aot_eager")(models[0], compiled)
        step(models[1], eager)
    torch.testing.assert_close(parameters(compiled), parameters(eager))
    assert not torch.equal(models[0].weight, layer().weight)
