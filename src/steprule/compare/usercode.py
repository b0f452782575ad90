"""Finds the user's code, and packs it so that a worker on another machine can run it."""

import functools
import importlib.util
import io
import marshal
import pickle
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from steprule.compare.errors import StudyError, TaskError

CACHED_FUNCTION = type(functools.cache(print))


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


def pack(value: Any) -> bytes:
    """Pickles a value together with the user's functions, classes and data that it refers to."""
    import cloudpickle

    class Packer(cloudpickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            # A cached function pickles by name, which a worker without the user's files could not look up.
            if isinstance(item, CACHED_FUNCTION) and is_users(sys.modules.get(item.__module__)):
                return _cached, (item.__wrapped__, item.cache_parameters())
            # Unlike cloudpickle, marshal keeps the name of the file, which a traceback needs.
            if isinstance(item, CodeType):
                return marshal.loads, (marshal.dumps(item),)
            return super().reducer_override(item)

    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        m for name, m in list(sys.modules.items()) if is_users(m) and m.__name__ == name and name not in registered
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        buffer = io.BytesIO()
        Packer(buffer).dump(value)
        return buffer.getvalue()
    except (pickle.PicklingError, TypeError) as error:
        raise StudyError(
            f"The task cannot be sent to worker processes: {error}. "
            "Create that object inside the task, or set workers to 0 to run in this process."
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@functools.cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib")


def _import_file(path: Path) -> ModuleType:
    # The prefix keeps a file such as code.py from displacing an installed module.
    name = f"_steprule_user_{path.stem.replace('.', '_')}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise TaskError(f"Importing {path} failed:\n\n{traceback.format_exc()}") from error
    return module
