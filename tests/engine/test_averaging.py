"""Schedule-free's modes, and `averaged_weights()`."""

import copy

import numpy as np
import pytest
import torch
from recurrences import Recurrence
from support import as_float64, assert_identical, parameters, python, randn, run, snapshot

import steprule.numpy
import steprule.torch as optim
import steprule.transfer
from steprule import transfer

FORMATS = [(torch.float32, None), (torch.bfloat16, None), (torch.float16, "int8"), (torch.complex64, None)]
every_format = pytest.mark.parametrize(("dtype", "state_dtype"), FORMATS, ids=str)
both_averages = pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "ASGD"])


def trained(name="ScheduleFreeAdamW", dtype=torch.float32, steps=4, **settings):
    weights = [randn(128, 3, dtype=dtype).t().requires_grad_(), randn(dtype=dtype).requires_grad_()]
    optimizer = getattr(optim, name)(weights, lr=0.05, **settings, **({"t0": 0} if name == "ASGD" else {}))
    run(optimizer, steps)
    return optimizer


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_eval_shows_the_papers_average_rounded_once(dtype):
    weight, settings = randn(500, dtype=dtype), {"lr": 0.01, "warmup_steps": 3, "weight_decay": 0.1, "r": 0.5}
    optimizer = optim.ScheduleFreeAdamW([weight], **settings)
    reference = Recurrence("ScheduleFreeAdamW", as_float64(weight), **settings)
    for step in range(20):
        run(optimizer, 1, step)
        reference.step(as_float64(weight.grad))
    optimizer.eval()
    expected = torch.tensor(reference.x).to(dtype)
    assert ((weight - expected).abs() > 1e-12).sum() <= (dtype == torch.bfloat16)


@every_format
@both_averages
def test_a_block_restores_every_bit_even_after_an_exception(name, dtype, state_dtype):
    optimizer = trained(name, dtype, state_dtype=state_dtype)
    before, weight = snapshot(optimizer), parameters(optimizer)[0]
    with pytest.raises(RuntimeError, match="must not be stepped"), optimizer.averaged_weights():
        with optimizer.averaged_weights():
            assert not torch.equal(weight, before[0][0])
        if name == "ASGD":
            assert_identical(weight.detach(), optimizer.state[weight]["ax"].to(dtype))
        optimizer.step()
    assert_identical(snapshot(optimizer), before)
    assert_identical(run(optimizer, 2, 4), run(trained(name, dtype, state_dtype=state_dtype), 2, 4))


@pytest.mark.parametrize(
    "action", [copy.deepcopy, lambda it: it.state_dict(), lambda it: it.load_state_dict({}), lambda it: it.train()]
)
def test_what_would_outlive_a_block_is_refused_inside_it(action):
    optimizer = trained()
    with optimizer.averaged_weights(), pytest.raises(RuntimeError, match="leave the block"):
        action(optimizer)


@every_format
def test_switching_modes_loses_nothing(dtype, state_dtype):
    optimizer = trained(dtype=dtype, state_dtype=state_dtype)
    before = snapshot(optimizer)
    optimizer.eval(), optimizer.eval()
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        optimizer.step()
    with pytest.raises(ValueError, match=r"train\(\)"):
        transfer.from_torch(optimizer)
    optimizer.train(), optimizer.train()
    assert_identical(snapshot(optimizer), before)


@every_format
@pytest.mark.parametrize("model_saved_in", ["train", "eval"])
def test_a_checkpoint_from_eval_mode_resumes_bit_for_bit(model_saved_in, dtype, state_dtype):
    source = trained(dtype=dtype, state_dtype=state_dtype)
    getattr(source, model_saved_in)()
    target = optim.ScheduleFreeAdamW([param.detach().clone() for param in parameters(source)])
    source.eval()
    target.load_state_dict(source.state_dict())
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        run(target, 1)
    source.train(), target.train()
    assert_identical(run(target, 2, 4), run(source, 2, 4))


def test_an_edit_in_eval_mode_is_an_edit_of_the_average():
    optimizer = trained()
    optimizer.eval()
    weight = parameters(optimizer)[0].detach()
    weight[0] = 3
    edited = weight.clone()
    optimizer.train(), optimizer.eval()
    torch.testing.assert_close(weight, edited)


