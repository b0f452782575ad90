"""Threads, forks, interrupts and the disk cache."""

import gc
import os
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_identical, parameters, python, randn, run

import steprule.numpy
import steprule.torch as optim
from steprule.backends.cpu import kernel, threads
from steprule.backends.cpu.launcher import CpuLauncher
from steprule.engine.planning import planner

ONE_STEP = """
import numpy as np, steprule.numpy
weights = np.zeros(200_000, np.float32)
steprule.numpy.SGD([weights], lr=0.5).step([np.ones_like(weights)])
print(weights.mean())
"""


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, original = [], CpuLauncher.run
    monkeypatch.setattr(CpuLauncher, "run", lambda *args: calls.append(args[1]) or original(*args))
    return calls


def test_many_groups_take_one_call_and_a_schedule_compiles_nothing(kernel_calls):
    optimizer = optim.AdamW([{"params": [randn(9)], "weight_decay": at % 2 / 10} for at in range(200)])
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    run(optimizer, 1)
    compiled, plan = len(kernel._kernels), optimizer._engine.plan
    for _ in range(5):
        scheduler.step()
        run(optimizer, 1)
    assert (len(kernel_calls), len(kernel._kernels)) == (6, compiled) and optimizer._engine.plan is plan


def test_clipping_adds_one_read_of_the_gradients(kernel_calls):
    run(optim.AdamW([randn(9), randn(9)], max_grad_norm=1.0), 1)
    assert [bool(each.stores) for each in kernel_calls] == [False, True]


def test_missing_and_replaced_tensors_need_no_new_plan():
    optimizer = optim.Adam([randn(9), randn(9)])
    first, second = run(optimizer, 1)
    plan, first.grad, second.data = optimizer._engine.plan, None, second.data.clone()
    optimizer.step()
    run(optimizer, 1)
    assert optimizer._engine.plan is plan


def test_a_late_gradient_has_only_its_own_parameter_examined(monkeypatch):
    optimizer = optim.Adam([randn(9) for _ in range(20)])
    for param in parameters(optimizer)[1:]:
        param.grad = randn(9)
    optimizer.step()
    examined, original = [], planner.fit_state
    monkeypatch.setattr(planner, "fit_state", lambda *args: examined.append(args) or original(*args))
    run(optimizer, 2)
    assert len(examined) == 1 and sorted(state["step"] for state in optimizer.state.values()) == [2] + [3] * 19


@pytest.mark.parametrize("settings", [{}, {"state_dtype": "int8", "max_grad_norm": 1.0, "accumulate": 2}], ids=str)
def test_a_step_makes_no_temporary(settings):
    weights = np.zeros(2**20, np.float32)
    optimizer, gradients = steprule.numpy.NAdam([weights], **settings), [np.ones_like(weights)]
    optimizer.step(gradients), optimizer.step(gradients)
    tracemalloc.start()
    optimizer.step(gradients), optimizer.step(gradients)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000


def test_a_torch_step_runs_no_tensor_operation():
    optimizer = optim.NAdam([randn(300), randn(5)])
    run(optimizer, 1)
    with torch.profiler.profile(acc_events=True) as profile:
        optimizer.step()
    assert [event.name for event in profile.events()] == ["Optimizer.step#NAdam.step"]


def large():
    return optim.NAdam([randn(150_000, dtype=torch.bfloat16), randn(9)], max_grad_norm=1.0, state_dtype="int8")


def test_results_do_not_depend_on_threads_and_two_callers_may_step_at_once(monkeypatch):
    monkeypatch.setattr(threads, "_STALL_SECONDS", float("inf"))
    monkeypatch.setattr(threads._pool, "serial_until", float("inf"))
    expected = run(large(), 10)
    threads._pool.serial_until = 0.0
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda _: run(large(), 10), range(2)):
            assert_identical(result, expected)


