"""Carries out one run, in this process or in a worker."""

import contextlib
import os
import pickle
import platform
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

from steprule.compare.design.entrants import Entrant
from steprule.compare.design.plan import Plan
from steprule.compare.design.runs import Record, Run
from steprule.compare.errors import TaskError
from steprule.compare.running.trial import Diverged, Trial
from steprule.compare.usercode.loading import as_script

_LIBRARIES = ("steprule", "numpy", "numba", "scipy", "torch", "jax", "optax", "keras", "tensorflow")
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "PJRT_NPROC",  # JAX
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)


@dataclass(frozen=True)
class Job:
    """What all runs of a study have in common. It is sent to each worker once."""

    plan: Plan
    task: Callable[[Trial], Any]
    entrants: dict[str, Entrant]
    threads: int
    # The file that the task was named by, if it was.
    script: Path | None = None

    def execute(self, run: Run) -> Record:
        trial = Trial(self.plan, self.entrants[run.entrant], run)
        try:
            with (
                as_script(self.script),
                _limited_threads(self.threads),
                _seeded_globals(run.seeds.weights),
                contextlib.suppress(Diverged),
            ):
                self.task(trial)
            outcome = trial.outcome()
        except (Exception, SystemExit):
            # Sent as text, since the user's exception may not survive pickling.
            raise TaskError(
                f"The task failed with {run.entrant} at {run.settings}, so this run has no score.\n\n"
                + traceback.format_exc()
            ) from None
        return run.record() | outcome | {"environment": self._environment()}

    def _environment(self) -> dict[str, str]:
        loaded = {name: getattr(sys.modules[name], "__version__", None) for name in _LIBRARIES if name in sys.modules}
        return {
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
            "threads per run": str(self.threads),
        } | {name: str(number or version(name)) for name, number in loaded.items()}


def thread_variables(threads: int) -> dict[str, str]:
    """The environment that limits the libraries which a new process has yet to load."""
    return dict.fromkeys(_THREAD_VARIABLES, str(threads))


@contextlib.contextmanager
def _limited_threads(threads: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        stack.enter_context(threadpool_limits(threads))
        yield


@contextlib.contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """A task that draws from a global generator must not depend on which runs its worker did before."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.manual_seed(seed)
        yield


# A worker's jobs by key. Each stays packed until its first run, so that a failure to load it reaches the user.
_jobs: dict[str, bytes | Job] = {}
# Frameworks keep their random state in globals, so runs in the threads of one Dask worker take turns.
_one_run_at_a_time = threading.Lock()


def install(key: str, packed_job: bytes) -> None:
    _jobs[key] = packed_job


def uninstall(key: str) -> None:
    _jobs.pop(key, None)


def execute_installed(key: str, run: Run) -> Record:
    with _one_run_at_a_time:
        job = _jobs[key]
        if isinstance(job, bytes):
            try:
                job = _jobs[key] = pickle.loads(job)
            except Exception:
                raise TaskError(f"A worker could not load the task.\n\n{traceback.format_exc()}") from None
        return job.execute(run)


def start_local_worker(key: str, packed_job: bytes, parent_id: int) -> None:
    """The parent alone answers Ctrl-C, and a worker does not outlive it even if it is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_leave_with, args=(parent_id,), daemon=True).start()
    install(key, packed_job)


def _leave_with(parent_id: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(parent_id)
        while parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.25)
    os._exit(1)
