"""What only a real device can show. `make test-gpu` runs these."""

import gc

import pytest
import torch
from support import assert_identical, parameters, randn, run

import steprule.torch as optim

pytestmark = pytest.mark.gpu
FEATURES = [{}, {"max_grad_norm": 1.0, "state_dtype": "int8"}, {"accumulate": 2, "max_grad_norm": 1.0}]


def build(**settings):
    return optim.NAdam([randn(64, 128).cuda(), randn(7).cuda()], **settings)


@pytest.mark.parametrize("reloaded", [False, True])
@pytest.mark.parametrize("settings", FEATURES, ids=str)
def test_a_cuda_graph_replays_under_a_schedule(settings, reloaded):
    graphed, eager = build(capturable=True, **settings), build(**settings)
    schedulers = [optim.lr_scheduler.ExponentialLR(optimizer, 0.7) for optimizer in (graphed, eager)]
    run(graphed, 2), run(eager, 2)
    if reloaded:
        graphed.load_state_dict(graphed.state_dict())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for step in range(2, 8):
        for static, param in zip(parameters(graphed), run(eager, 1, step), strict=True):
            static.grad.copy_(param.grad)
        graph.replay()
        schedulers[0].step(), schedulers[1].step()
    torch.testing.assert_close(parameters(graphed), parameters(eager))


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
@pytest.mark.parametrize("ending", ["new plan", "loaded", "new memory", "deleted"])
def test_a_graph_owns_all_that_it_writes(name, ending):
    if ending == "deleted" and not hasattr(torch.cuda.CUDAGraph, "get_currently_capturing_graph"):
        pytest.skip("with this torch, the optimizer holds the graph's memory")
    weights = [randn(64, 96).cuda(), randn(300, 40).cuda()]
    optimizer = getattr(optim, name)(weights, capturable=True, max_grad_norm=1.0, state_dtype="int8")
    grads = [weight.grad for weight in run(optimizer, 1)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    if ending == "new plan":
        optimizer.add_param_group({"params": [randn(128, 128).cuda()]})
    elif ending == "loaded":
        optimizer.load_state_dict(optimizer.state_dict())
    elif ending == "new memory":
        for weight in weights:
            weight.data = weight.data.clone()
    run(optimizer, 1)
    if ending == "deleted":
        del optimizer, weights
    gc.collect()
    # These fill every small block that has been freed.
    others = [torch.full((size,), 7.0, device="cuda") for size in (12000, 6144, 1024) * 20 + (128,) * 600]
    graph.replay()
    assert len(grads) == 2 and (torch.cat(others) == 7).all()


@pytest.mark.parametrize("name", ["Adafactor", "Lamb", "Muon"])
def test_a_graph_replays_a_rule_with_several_stages(name):
    graphed, eager = (
        getattr(optim, name)([randn(64, 96).cuda(), randn(300, 40).cuda()], lr=0.01, capturable=True) for _ in range(2)
    )
    run(graphed, 1), run(eager, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for _ in range(3):
        graph.replay(), eager.step()
    torch.testing.assert_close(parameters(graphed), parameters(eager))


@pytest.mark.parametrize("name", ["Adafactor", "Lamb", "Muon"])
def test_totals_repeat_bit_for_bit_and_never_wait(name):
    results = []
    for _ in range(2):
        optimizer = getattr(optim, name)([randn(3000, 160).cuda(), randn(70, 5000).cuda()], max_grad_norm=1.0)
        results.append(run(optimizer, 1))
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_identical(*results)


@pytest.mark.parametrize("settings", FEATURES, ids=str)
def test_a_step_never_waits_for_the_device(settings):
    optimizer, scaler = build(lr=torch.tensor(0.01, device="cuda"), fused=True, **settings), torch.amp.GradScaler()
    start = [param.clone() for param in run(optimizer, 2)]
    scaler.scale(torch.ones((), device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            for param in parameters(optimizer):
                param.grad = torch.randn_like(param)
            scaler.step(optimizer)
            scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(start[0], parameters(optimizer)[0])


@pytest.mark.parametrize("tensors", [2, 900, 2000])
def test_new_rates_and_addresses_are_sent_behind_a_busy_device(tensors):
    """torch's own check for waits cannot see one inside the driver."""
    busy, idle = (optim.SGD([torch.zeros(4, device="cuda") for _ in range(tensors)], momentum=0.5) for _ in range(2))
    grads = [torch.full((tensors, 4), size, device="cuda") for size in (1.0, 2.0, 3.0)]
    for optimizer in (idle, busy):
        for step, rows in enumerate(grads):
            if optimizer is busy and step == 1:
                torch.cuda._sleep(2 * 10**9)
            optimizer.param_groups[0]["lr"] = 0.1 * (step + 1)
            for param, row in zip(parameters(optimizer), rows, strict=True):
                param.grad = row
            optimizer.step()
            if optimizer is idle:
                torch.cuda.synchronize()
    assert not torch.cuda.current_stream().query()
    assert_identical(parameters(busy), parameters(idle))


def test_state_follows_a_parameter_and_devices_mix():
    moving, still = (optim.Adam([randn(300), randn(5)], max_grad_norm=1.0) for _ in range(2))
    weight = parameters(moving)[0]
    for step, device in enumerate(["cpu", "cuda", f"cuda:{torch.cuda.device_count() - 1}", "cpu"]):
        weight.grad, weight.data = None, weight.data.to(device)
        run(moving, 1, step)
        assert moving.state[weight]["exp_avg"].device == weight.device
    torch.testing.assert_close(parameters(moving), run(still, 4))


def test_kernels_run_on_the_current_stream():
    optimizer, twin = build(), build()
    run(optimizer, 1), run(twin, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        parameters(optimizer)[0].grad.fill_(1)
        optimizer.step()
    torch.cuda.synchronize()
    parameters(twin)[0].grad.fill_(1)
    twin.step()
    torch.testing.assert_close(parameters(optimizer), parameters(twin))
