"""Small tasks and helpers that the tests of `compare` share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import steprule
from steprule.compare import Entrant

SMALL = {"steps": 20, "trials": 4, "seeds": 3, "workers": 0, "quiet": True}


def noisy_bowl(trial):
    """Real optimizers on a quadratic, with noise in the gradient."""
    weights = np.random.default_rng(trial.seeds.weights).normal(size=4)
    noise = np.random.default_rng(trial.seeds.batches).normal(size=(trial.steps, 4))
    trial.fingerprint(batches=noise)
    optimizer = trial.optimizer.numpy([weights])
    for step in range(1, trial.steps + 1):
        optimizer.step([weights + 0.1 * noise[step - 1]])
        trial.report(step, val_loss=weights @ weights, test_loss=weights @ weights + 1)


def scripted(name, score, space=None):
    """An entrant that trains nothing: its loss is `score(lr, trial)`. It goes with the task `read_script`."""
    return Entrant(name, lambda lr=1e-3: lambda trial: score(lr, trial), space=space or {"lr": (1e-4, 1.0)})


def read_script(trial):
    loss = trial.optimizer.optax()(trial)
    trial.report(trial.steps, **(loss if isinstance(loss, dict) else {"val_loss": loss}))


def noise(trial, stream=0):
    return np.random.default_rng([trial.seeds.batches, stream]).normal()


def valley(name, floor, spread=0.01, best=1e-2):
    """A scripted entrant whose loss is a parabola in the log of the rate, plus noise for each seed."""
    stream = sum(name.encode())
    return scripted(name, lambda lr, trial: floor + np.log10(lr / best) ** 2 / 4 + spread * noise(trial, stream))


def runs(result, entrant, *phases):
    return [run for run in result.results["runs"] if run["entrant"] == entrant and run["phase"] in phases]


def by_name(result):
    return {entrant["name"]: entrant for entrant in result.results["entrants"]}


def run_files(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("runs/*.json")}


def study(task, optimizers, out, **options):
    return steprule.compare(task, optimizers, out=out, **SMALL | options)


def saved_metrics(folder):
    """All that a study found, without the times and versions."""
    results = json.loads((Path(folder) / "results.json").read_text())
    runs = [(run["id"], run["settings"], run["seeds"], run["metrics"], run["hashes"]) for run in results["runs"]]
    return runs, results["comparisons"], results["answer"]


def start(*words, **options):
    command = [sys.executable, "-m", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
