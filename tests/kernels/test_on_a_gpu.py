"""What only a real device can show. `make test-gpu` runs these."""

import pytest
import torch
from support import parameters, randn, run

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
