"""However and wherever a study runs, it gives the metrics of an unbroken serial one."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
from compare.toy_tasks import saved_metrics, scripted, start, study, wait_for

from steprule.cli import main
from steprule.compare import StudyError, TaskError

pytestmark = pytest.mark.usefixtures("no_charts")

# A run stalls while its worker's GATE file is missing, so that a test can strike in the middle of a study.
TASK_FILE = """\
import functools, os, pathlib, time
import numpy as np
from shape_of_bowl import CURVATURE

@functools.cache
def curvature():
    return np.array(CURVATURE)

def task(trial):
    if log := os.environ.get("LOG"):
        with open(log, "a") as file:
            print(os.getpid(), os.environ["OMP_NUM_THREADS"], file=file)
    if trial.final and (gate := os.environ.get("GATE")):
        pathlib.Path(gate + ".reached").touch()
        while not os.path.exists(gate):
            time.sleep(0.01)
    weights = np.random.normal(size=3)
    optimizer = trial.optimizer.numpy([weights])
    for step in range(trial.steps):
        optimizer.step([curvature() * weights])
    trial.report(trial.steps, val_loss=weights @ weights)
"""
OPTIONS = ["--optimizers", "adam,", "adamw", "--steps", "20", "--trials", "4", "--seeds", "3", "--seed", "1"]


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    (folder / "mine.py").write_text(TASK_FILE)
    (folder / "shape_of_bowl.py").write_text("CURVATURE = [1.0, 0.1, 0.01]\n")
    return f"{folder}/mine.py:task"


@pytest.fixture
def serial(task, tmp_path, no_charts):
    assert main(["compare", task, *OPTIONS, "--workers", "0", "--out", str(tmp_path / "serial")]) == 0
    return saved_metrics(tmp_path / "serial")


def first_runs(serial):
    """How many runs come before the first round."""
    return sum(run_id.split("-")[1] == "0" for run_id, *_ in serial[0])


@pytest.mark.parametrize("strike", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_a_stopped_study_goes_on_and_repeats_no_finished_run(task, serial, tmp_path, monkeypatch, capsys, strike):
    out, log = tmp_path / "out", tmp_path / "log"
    words = ["compare", task, *OPTIONS, "--out", str(out)]
    process = start(
        *("steprule", *words, "--workers", 1),
        env=os.environ | {"GATE": str(tmp_path / "gate")},
        # A shell's background jobs, and so perhaps these tests, ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: len(list(out.glob("runs/*.json"))) == first_runs(serial), process)
    assert main([*words, "--workers", "0"]) == 2
    assert "Another process is writing" in capsys.readouterr().err
    process.send_signal(strike)
    # The workers hold the pipe too, so this returns only once they have gone.
    output, _ = process.communicate(timeout=300)
    if strike == signal.SIGINT:
        assert (process.returncode, "the same command goes on" in output, "Traceback" in output) == (130, True, False)

    monkeypatch.setenv("LOG", str(log))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert main([*words, "--workers", "0"]) == 0
    assert f" {first_runs(serial)} are done." in capsys.readouterr().err
    assert len(log.read_text().splitlines()) == len(serial[0]) - first_runs(serial)
    assert saved_metrics(out) == serial


def test_parallel_workers_have_one_thread_each_and_a_dead_one_is_replaced(task, serial, tmp_path, monkeypatch):
    log, gate = tmp_path / "log", tmp_path / "gate"
    for name, value in {"LOG": log, "GATE": gate, "OMP_NUM_THREADS": 8}.items():
        monkeypatch.setenv(name, str(value))
    with ThreadPoolExecutor() as background:
        running = background.submit(main, ["compare", task, *OPTIONS, "--workers", "2", "--out", str(tmp_path / "out")])
        try:
            # Both workers are at the gate once the first round has reached the second entrant.
            wait_for(lambda: running.done() or (log.exists() and log.read_text().count("\n") == first_runs(serial) + 4))
            psutil.Process(int(log.read_text().splitlines()[-1].split()[0])).kill()
        finally:
            gate.touch()
        assert running.result() == 0
    assert {line.split()[1] for line in log.read_text().splitlines()} == {"1"}
    assert saved_metrics(tmp_path / "out") == serial


def test_a_dask_cluster_survives_the_loss_of_a_worker(task, serial, tmp_path):
    # The workers start in an empty folder, and cannot import the task's files.
    (tmp_path / "elsewhere").mkdir()
    contact, gate = tmp_path / "scheduler.json", tmp_path / "gate"
    with ExitStack() as stack:

        def launch(role, *words, **environment):
            words = [f"distributed.cli.dask_{role}", *words, "--host", "127.0.0.1", "--scheduler-file", contact]
            local = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            process = stack.enter_context(
                start(*words, *local, cwd=tmp_path / "elsewhere", env=os.environ | environment)
            )
            stack.callback(process.kill)
            return process

        scheduler = launch("scheduler", "--port", 0)
        doomed = launch("worker", "--no-nanny", "--nthreads", 1, GATE=str(gate))
        launch("worker", "--no-nanny", "--nthreads", 2, GATE=str(tmp_path / "other"))
        wait_for(lambda: contact.exists() and contact.read_text().endswith("}"), scheduler)
        address = json.loads(contact.read_text())["address"]
        background = stack.enter_context(ThreadPoolExecutor())
        running = background.submit(
            main, ["compare", task, *OPTIONS, "--scheduler", address, "--out", str(tmp_path / "out")]
        )
        try:
            wait_for(lambda: running.done() or gate.with_suffix(".reached").exists(), doomed)
        finally:
            doomed.kill()
            (tmp_path / "other").touch()
        assert running.result() == 0
    assert gate.with_suffix(".reached").exists()
    assert saved_metrics(tmp_path / "out") == serial


def test_a_finished_folder_is_read_without_loading_or_drawing_anything(tmp_path):
    (tmp_path / "mine.py").write_text("from compare.toy_tasks import noisy_bowl as task\n")
    finished = study(f"{tmp_path}/mine.py:task", "adam,adamw", tmp_path / "out", seed=1)
    script = """