def test_two_threads_may_share_one_optimizer():
    optimizer = optim.Adam([randn(150_000)])
    (weight,) = run(optimizer, 1)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: optimizer.step(), range(99)))
    assert optimizer.state[weight]["step"] == 100


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_thread_settings_are_kept_and_a_forked_child_can_step():
    program = """
    import multiprocessing, os, torch, steprule.torch as optim
    from steprule.backends.cpu import threads
    weight = torch.zeros(400_000)
    weight.grad = torch.ones_like(weight)
    optimizer = optim.SGD([weight], lr=1.0)
    for count in (1, 2):
        torch.set_num_threads(count)
        optimizer.step()
        print(torch.get_num_threads(), threads._load_spread.cache_info().currsize)
    multiprocessing.set_start_method("spawn")
    if not os.fork():
        optimizer.step()
        os._exit(int(-weight[-1]))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(program, env={**os.environ, "NUMBA_NUM_THREADS": "4"}).split() == ["1", "0", "2", "1", "3"]


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals need the main thread")
def test_ctrl_c_waits_for_the_end_of_a_step(monkeypatch):
    optimizer, twin = (optim.Adam([randn(5), randn(5).double(), randn(4, 4).t()[:2]]) for _ in range(2))
    expected, original = run(twin, 1), CpuLauncher.run
    monkeypatch.setattr(CpuLauncher, "run", lambda *args: (original(*args), signal.raise_signal(signal.SIGINT))[0])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run(optimizer, 1)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert_identical(parameters(optimizer), expected)
    assert [state["step"] for state in optimizer.state.values()] == [1, 1, 1]


def with_cache(folder):
    return {**os.environ, "XDG_CACHE_HOME": str(folder)}


@pytest.mark.skipif(sys.platform != "linux", reason="moves the cache through XDG_CACHE_HOME")
@pytest.mark.parametrize("processes", [2, pytest.param(8, marks=pytest.mark.slow)])
def test_the_cache_is_private_and_survives_a_race_and_truncation(tmp_path, processes):
    with ThreadPoolExecutor(processes) as pool:
        assert set(pool.map(lambda _: python(ONE_STEP, env=with_cache(tmp_path)), range(processes))) == {"-0.5\n"}
    assert (tmp_path / "steprule").stat().st_mode & 0o777 == 0o700
    files = list(tmp_path.rglob("*.nb?"))
    assert files
    for file in files:
        os.truncate(file, file.stat().st_size // 2)
    assert python(ONE_STEP, env=with_cache(tmp_path)) == "-0.5\n"


def test_no_cache_folder_is_needed(tmp_path):
    (tmp_path / "file").touch()
    assert python(ONE_STEP, env=with_cache(tmp_path / "file" / "cache")) == "-0.5\n"


def test_a_processor_without_wide_vectors(tmp_path):
    program = (
        ONE_STEP.replace("200_000, np.float32", "5000, np.float16")
        .replace("SGD", "Adam")
        .replace("0.5)", "0.5, state_dtype='int8')")
    )
    assert python(program, env={**with_cache(tmp_path), "NUMBA_CPU_NAME": "generic"}) == "-0.5\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_during_another_threads_step_inherits_a_whole_step_and_can_go_on():
    code = """
        import os, signal, threading
        import numpy as np
        import steprule.numpy as optim

        weight, gradient, stop = np.zeros(500_000), np.ones(500_000), threading.Event()
        optimizer = optim.SGD([weight], lr=1.0)
        optimizer.step([gradient])

        def keep_stepping():
            while not stop.wait(1e-4):
                optimizer.step([gradient])

        thread = threading.Thread(target=keep_stepping)
        thread.start()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(60)
                optimizer.step([gradient])
                os._exit(int(weight.min() != weight.max()))
            if status := os.waitpid(child, 0)[1]:
                break
        stop.set()
        thread.join()
        print(status)
    """
    assert python(code).strip() == "0"


def test_training_does_not_import_torchs_compiler():
    program = """
    import sys, torch, steprule.torch as optim
    weight = torch.zeros(3, requires_grad=True)
    optimizer = optim.AdamW([weight])
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    weight.sum().backward()
    optimizer.step(), scheduler.step(), optimizer.zero_grad(set_to_none=False), optimizer.zero_grad()
    print("torch._dynamo" in sys.modules, weight[0] < 0)
    """
    assert python(program).split() == ["False", "tensor(True)"]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_compiling_collects_no_garbage_and_leaves_the_collector_as_it_was(monkeypatch, is_enabled):
    seen, prepare = [], kernel._Emitter.prepare
    monkeypatch.setattr(kernel, "_kernels", {})
    monkeypatch.setattr(kernel._Emitter, "prepare", lambda *args: seen.append(gc.isenabled()) or prepare(*args))
    if not is_enabled:
        gc.disable()
    try:
        run(optim.SGD([torch.zeros(3)]), 1)
        assert (seen, gc.isenabled()) == ([False], is_enabled)
    finally:
        gc.enable()
