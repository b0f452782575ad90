"""A capturable rate, and shards that FSDP2 keeps off their mesh's device. `make test-gpu` runs these."""

import pytest
import torch
import torch.distributed as dist
from saving import LOADS
from support import assert_identical, randn, run
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import steprule.torch as optim

pytestmark = pytest.mark.gpu


def captured(optimizer):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    return graph


@pytest.mark.parametrize("is_primed", [False, True])
def test_a_graph_follows_the_schedule_of_a_model_that_moved(is_primed):
    model = nn.Linear(2, 2, bias=False)
    optimizer = optim.SGD(model.parameters(), lr=0.5, capturable=True)
    schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model.cuda()
    if is_primed:
        get_state_dict(model, optimizer)
    run(optimizer, 1)
    graph, before = captured(optimizer), model.weight.detach().clone()
    schedule.step()
    graph.replay()
    torch.testing.assert_close(model.weight.detach(), before - 0.25 * model.weight.grad)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_with_a_rate_on_the_host_is_refused():
    optimizer = optim.SGD([randn(3).cuda()], capturable=True)
    run(optimizer, 1)
    optimizer.param_groups[0]["lr"] = 0.1
    with pytest.raises(RuntimeError, match="not on the device"):
        captured(optimizer)


def test_a_rate_is_checked_on_its_way_to_the_device():
    optimizer = optim.SGD([randn(3).cuda()], capturable=True)
    optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.raises(ValueError, match="nan"):
        run(optimizer, 1)


@pytest.mark.parametrize("save", ["state_dict", "plain_state_dict"])
def test_a_checkpoint_has_plain_rates(save):
    ours = optim.AdamW([randn(3).cuda()], lr=0.1, capturable=True, fused=True)
    optim.lr_scheduler.ExponentialLR(ours, 0.5)
    run(ours, 1)
    (group,) = getattr(ours, save)()["param_groups"]
    assert [(type(group[key]), group[key]) for key in ("lr", "initial_lr")] == [(float, 0.1)] * 2
    assert ours.param_groups[0]["lr"].is_cuda


@pytest.fixture
def mesh():
    """With one rank, no collective needs a real back end."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("way", ["state_dict", "dcp", "dcp as saved"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"state_dtype": "int8", "max_grad_norm": 1.0, "ema_decay": 0.9}),
        ("Muon", {"weight_rounding": "stochastic", "accumulate": 2}),
        ("Adafactor", {}),
        ("ScheduleFreeAdamW", {}),
    ],
)
def test_offloaded_shards_step_on_the_cpu_as_plain_tensors_do(mesh, name, options, way):
    def start(is_offloaded):
        model = nn.Linear(128, 4, bias=False).bfloat16()
        if is_offloaded:
            fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy())
        optimizer = getattr(optim, name)(model.parameters(), lr=0.05, **options)
        optimizer.load_float32_state_dict(model, {"weight": randn(4, 128)})
        return model, optimizer

    def train(model, optimizer, steps):
        for step in steps:
            model.weight.grad = torch.zeros_like(model.weight)
            local(model.weight.grad).copy_(randn(4, 128, seed=step))
            optimizer.step()
        optimizer.zero_grad()
        return local(optimizer.float32_state_dict(model)["weight"])

    plain, offloaded = start(False), start(True)
    train(*offloaded, range(3))
    model, optimizer = LOADS[way](offloaded, start(True))
    assert_identical(train(model, optimizer, range(3, 6)), train(*plain, range(6)))
    assert all(value.is_cpu for value in optimizer.state[model.weight].values())
    assert "fused CPU kernel" in optimizer.explain()
    if "ema_decay" in options:
        with optimizer.averaged_weights(), plain[1].averaged_weights():
            assert_identical(local(model.weight), plain[0].weight)


@pytest.fixture
def nccl_mesh(tmp_path):
    dist.init_process_group("cuda:nccl,cpu:gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield dist.init_device_mesh("cuda", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("Adafactor", {}), ("Muon", {"allows_bfloat16": False})])
def test_a_sharded_model_trains_over_nccl_as_a_plain_one(nccl_mesh, name, options, offloads):
    results = []
    for is_sharded in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(40, 300, bias=False), nn.Tanh(), nn.Linear(300, 8, bias=False)).double().cuda()
        if is_sharded:
            fully_shard(model, mesh=nccl_mesh, **({"offload_policy": CPUOffloadPolicy()} if offloads else {}))
        optimizer = getattr(optim, name)(model.parameters(), lr=0.01, max_grad_norm=0.1, **options)
        for step in range(3):
            optimizer.zero_grad()
            model(randn(16, 40, seed=step).double().cuda()).square().mean().backward()
            optimizer.step()
        results.append([local(param).detach().cpu() for param in model.parameters()])
    torch.testing.assert_close(*results)


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)
