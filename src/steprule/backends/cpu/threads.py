"""When a step may use Numba's threads. With OpenMP they are the threads that torch has just used for `backward`."""

import multiprocessing
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import numba

from steprule.backends.cpu.native import call64, compile_cached

POOL_SIZE: int = numba.config.NUMBA_NUM_THREADS
ELEMENTS_PER_THREAD = 32768
# A generous bound on serial time. A parallel step that takes longer was waiting for a core.
_SERIAL_SECONDS_PER_ELEMENT = 2e-9
_STALL_SECONDS, _LONG_STEP_SECONDS, _LONGEST_PAUSE_SECONDS = 5e-4, 1e-2, 1.0


class _Pool:
    def __init__(self) -> None:
        # Some of Numba's threading layers abort when two threads enter at once.
        self.lock = threading.Lock()
        self.serial_until = 0.0


_pool = _Pool()
_WHOLE_POOL = nullcontext()
_step_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_forking = threading.local()


def step_lock() -> threading.RLock:
    """A lock that a fork waits for, so that the child inherits neither a held lock nor half a step."""
    lock = threading.RLock()
    _step_locks[id(lock)] = lock
    return lock


def _before_fork() -> None:
    _forking.held = ExitStack()
    for reference in _step_locks.valuerefs():
        if lock := reference():
            _forking.held.enter_context(lock)


def _after_fork() -> None:
    _forking.held.close()


def _after_fork_in_child() -> None:
    _after_fork()
    # OpenMP's threads do not survive a fork.
    _pool.serial_until = float("inf")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child)


@cache
def start_pool() -> None:
    if sys.platform == "darwin":
        # There Numba's OpenMP is a second runtime beside torch's, and the two can crash each other.
        numba.config.THREADING_LAYER_PRIORITY = ["tbb", "workqueue", "omp"]
    # Starting the pool resets OpenMP's thread count, which torch shares, but only for the thread that does it.
    start_method = multiprocessing.get_start_method(allow_none=True)
    starter = threading.Thread(target=numba.get_num_threads)
    starter.start()
    starter.join()
    # It also settles the start method, which the user may yet want to choose.
    multiprocessing.set_start_method(start_method, force=True)


@contextmanager
def _team_of(threads: int) -> Iterator[None]:
    """A team of the caller's size spares OpenMP from resizing it twice a step."""
    before = numba.get_num_threads()
    numba.set_num_threads(threads)
    try:
        yield
    finally:
        numba.set_num_threads(before)


def _spread(work: int, job: int, threads: int) -> int:
    for thread in numba.prange(threads):
        call64(work, (job, thread, threads))
    return 0


@cache
def _load_spread() -> Any:
    start_pool()
    whole = numba.int64
    return compile_cached(numba.cfunc, whole(whole, whole, whole), _spread, parallel=True)


def run_with_threads(run: Callable[..., None], args: tuple[float, ...], elements: int, limit: int) -> None:
    """Calls `run(*args, threads, spread)`. Given several threads, `spread(work, job, threads)` runs `work` on each."""
    threads = min(limit, POOL_SIZE, elements // ELEMENTS_PER_THREAD)
    if threads < 2 or time.perf_counter() < _pool.serial_until or _pool.lock.locked():
        run(*args, 1, 0)
        return
    with _pool.lock:
        spread = _load_spread().address
        began = time.perf_counter()
        with _team_of(limit) if limit < POOL_SIZE else _WHOLE_POOL:
            run(*args, threads, spread)
    ended, serial_seconds = time.perf_counter(), elements * _SERIAL_SECONDS_PER_ELEMENT
    stall = ended - began - serial_seconds
    if stall > _STALL_SECONDS and serial_seconds < _LONG_STEP_SECONDS:
        _pool.serial_until = ended + min(20 * stall, _LONGEST_PAUSE_SECONDS)
