"""Averages, and what a first step decides for all ranks. test_launches.py runs this file under torchrun."""

import pytest
import torch
import torch.distributed as dist
from spreading import (
    assert_replicas_agree,
    assert_same,
    load,
    loss,
    network,
    save,
    sharded,
    share,
    states,
    train,
    weights,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import steprule.torch as optim

pytestmark = pytest.mark.usefixtures("process_group")


@pytest.mark.parametrize("name", ["AdamW", "Lamb"])
def test_shards_average_as_one_process_does_and_are_evaluated_between_steps(name):
    alone, model = network(), sharded(network())
    reference = getattr(optim, name)(alone.parameters(), 0.05)
    optimizer = getattr(optim, name)(model.parameters(), 0.05, ema_decay=0.5)
    averaged = AveragedModel(alone, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for step in range(3):
        train(alone, reference, [step]), train(model, optimizer, [step], share())
        averaged.update_parameters(alone)
        with torch.no_grad():
            torch.testing.assert_close(loss(model, [9]), loss(alone, [9]))
            with optimizer.averaged_weights():
                torch.testing.assert_close(loss(model, [9]), loss(averaged, [9]))
    torch.testing.assert_close([state["weight_average"] for state in states(optimizer)], weights(averaged))
    assert all(state["weight_average"].placements == param.placements for param, state in optimizer.state.items())


def test_a_change_of_mode_reshards_only_the_optimizers_own_model():
    model, other = sharded(network()), sharded(network())
    optimizer = optim.ScheduleFreeAdamW(model.parameters(), 0.05)
    train(model, optimizer, range(3), share())
    with torch.no_grad():
        loss(other, [9])
        gathered, training = other[0].weight, loss(model, [9])
        optimizer.eval()
        assert loss(model, [9]) != training
        optimizer.train()
        assert loss(model, [9]) == training
    assert other[0].weight is gathered


def test_a_sharded_average_resumes_bit_for_bit(shared_folder):
    models = [sharded(network(torch.bfloat16)) for _ in range(2)]
    unbroken, restored = ((model, optim.AdamW(model.parameters(), ema_decay=0.9)) for model in models)
    train(*unbroken, range(2), share())
    save(*unbroken, shared_folder)
    load(*restored, shared_folder)
    for run in (unbroken, restored):
        train(*run, range(2, 4), share())
    assert_same(states(restored[1]), states(unbroken[1]))


@pytest.mark.parametrize(
    ("name", "options"), [("ScheduleFreeAdamW", {"state_dtype": "int8"}), ("AdamW", {"weight_rounding": "stochastic"})]
)
def test_shards_resume_with_their_seeds_and_training_weights(name, options, shared_folder):
    models = [sharded(network(torch.bfloat16)) for _ in range(2)]
    unbroken, restored = ((model, getattr(optim, name)(model.parameters(), **options)) for model in models)
    train(*unbroken, range(3), share())
    assert_replicas_agree([state.get("rounding_seed") for state in unbroken[1].state.values()])
    getattr(unbroken[1], "eval", lambda: None)()
    save(*unbroken, shared_folder)
    load(*restored, shared_folder)
    for run in (unbroken, restored):
        getattr(run[1], "train", lambda: None)()
        train(*run, range(3, 5), share())
    assert_same((weights(restored[0]), states(restored[1])), (weights(unbroken[0]), states(unbroken[1])))


@pytest.mark.parametrize("is_sharded", [True, False])
@pytest.mark.parametrize("last", [0.0, 1.0])
def test_ranks_agree_on_whether_a_first_step_at_the_rate_zero_is_real(last, is_sharded):
    mesh = dist.init_device_mesh("cpu", (2,))
    weight, grad = (distribute_tensor(torch.tensor([0.0, last]), mesh, [Shard(0)]) for _ in range(2))
    if not is_sharded:
        weight, grad = weight.to_local(), grad.to_local()
    peers = {} if is_sharded else {"norm_group": dist.group.WORLD}
    optimizer, weight.grad = optim.AdamW([weight], lr=0.0, accumulate=2, max_grad_norm=1.0, **peers), grad
    optimizer.step()
    assert optimizer.param_groups[0]["accumulated_batches"] == last


def test_muon_groups_keep_adamws_defaults_under_zero():
    alone, model = network(), network()
    reference = optim.Muon(optim.muon_groups(alone), lr=0.02, weight_decay=0.3)
    zero = ZeroRedundancyOptimizer(optim.muon_groups(model), optim.Muon, lr=0.02, weight_decay=0.3)
    train(alone, reference, range(2)), train(model, zero, range(2))
    torch.testing.assert_close(weights(model), weights(alone))