def test_a_checkpoint_in_the_schedulefree_packages_layout_resumes():
    source = trained()
    source.eval()
    states = source.state_dict()["state"]
    group = {key: source.defaults[key] for key in ("lr", "betas", "eps", "r", "warmup_steps", "weight_lr_power")}
    group |= {"params": [0, 1], "k": 4, "train_mode": False, "weight_sum": 4 * 0.05**2, "lr_max": 0.05}
    kept = {at: {key: state[key] for key in ("z", "exp_avg_sq")} for at, state in states.items()}
    target = optim.ScheduleFreeAdamW([param.detach().clone() for param in parameters(source)])
    target.load_state_dict({"state": kept, "param_groups": [group]})
    source.train(), target.train()
    torch.testing.assert_close(run(target, 2, 4), run(source, 2, 4))


def test_a_step_in_backward_is_refused_in_eval_mode():
    weight = randn(3).requires_grad_()
    optimizer = optim.ScheduleFreeAdamW([weight], step_in_backward=True)
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        weight.sum().backward()


def test_shards_switch_modes_and_zero_refuses_to(tmp_path):
    program = f"""
    import pytest, torch, torch.distributed as dist
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from steprule.torch import ScheduleFreeAdamW

    dist.init_process_group("gloo", store=dist.FileStore({str(tmp_path / "store")!r}, 1), rank=0, world_size=1)
    zero = ZeroRedundancyOptimizer(torch.nn.Linear(4, 4).parameters(), ScheduleFreeAdamW)
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer"):
        zero.optim.eval()

    torch.manual_seed(0)
    model = fully_shard(torch.nn.Linear(4, 4).bfloat16(), mesh=dist.init_device_mesh("cpu", (1,)))
    optimizer = ScheduleFreeAdamW(model.parameters(), 0.1)
    for _ in range(3):
        model(torch.randn(2, 4).bfloat16()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    before = model.weight.full_tensor().clone()
    optimizer.eval()
    print(torch.equal(model.weight.full_tensor(), before))
    resumed = ScheduleFreeAdamW(model.parameters())
    set_optimizer_state_dict(model, resumed, get_optimizer_state_dict(model, optimizer))
    resumed.train()
    print(torch.equal(model.weight.full_tensor(), before))
    dist.destroy_process_group()
    """
    assert python(program).split()[-2:] == ["False", "True"]


def test_numpy_shows_the_same_average_and_resumes_from_a_file(tmp_path):
    tensors = [randn(4, dtype=torch.float16), randn()]
    arrays = [tensor.numpy().copy() for tensor in tensors]
    ours, theirs = steprule.numpy.ScheduleFreeAdamW(arrays, 0.1), optim.ScheduleFreeAdamW(tensors, 0.1)
    for step in range(3):
        ours.step([tensor.grad.numpy() for tensor in run(theirs, 1, step)])
    with ours.averaged_weights(), theirs.averaged_weights():
        assert_identical(list(map(torch.tensor, arrays)), tensors)
    ours.eval()
    ours.save(tmp_path / "state.npz")
    copies = list(map(np.copy, arrays))
    resumed = steprule.numpy.ScheduleFreeAdamW(copies)
    resumed.load(tmp_path / "state.npz")
    resumed.train()
    assert_identical(list(map(torch.tensor, copies)), tensors)


def resumed_in_the_other_mode(front_end, optimizer_mode, dtype=torch.float32):
    """An optimizer whose checkpoint is from this mode and whose weights are from the other, and an unbroken twin."""
    source = trained(dtype=dtype, steps=6)
    getattr(source, "eval" if optimizer_mode == "train" else "train")()
    weights = [param.detach().clone() for param in parameters(source)]
    getattr(source, optimizer_mode)()
    saved = source.state_dict()
    if front_end is steprule.numpy:
        saved["state"] = {
            at: {key: value.numpy() for key, value in each.items()} for at, each in saved["state"].items()
        }
    target = front_end.ScheduleFreeAdamW(weights if front_end is optim else [weight.numpy() for weight in weights])
    target.load_state_dict(saved)
    return target, weights, source


