"""torch.distributed.checkpoint keeps no strides, reads only the loader's keys, and steps to make those keys."""

import numpy as np
import pytest
import torch
from saving import LOADS, by_dcp
from support import assert_identical, randn, run, snapshot
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import steprule
import steprule.numpy
import steprule.torch as optim

ORDERS = {"contiguous": (0, 1, 2, 3), "channels_last": (0, 2, 3, 1), "transposed": (1, 0, 2, 3)}


def kernel(layout):
    order = ORDERS[layout]
    return randn(4, 64, 2, 2).permute(order).contiguous().permute(*np.argsort(order))


def trained_kernel(layout, steps):
    model = nn.ParameterList([kernel(layout)])
    optimizer = optim.AdamW(model.parameters(), state_dtype="int8")
    for step in range(steps):
        model[0].grad = randn(4, 64, 2, 2, seed=step) * torch.logspace(-3, 0, 4).view(-1, 1, 1, 1) * randn(2, 2).exp()
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def roots(optimizer):
    return optimizer.plain_state_dict()["state"][0]["exp_avg_sq"] ** 0.5


@pytest.mark.parametrize("way", ["dcp", "dcp as saved", "dcp flattened"])
@pytest.mark.parametrize("loaded", ORDERS)
@pytest.mark.parametrize("saved", ORDERS)
def test_8_bit_state_resumes_in_any_memory_order(saved, loaded, way):
    source = trained_kernel(saved, 3)
    _, optimizer = LOADS[way](source, trained_kernel(loaded, 0))
    torch.testing.assert_close(roots(optimizer), roots(source[1]), rtol=0 if saved == loaded else 0.1, atol=0)


def test_8_bit_state_outlasts_a_tool_that_makes_it_contiguous():
    (model, optimizer), (_, untouched) = (trained_kernel("channels_last", 3) for _ in range(2))
    optimizer.state[model[0]] = {key: value.contiguous() for key, value in optimizer.state[model[0]].items()}
    assert_identical(
        optim.plain_checkpoint(optimizer.state_dict(), optim.AdamW)["state"][0]["exp_avg_sq"] ** 0.5, roots(untouched)
    )
    assert_identical(run(optimizer, 2), run(untouched, 2))


def test_numpys_archive_keeps_the_order_of_blocks(tmp_path):
    arrays = [kernel("channels_last").numpy() for _ in range(2)]
    source, target = (steprule.numpy.Adam([array], state_dtype="int8") for array in arrays)
    source.step([np.exp(3 * arrays[0])])
    source.save(tmp_path / "state.npz")
    target.load(tmp_path / "state.npz")
    np.testing.assert_equal(target.plain_state_dict()["state"], source.plain_state_dict()["state"])


@pytest.mark.parametrize("order", [-1.0, 24.0, 0.5, float("nan"), torch.ones(2)], ids=str)
def test_an_order_that_does_not_exist_is_refused(order):
    _, optimizer = trained_kernel("contiguous", 1)
    before, saved = snapshot(optimizer), optimizer.state_dict()
    saved["state"][0] = {**saved["state"][0], "block_order": order}
    with pytest.raises(ValueError, match="block_order"):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


def test_a_new_key_comes_only_with_its_feature():
    def keys(shape, dtype=torch.float32, **options):
        optimizer = optim.AdamW([randn(*shape, dtype=dtype)], **options)
        run(optimizer, 1)
        return optimizer.state_dict()["state"][0].keys() & {"block_order", "rounding_seed", "training_weight"}

    assert not keys((2, 128), torch.bfloat16, state_dtype="bfloat16", ema_decay=0.9)
    assert not keys((4096,), state_dtype="int8") | keys((2, 3), state_dtype="int8", weight_rounding="stochastic")
    assert keys((2, 128), state_dtype="int8") == {"block_order"}
    assert keys((2, 128), torch.bfloat16, weight_rounding="stochastic") == {"rounding_seed"}


def _pulled(g, p, h, anchor):
    return h.lr * (g + p - anchor), anchor


PULLED = steprule.Rule("Pulled", _pulled, state={"anchor": steprule.Slot("anchor", "copy")}, defaults={"lr": 0.1})
REMEMBERING = {
    "schedule-free": (optim.ScheduleFreeAdamW, {}),
    "coupled decay": (optim.ScheduleFreeAdamW, {"weight_decay": 0.1, "decoupled_weight_decay": False}),
    "ASGD": (optim.ASGD, {"t0": 0}),
    "own rule": (optim.from_rule(PULLED), {}),
    "average": (optim.SGD, {"momentum": 0.9, "ema_decay": 0.9}),
    "window": (optim.AdamW, {"accumulate": 3, "ema_decay": 0.9, "weight_rounding": "stochastic"}),
}


