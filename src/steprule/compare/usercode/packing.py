"""Packs the user's code, so that a worker on another machine can run it."""

import functools
import io
import marshal
import pickle
import sys
from types import CodeType
from typing import Any

import cloudpickle

from steprule.compare.errors import StudyError
from steprule.compare.usercode.loading import is_users

CACHED_FUNCTION = type(functools.cache(print))


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        # A cached function pickles by name, which a worker without the user's files could not look up.
        if isinstance(item, CACHED_FUNCTION) and is_users(sys.modules.get(item.__module__)):
            return _cached, (item.__wrapped__, item.cache_parameters())
        # Unlike cloudpickle, marshal keeps the name of the file, which a traceback needs.
        if isinstance(item, CodeType):
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)


def pack(value: Any) -> bytes:
    """Pickles a value together with the user's functions, classes and data that it refers to."""
    registered = cloudpickle.list_registry_pickle_by_value()
    candidates = {name: module for name, module in sys.modules.copy().items() if name not in registered}
    modules = [module for name, module in candidates.items() if is_users(module) and module.__name__ == name]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        buffer = io.BytesIO()
        _Packer(buffer).dump(value)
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
