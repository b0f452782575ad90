"""Holds Ctrl-C back while a step is half done."""

# `signal` wraps these functions to give enums, which takes as long as a small model's whole step.
import _signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def uninterrupted() -> Iterator[None]:
    handler = _signal.getsignal(_signal.SIGINT)
    # Python runs handlers only in the main thread.
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[Any] = []
    _signal.signal(_signal.SIGINT, lambda *details: arrived.append(details))
    try:
        yield
    finally:
        _signal.signal(_signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
