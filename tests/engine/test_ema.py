"""`ema_decay`, against torch's AveragedModel and a float64 recurrence."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from support import NAMES, assert_identical, parameters, randn, run, snapshot, stateful, true_weight
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import steprule
import steprule.numpy
import steprule.torch as optim
from steprule import transfer

DECAY = 0.8
WITH_OWN_AVERAGE = ("ASGD", "ScheduleFreeAdamW")


def weights(count=3, dtype=torch.float32, device="cpu"):
    return [torch.nn.Parameter(randn(5, 7, seed=at, dtype=dtype).to(device)) for at in range(count)]


def shown(optimizer):
    with optimizer.averaged_weights():
        return [param.detach().clone() for param in parameters(optimizer)]


def give_gradients(params, step, to):
    for at, param in enumerate(params):
        grad = randn(*param.shape, seed=100 * step + at + 50, dtype=param.dtype)
        param.grad = grad.to(param.device) if at in to else None


class TorchsAverage:
    def __init__(self, optimizer):
        self._optimizer, self._model = optimizer, torch.nn.ParameterList(parameters(optimizer))
        self._averaged = AveragedModel(self._model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))

    def update(self):
        self._averaged.update_parameters(self._model)

    def check(self):
        expected = [param.detach() for param in self._averaged.parameters()]
        torch.testing.assert_close(shown(self._optimizer), expected, rtol=1e-6, atol=1e-6)


def follow_torch(optimizer, turns=({0}, {0, 1}, {1}, set(), {0, 1, 2})):
    """By default the parameters start one after another, and pause."""
    reference = TorchsAverage(optimizer)
    for step, turn in enumerate(turns):
        give_gradients(parameters(optimizer), step, turn)
        optimizer.step()
        reference.update()
        reference.check()


@pytest.mark.parametrize("name", [name for name in (*NAMES, "Muon") if name not in WITH_OWN_AVERAGE])
def test_every_optimizer_averages_as_torch_does(name):
    follow_torch(getattr(optim, name)(weights(), lr=0.1, ema_decay=DECAY, **stateful(name)))


@pytest.mark.parametrize("name", ["SGD", "AdamW", "Adafactor"])
def test_every_back_end_averages_and_steps_as_without(name, backend):
    pair = [getattr(optim, name)(weights(device=backend), lr=0.1, ema_decay=decay) for decay in (DECAY, None)]
    follow_torch(pair[0], [{0, 1, 2}, {1}, {0, 1, 2}])
    for step, turn in enumerate([{0, 1, 2}, {1}, {0, 1, 2}]):
        give_gradients(parameters(pair[1]), step, turn)
        pair[1].step()
    torch.testing.assert_close(*map(parameters, pair), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "tolerance"),
    [(torch.bfloat16, None, 1e-6), (torch.float16, "int8", 1e-5), (torch.float64, None, 1e-14)],
    ids=str,
)
def test_a_schedule_averages_the_exact_weight(dtype, state_dtype, tolerance, backend):
    params = weights(2, dtype, backend)
    optimizer, expected = optim.Adam(params, state_dtype=state_dtype), None
    for step, decay in enumerate([None, 0.9, 0.5, 0.99, 1, 0.0, 0.7]):
        optimizer.param_groups[0]["ema_decay"] = decay
        give_gradients(params, step, {0} if step % 2 else {0, 1})
        optimizer.step()
        if decay is not None:
            exact = torch.stack([true_weight(optimizer, param).detach() for param in params])
            expected = exact if expected is None else decay * expected + (1 - decay) * exact
            found = torch.stack([optimizer.state[param]["weight_average"] for param in params])
            assert found.dtype == torch.promote_types(dtype, torch.float32)
            torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)
    assert_identical(torch.stack(shown(optimizer)), found.to(dtype))


def test_views_complex_numbers_and_scalars_are_averaged():
    tensors = [randn(4, 80)[:, :40], randn(4, 6)[:, ::2], randn(3, 5).t(), randn(3, dtype=torch.complex64), randn()]
    optimizer = optim.Adam(tensors, lr=0.1, ema_decay=torch.tensor(DECAY))
    first = [tensor.clone() for tensor in run(optimizer, 1)]
    second = [tensor.clone() for tensor in run(optimizer, 1, 1)]
    optimizer.zero_grad()
    optimizer.step()
    expected = [DECAY**2 * old + (1 - DECAY**2) * new for old, new in zip(first, second, strict=True)]
    torch.testing.assert_close(shown(optimizer), expected)


def test_an_idle_majority_advances_and_a_frozen_weight_costs_nothing():
    optimizer = optim.Adam(weights(40), lr=0.1, ema_decay=DECAY)
    follow_torch(optimizer, [{step % 7} for step in range(12)])
    assert len(optimizer.state) == 7


def test_a_window_counts_once_and_a_skipped_step_not_at_all(backend):
    params = weights(device=backend)
    optimizer = optim.SGD(params, lr=0.1, ema_decay=DECAY, accumulate=2, max_grad_norm=100.0, fused=True)
    reference = TorchsAverage(optimizer)
    windows = [({0}, {1}), ({0}, {1}), ({0}, {0}), ({0}, {1}), ({2}, set())]
    with pytest.warns(RuntimeWarning, match="not finite"):
        for step, window in enumerate(windows):
            is_spoilt = step in (0, 3)
            for turn in window:
                give_gradients(params, step, turn)
                if is_spoilt and 0 in turn:
                    params[0].grad[0] = torch.inf
                optimizer.step()
            if not is_spoilt:
                reference.update()
            reference.check()
        assert optimizer.skipped_steps == 2
    give_gradients(params, 9, {1})
    optimizer.step()
    optimizer.flush(), optimizer.flush()
    reference.update()
    reference.check()


@pytest.mark.parametrize("fused", [None, True])
def test_an_overflow_under_grad_scaler_is_not_averaged(fused, backend):
    params = weights(2, device=backend)
    optimizer, scaler = optim.SGD(params, lr=0.1, ema_decay=DECAY, fused=fused), torch.amp.GradScaler(backend)
    reference = TorchsAverage(optimizer)
    for at, factor in [(0, torch.inf), (1, 1.0), (0, 1.0), (1, torch.inf), (1, 1.0)]:
        optimizer.zero_grad()
        scaler.scale(factor * params[at].sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            reference.update()
        reference.check()


def test_a_step_in_backward_averages_each_weight_once():
    params = weights(4)
    optimizer = optim.SGD(params, lr=0.1, momentum=0.9, ema_decay=DECAY, step_in_backward=True)
    reference = TorchsAverage(optimizer)
    for turn in ({0, 1}, {0, 2}, {1}, {0, 1, 2, 3}, {3}):
        sum(params[at].square().sum() for at in turn).backward()
        optimizer.step()
        reference.update()
        reference.check()


def test_a_differentiable_step_averages_too():
    weight = randn(3).requires_grad_().clone()
    optimizer = optim.SGD([weight], lr=0.1, ema_decay=DECAY, differentiable=True)
    first = run(optimizer, 1)[0].detach().clone()
    run(optimizer, 1, 1)
    torch.testing.assert_close(shown(optimizer), [DECAY * first + (1 - DECAY) * weight.detach()])


def test_groups_of_other_rules_inherit_it():
    first, *rest = weights()
    follow_torch(optim.Muon([{"params": [first]}, {"params": rest, "rule": "AdamW"}], lr=0.1, ema_decay=DECAY))


@pytest.mark.parametrize("name", WITH_OWN_AVERAGE)
@pytest.mark.parametrize("decay", [None, DECAY])
def test_a_group_shows_the_average_of_the_rule_that_it_names(name, decay):
    settings = {"lr": 0.1, "t0": 0} if name == "ASGD" else {"lr": 0.1}
    first, second = weights(2)
    groups = [{"params": [first], "rule": name, "ema_decay": None, **settings}, {"params": [second]}]
    mixed, alone = optim.SGD(groups, ema_decay=decay), getattr(optim, name)(weights(1), **settings)
    run(mixed, 4), run(alone, 4)
    assert_identical(shown(mixed)[0], shown(alone)[0])
    assert torch.equal(shown(mixed)[1], second) == (decay is None)


def test_schedule_frees_modes_take_a_moving_average_along():
    first, second = weights(2)
    optimizer = optim.ScheduleFreeAdamW([{"params": [first]}, {"params": [second], "rule": "Adam", "ema_decay": DECAY}])
    run(optimizer, 3)
    expected = second.detach().clone()
    optimizer.eval()
    assert_identical(second.detach(), optimizer.state[second]["weight_average"])
    second.data[0] = expected[0] = 3
    optimizer.train()
    assert_identical(second.detach(), expected)


def test_a_block_leaves_no_trace_and_refuses_a_step():
    optimizer = optim.AdamW(weights(dtype=torch.bfloat16), lr=0.1, ema_decay=DECAY)
    run(optimizer, 3)
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(RuntimeError, match="must not be stepped"), optimizer.averaged_weights():
        assert not torch.equal(parameters(optimizer)[0], before[0][0])
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


def test_before_the_first_update_a_weight_is_its_own_average():
    params = weights()
    optimizer = optim.Adagrad(params, ema_decay=DECAY)
    params[0].data.fill_(2)
    assert_identical(shown(optimizer), [param.detach() for param in params])


@pytest.mark.parametrize("settings", [{}, {"state_dtype": "int8", "accumulate": 2}], ids=["plain", "compact"])
def test_a_checkpoint_and_a_pickle_resume_bit_for_bit(settings):
    source = optim.SGD(weights(dtype=torch.bfloat16), lr=0.01, momentum=0.9, ema_decay=DECAY, **settings)
    run(source, 3)
    torch.save(source.state_dict(), file := io.BytesIO())
    loaded = optim.SGD(copy.deepcopy(parameters(source)))
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    unpickled = pickle.loads(pickle.dumps(source))
    for optimizer in (source, loaded, unpickled):
        run(optimizer, 3, 3)
    assert_identical([snapshot(loaded), snapshot(unpickled)], [snapshot(source)] * 2)


@pytest.mark.parametrize("module", [optim, torch.optim], ids=["ours", "torch"])
def test_a_checkpoint_without_an_average_starts_one(module):
    source = module.AdamW(weights(), lr=0.1)
    run(source, 2)
    assert "ema_decay" not in source.param_groups[0]
    optimizer = optim.AdamW(parameters(source), ema_decay=DECAY)
    optimizer.load_state_dict(source.state_dict())
    follow_torch(optimizer)


def test_switching_it_off_drops_the_average():
    optimizer = optim.SGD(weights(), ema_decay=DECAY)
    run(optimizer, 2)
    optimizer.param_groups[0]["ema_decay"] = None
    run(optimizer, 1)
    assert not any(optimizer.state.values())
    with pytest.raises(RuntimeError, match="keeps no average"):
        shown(optimizer)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        *(("Adam", {"ema_decay": bad}, "Invalid ema_decay") for bad in (-0.1, 1.5, float("nan"), "0.9", True)),
        *((name, {"ema_decay": DECAY}, "average of its own") for name in WITH_OWN_AVERAGE),
        ("Adam", {"ema_decay": DECAY, "lazy": True}, "lazy"),
    ],
)
def test_a_bad_setting_is_refused_at_construction_and_as_an_edit(name, settings, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)(weights(), **settings)
    optimizer = getattr(optim, name)(weights())
    run(optimizer, 1)
    before = snapshot(optimizer)
    optimizer.param_groups[0].update(settings)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_rules_own_setting_of_that_name_stays_its_own():
    rule = steprule.Rule("Scaled", lambda g, h: h.lr * h.ema_decay * g, defaults={"lr": 1.0, "ema_decay": 1.0})
    weight = torch.zeros(3)
    optimizer = optim.from_rule(rule)([weight], ema_decay=2.0)
    run(optimizer, 1)
    assert_identical(weight, -2 * weight.grad)
    assert not any(optimizer.state.values())


def test_transfer_warns_that_the_average_stays_behind():
    optimizer = optim.Adam(weights(), ema_decay=DECAY)
    run(optimizer, 2)
    with pytest.warns(UserWarning, match="ema_decay"):
        moved = transfer.from_torch(optimizer)
    follow_torch(transfer.to_torch(moved, weights(), ema_decay=DECAY))


def test_numpy_keeps_the_same_average_and_resumes_from_a_file(tmp_path):
    tensors = [randn(4, dtype=torch.float16), randn(), randn(3)]
    arrays = [tensor.numpy().copy() for tensor in tensors]
    ours, theirs = (
        steprule.numpy.Adam(arrays, 0.1, ema_decay=np.float64(DECAY)),
        optim.Adam(tensors, 0.1, ema_decay=DECAY),
    )
    for step, turn in enumerate([{0}, {0, 1}, {1}, {0, 2}]):
        give_gradients(tensors, step, turn)
        theirs.step()
        ours.step([None if tensor.grad is None else tensor.grad.numpy() for tensor in tensors])
        ours.save(tmp_path / "state.npz")
        ours = steprule.numpy.Adam(arrays)
        ours.load(tmp_path / "state.npz")
    with ours.averaged_weights():
        assert_identical(list(map(torch.tensor, arrays)), shown(theirs))
        with pytest.raises(RuntimeError, match="leave the block"):
            ours.state_dict()
    assert_identical(list(map(torch.tensor, arrays)), tensors)
