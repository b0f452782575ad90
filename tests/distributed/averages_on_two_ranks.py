"""`ema_decay` under FSDP2. test_launches.py runs this file under torchrun."""

import pytest
import torch
from spreading import assert_same, load, loss, network, save, sharded, share, states, train, weights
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
