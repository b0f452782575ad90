"""Finds and imports the user's code, and tells it from a library's."""

import contextlib
import functools
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from steprule.compare.errors import StudyError, TaskError

# Keeps a file such as code.py from displacing an installed module.
MODULE_PREFIX = "_steprule_user_"


@dataclass(frozen=True)
class Reference:
    """A name in a Python file, written `file.py:name`."""

    path: Path
    name: str

    def load(self) -> Any:
        module = _import_file(self.path)
        if not hasattr(module, self.name):
            raise StudyError(f"{self.path} defines no {self.name!r}.")
        return getattr(module, self.name)


def parse_reference(text: str) -> Reference | None:
    """None if the text does not name a Python file."""
    file, _, name = (part.strip() for part in text.rpartition(":"))
    if not file and name.endswith(".py"):
        raise StudyError(f"Say what to take from {name}, as in {name}:task.")
    if not file.endswith(".py"):
        return None
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise StudyError(f"There is no file {file}.")
    return Reference(path, name)


def is_users(module: ModuleType | None) -> bool:
    """Whether a module is the user's own source, and so is neither installed on the workers nor fixed by a version."""
    attributes = vars(module) if isinstance(module, ModuleType) else {}
    name, file = attributes.get("__name__", ""), attributes.get("__file__")
    if name == "__main__":
        return True
    if name.partition(".")[0] == "steprule" or not isinstance(file, str) or not file.endswith(".py"):
        return False
    path = Path(file)
    installed = {"site-packages", "dist-packages"} & set(path.parts) or path.is_relative_to(_standard_library())
    return path.is_absolute() and not installed


@contextlib.contextmanager
def as_script(path: Path | None) -> Iterator[None]:
    """A file that calls `parse_args()` gets its own defaults, not our command line."""
    words = sys.argv
    sys.argv = words if path is None else [str(path)]
    try:
        yield
    finally:
        sys.argv = words


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")


def _import_file(path: Path) -> ModuleType:
    name = MODULE_PREFIX + path.stem.replace(".", "_")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        with as_script(path):
            spec.loader.exec_module(module)
    except SystemExit as error:
        raise StudyError(
            f"{path} exits when it is imported ({error.code}). It is given no arguments: if it parses any, give them "
            'defaults, or move that code under `if __name__ == "__main__":`.'
        ) from None
    except Exception as error:
        raise TaskError(f"Importing {path} failed:\n\n{traceback.format_exc()}") from error
    return module
