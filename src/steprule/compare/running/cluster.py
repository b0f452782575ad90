"""A pool of runs on a Dask cluster. Code, data and results all travel over the network."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from typing import Any

from steprule.compare.design.runs import Record, Run
from steprule.compare.errors import StudyError, TaskError
from steprule.compare.running.pools import Pool
from steprule.compare.running.worker import execute_installed, install, uninstall
from steprule.extras import needs_extra

with needs_extra("compare"):
    from distributed import Client, KilledWorker, WorkerPlugin, as_completed
    from distributed.comm import get_address_host_port

CONNECT_SECONDS = 10


class _JobPlugin(WorkerPlugin):
    """The scheduler keeps a plugin and hands it to every worker, including those that join later."""

    def __init__(self, key: str, packed_job: bytes) -> None:
        self.name = key
        self._packed_job = packed_job

    def setup(self, worker: Any) -> None:
        install(self.name, self._packed_job)

    def teardown(self, worker: Any) -> None:
        uninstall(self.name)


@contextmanager
def cluster_pool(address: str, key: str, packed_job: bytes) -> Iterator[Pool]:
    def carry_out(runs: list[Run]) -> Iterator[Record]:
        futures = client.map(partial(execute_installed, key), runs, key=[f"{key}-{run.id}" for run in runs])
        try:
            for _, record in as_completed(futures, loop=client.loop, with_results=True):
                if isinstance(record, CancelledError):
                    raise record
                yield record
        except (KilledWorker, CancelledError) as error:
            raise TaskError(f"The cluster could not finish a run: {error}") from None

    try:
        # A client that is given a malformed address takes a long time to shut down.
        get_address_host_port(address)
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StudyError(f"No Dask scheduler answers at {address}: {error}") from error
    with client:
        client.register_plugin(_JobPlugin(key, packed_job))
        try:
            yield carry_out
        finally:
            if client.status == "running":
                client.unregister_worker_plugin(key)
