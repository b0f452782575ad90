"""Turns a missing optional dependency into an error that names the extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{error.name} is not installed. It comes with steprule's '{extra}' extra: "
            f'run pip install ".[{extra}]" in a clone of steprule.'
        ) from error
