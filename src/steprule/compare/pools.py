"""Where runs are carried out. A pool is a function from runs to their records, in the order that they finish."""

import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import islice

from joblib import cpu_count
from joblib.externals.loky import ProcessPoolExecutor

from steprule.compare import worker
from steprule.compare.errors import TaskError
from steprule.compare.packing import pack
from steprule.compare.search import Record, Run

Pool = Callable[[list[Run]], Iterator[Record]]
CRASHES_IN_A_ROW = 3


def open_pool(job: worker.Job, workers: int | None, scheduler: str | None) -> AbstractContextManager[Pool]:
    if workers == 0:
        return nullcontext(lambda runs: map(job.execute, runs))
    key, packed_job = f"steprule-{uuid.uuid4().hex}", pack(job)
    if scheduler is not None:
        from steprule.compare.cluster import cluster_pool

        return cluster_pool(scheduler.strip(), key, packed_job)
    return closing(_LocalPool(key, packed_job, workers, job.threads))


class _LocalPool:
    """Joblib's process pool. Even one worker is a process of its own, so that it has the same thread limits."""

    def __init__(self, key: str, packed_job: bytes, workers: int | None, threads: int) -> None:
        self._key = key
        self._workers = workers or max(1, cpu_count() // threads)
        self._start = lambda: ProcessPoolExecutor(
            self._workers,
            initializer=worker.start_local_worker,
            initargs=(key, packed_job, os.getpid()),
            env=worker.thread_variables(threads),
        )
        self._executor = self._start()

    def __call__(self, runs: list[Run]) -> Iterator[Record]:
        pending = {run.id: run for run in runs}
        crashes = 0
        while pending:
            try:
                for record in self._carry_out(list(pending.values())):
                    del pending[record["id"]]
                    crashes = 0
                    yield record
            except BrokenExecutor as error:
                crashes += 1
                if crashes == CRASHES_IN_A_ROW:
                    raise TaskError(
                        f"A worker died {crashes} times in a row. If memory is short, use fewer workers.\n\n{error}"
                    ) from None
                self.close()
                self._executor = self._start()

    def _carry_out(self, runs: list[Run]) -> Iterator[Record]:
        # The executor stops cleanly only while all that it was given fits its queue, which holds two runs a worker.
        waiting = iter(runs)
        submitted: set[Future[Record]] = set()
        while True:
            for run in islice(waiting, 2 * self._workers - len(submitted)):
                submitted.add(self._executor.submit(worker.execute_installed, self._key, run))
            if not submitted:
                return
            done, submitted = wait(submitted, return_when=FIRST_COMPLETED)
            # Finished runs are handed over before any failure is raised.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                yield future.result()

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)