import sys
from steprule.cli import main
main(sys.argv[1:])
print({"compare", "torch", "jax", "keras", "numba", "matplotlib", "scipy", "joblib"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", script, "compare", "mine.py:task", *OPTIONS, "--out", tmp_path / "out"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == f"{finished}\nset()\n"


def test_an_exception_in_a_worker_is_shown_with_its_traceback(tmp_path, capsys):
    (tmp_path / "bad.py").write_text("def task(trial):\n    raise KeyError('no such column')\n")
    assert main(["compare", f"{tmp_path}/bad.py:task", "--workers", "1", "--out", str(tmp_path / "out")]) == 1
    shown = capsys.readouterr().err
    assert 'bad.py", line 2, in task' in shown
    assert "KeyError: 'no such column'" in shown


def test_each_worker_sees_its_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")

    def task(trial):
        trial.optimizer.optax()
        trial.report(1, val_loss=1, device=int(os.environ["CUDA_VISIBLE_DEVICES"]), process=os.getpid())

    result = study(task, [scripted("any", None)], tmp_path, workers=None, gpus="0, 2")
    pairs = {(run["metrics"]["device"], run["metrics"]["process"]) for run in result.results["runs"]}
    assert sorted(device for device, _ in pairs) == [4, 7]
    with pytest.raises(StudyError, match="no GPU 3: CUDA_VISIBLE_DEVICES shows 3"):
        study(task, "adam", tmp_path, workers=None, gpus=[3])


def test_a_run_that_keeps_killing_its_worker_stops_the_study(tmp_path):
    with pytest.raises(TaskError, match="A worker died 3 times on adam"):
        study(lambda trial: os._exit(1), "adam", tmp_path, workers=1)
