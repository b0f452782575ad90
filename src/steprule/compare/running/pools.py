"""Where runs are carried out. A pool is a function from runs to their records, in the order that they finish."""

import os
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import AbstractContextManager, closing, nullcontext

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from steprule.compare.design.runs import Record, Run
from steprule.compare.errors import TaskError
from steprule.compare.running import worker
from steprule.compare.running.machines import Machines
from steprule.compare.usercode.packing import pack

Pool = Callable[[list[Run]], Iterator[Record]]
MAX_CRASHES = 3  # of one run


def open_pool(job: worker.Job, machines: Machines) -> AbstractContextManager[Pool]:
    if machines.workers == 0:
        return nullcontext(lambda runs: map(job.execute, runs))
    key, packed_job = f"steprule-{uuid.uuid4().hex}", pack(job)
    if machines.scheduler is not None:
        from steprule.compare.running.cluster import cluster_pool

        return cluster_pool(machines.scheduler.strip(), key, packed_job)
    return closing(_LocalPool(key, packed_job, machines))


class _LocalPool:
    """A process for each worker, started when it is first needed. Each has its own executor, so its own environment."""

    def __init__(self, key: str, packed_job: bytes, machines: Machines) -> None:
        self._key, self._packed_job, self._machines = key, packed_job, machines
        self._workers = machines.workers or len(machines.gpus) or max(1, cpu_count() // machines.threads)
        self._executors: dict[int, ProcessPoolExecutor] = {}

    def __call__(self, runs: list[Run]) -> Iterator[Record]:
        waiting, idle = deque(runs), deque(range(self._workers))
        running: dict[Future[Record], tuple[int, Run]] = {}
        crashes: Counter[str] = Counter()
        while waiting or running:
            while waiting and idle:
                number, run = idle.popleft(), waiting.popleft()
                running[self._submit(number, run)] = number, run
            done, _ = wait(running, return_when=FIRST_COMPLETED)
            # Finished runs are handed over before any failure is raised.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                number, run = running.pop(future)
                idle.appendleft(number)
                try:
                    yield future.result()
                except BrokenExecutor as error:
                    crashes[run.id] += 1
                    if crashes[run.id] == MAX_CRASHES:
                        raise TaskError(
                            f"A worker died {MAX_CRASHES} times on {run.entrant} at {run.settings}. "
                            f"If memory is short, use fewer workers.\n\n{error}"
                        ) from None
                    waiting.appendleft(run)

    def close(self) -> None:
        for executor in self._executors.values():
            executor.shutdown(kill_workers=True)

    def _submit(self, number: int, run: Run) -> Future[Record]:
        if number in self._executors:
            try:
                return self._executors[number].submit(worker.execute_installed, self._key, run)
            except BrokenExecutor:
                self._executors[number].shutdown(kill_workers=True)
        environment = worker.thread_variables(self._machines.threads)
        if gpus := self._machines.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = gpus[number % len(gpus)]
        self._executors[number] = ProcessPoolExecutor(
            1,
            initializer=worker.start_local_worker,
            initargs=(self._key, self._packed_job, os.getpid()),
            env=environment,
        )
        return self._executors[number].submit(worker.execute_installed, self._key, run)