@pytest.mark.parametrize("front_end", [optim, steprule.numpy], ids=["torch", "numpy"])
def test_a_step_from_a_model_that_was_saved_with_its_average_is_refused(front_end):
    target, weights, source = resumed_in_the_other_mode(front_end, "train")
    before = copy.deepcopy(weights)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="saved with its average"):
            run(target, 1) if front_end is optim else target.step([np.ones_like(each.numpy()) for each in weights])
    assert_identical(weights, before)
    target.train()
    assert_identical(weights, parameters(source))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("action", ["train", "eval", "block"])
@pytest.mark.parametrize("optimizer_mode", ["train", "eval"])
def test_a_change_of_mode_settles_a_model_and_an_optimizer_that_differ(optimizer_mode, action, dtype):
    target, weights, source = resumed_in_the_other_mode(optim, optimizer_mode, dtype)
    if action == "block":
        with target.averaged_weights(), source.averaged_weights():
            assert_identical(weights, parameters(source))
    else:
        getattr(target, action)(), getattr(source, action)()
    assert_identical(weights, parameters(source))
    target.train(), source.train()
    assert_identical(run(target, 2, 6), run(source, 2, 6))
    assert not any("training_weight" in state for state in target.state.values())


@pytest.mark.parametrize("settings", [{}, {"capturable": True}, {"step_in_backward": True}], ids=str)
def test_an_average_that_is_loaded_after_the_call_of_train_is_still_refused(settings):
    source = trained(steps=6, **settings)
    source.eval()
    target = optim.ScheduleFreeAdamW(
        [torch.zeros_like(each).requires_grad_() for each in parameters(source)], **settings
    )
    target.load_state_dict(source.state_dict())
    target.train()
    target.load_state_dict(target.state_dict())
    for new, old in zip(parameters(target), parameters(source), strict=True):
        new.detach().copy_(old.detach())
    with pytest.raises(RuntimeError, match="saved with its average"):
        parameters(target)[0].sum().backward()
        target.step()


def test_a_schedule_free_group_of_another_optimizer_is_settled_by_the_block():
    source, target = (optim.AdamW([{"params": [randn(9)], "rule": "schedulefreeadamw"}]) for _ in range(2))
    run(source, 6)
    target.load_state_dict(source.state_dict())
    with source.averaged_weights():
        parameters(target)[0].copy_(parameters(source)[0])
    with pytest.raises(RuntimeError, match=r"averaged_weights\(\)"):
        run(target, 1, 6)
    with target.averaged_weights():
        pass
    assert_identical(run(target, 1, 6), run(source, 1, 6))


def test_weights_that_are_edited_after_a_load_are_taken_as_they_are():
    loaded, unbroken = trained(), trained()
    loaded.load_state_dict(loaded.state_dict())
    for optimizer in (loaded, unbroken):
        parameters(optimizer)[0].detach()[0] = 0
        optimizer.train()
    assert_identical(run(loaded, 2, 4), run(unbroken, 2, 4))


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_numpy_rolls_back_to_a_checkpoint_whose_model_holds_the_average(mode):
    weight, grads = np.zeros(5), np.random.default_rng(0).normal(size=(9, 5)) + 0.3
    optimizer = steprule.numpy.ScheduleFreeAdamW([weight], lr=0.1)
    for grad in grads[:8]:
        optimizer.step([grad])
    optimizer.eval()
    average = weight.copy()
    getattr(optimizer, mode)()
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.train(), optimizer.step([grads[8]])
    expected = weight.copy()
    optimizer.load_state_dict(saved), optimizer.train()
    weight[:] = average
    optimizer.train(), optimizer.step([grads[8]])
    np.testing.assert_array_equal(weight, expected)


def test_a_run_is_not_moved_while_its_model_is_in_the_other_mode():
    source = optim.ScheduleFreeAdamW([randn(9)], lr=0.1)
    (weight,) = run(source, 8)
    with source.averaged_weights():
        loaded = optim.ScheduleFreeAdamW([weight.clone()])
    loaded.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="hold their average"):
        steprule.transfer.from_torch(loaded)
    loaded.train()
    assert steprule.transfer.from_torch(loaded).parameters[0].step == 8