def layer(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    return nn.Linear(5, 3).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", REMEMBERING)
def test_priming_makes_every_key_and_leaves_nothing_of_the_weights(case, dtype):
    (cls, settings), models = REMEMBERING[case], [layer(0, dtype), layer(1, dtype)]
    primed, fresh = (cls(model.parameters(), lr=0.1, **settings) for model in models)
    keys = set(get_state_dict(models[0], primed)[1]["state"]["weight"])
    models[0].load_state_dict(models[1].state_dict())
    if case != "own rule":
        with primed.averaged_weights():
            assert_identical(models[0].state_dict(), models[1].state_dict())
    assert_identical(run(primed, 6), run(fresh, 6))
    ours, right = (optimizer.state_dict()["state"][0] for optimizer in (primed, fresh))
    assert_identical(ours, right)
    assert keys == right.keys()


def test_priming_leaves_nothing_in_the_rows_that_a_lazy_step_skips():
    tables = [nn.Embedding.from_pretrained(randn(4, 2, seed=seed), freeze=False, sparse=True) for seed in range(2)]
    optimizers = [optim.ScheduleFreeAdamW(table.parameters(), lazy=True) for table in tables]
    get_state_dict(tables[0], optimizers[0])
    tables[0].load_state_dict(tables[1].state_dict())
    for table, optimizer in zip(tables, optimizers, strict=True):
        for row in range(3):
            optimizer.zero_grad()
            table(torch.tensor([row])).sum().backward()
            optimizer.step()
    assert_identical(tables[0].weight, tables[1].weight)


def test_an_optimizer_may_be_primed_in_eval_mode():
    model = layer(0)
    optimizer = optim.ScheduleFreeAdamW(model.parameters())
    optimizer.eval()
    assert_identical(get_state_dict(model, optimizer)[1]["state"]["bias"]["training_weight"], model.bias.detach())


def test_priming_counts_as_a_step_as_in_torch():
    models = [layer(0), layer(0)]
    ours, theirs = (
        package.AdamW(model.parameters()) for package, model in zip((optim, torch.optim), models, strict=True)
    )
    get_state_dict(models[0], ours), get_state_dict(models[1], theirs)
    torch.testing.assert_close(run(ours, 2), run(theirs, 2))


@pytest.mark.parametrize("zero_gradients", [0, 1])
def test_a_warm_up_step_at_the_rate_zero_is_a_real_step(zero_gradients):
    model = layer(0)
    optimizer = optim.AdamW(model.parameters(), lr=0.0, accumulate=2, ema_decay=0.9)
    for _ in range(2):
        model.weight.grad, model.bias.grad = torch.full((3, 5), 1.0 - zero_gradients), torch.ones(3)
        optimizer.step()
    assert optimizer.state[model.bias]["step"] == optimizer.state[model.bias]["weight_average_count"] == 1


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (optim.AdamW, {"ema_decay": 0.9}),
        (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        (optim.SGD, {}),
        (optim.ScheduleFreeAdamW, {}),
    ],
)
def test_nothing_is_dropped_after_load_float32_state_dict(cls, settings, steps):
    def start():
        model = nn.Sequential(layer(0, torch.bfloat16), layer(1), layer(2).requires_grad_(False))
        optimizer = cls([*model[:2].parameters()], lr=0.1, **settings)
        optimizer.load_float32_state_dict(model, nn.Sequential(*map(layer, range(3, 6))).state_dict())
        return model, optimizer

    source = start()
    run(source[1], steps), source[1].zero_grad()
    _, resumed = by_dcp(source, start())
    run(source[1], 2, steps), run(resumed, 2, steps)
    assert_identical(snapshot(resumed), snapshot(source[1]))


def test_a_flattened_checkpoint_from_eval_mode_is_refused_where_it_would_lose_the_training_weights():
    source, target = (
        (model, optim.ScheduleFreeAdamW(model.parameters())) for model in [layer(0, torch.bfloat16) for _ in range(2)]
    )
    for _, optimizer in (source, target):
        run(optimizer, 2), optimizer.zero_grad()
    source[1].eval()
    with pytest.raises(ValueError, match="optimizer that has not stepped"):
        LOADS["dcp flattened"](source, target)
