"""Short hashes of arrays and of code, which tell whether two runs or two plans are the same."""

import ast
import dis
import functools
import hashlib
import inspect
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

import steprule
from steprule.compare.errors import StudyError
from steprule.compare.usercode.loading import is_users

# Ends the key of a hash that covers what a library's model or data set holds. Format 1 had no such keys.
CONTENTS = " (contents)"


def digest(*parts: Any) -> str:
    """A hash of text, numbers, and arrays or tensors of any framework, nested in lists and dicts."""
    hasher = hashlib.sha256()
    for chunk in _chunks(parts):
        hasher.update(chunk)
    return hasher.hexdigest()[:16]


def _chunks(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        yield from _chunks(list(value.items()))
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _chunks(item)
    elif hasattr(value, "__array__"):
        array = _as_array(value)
        yield repr(array.shape).encode()
        yield repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    else:
        yield repr(value).encode() + b","


def _as_array(value: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if torch.nn.parameter.is_lazy(value):
        return np.empty(0)
    # As bytes, because NumPy lacks some of torch's types.
    return value.detach().cpu().to_dense().contiguous().flatten().view(torch.uint8).numpy()


def file_fingerprints(path: Path) -> dict[str, str]:
    """A hash for a Python file and for each file that it imports from its folder, found without running any.

    Comments, layout and line ends do not count.
    """
    found: dict[str, str] = {}
    pending = [path]
    while pending:
        file = pending.pop()
        name = file.relative_to(path.parent).as_posix()
        if name not in found:
            try:
                tree = ast.parse(file.read_bytes(), file)
            except (SyntaxError, ValueError) as error:
                raise StudyError(f"{file} is not valid Python: {error}") from error
            found[name] = digest(ast.unparse(tree))
            pending += (f for f in _imported_files(tree, file, path.parent) if f.is_relative_to(path.parent))
    return found


def _imported_files(tree: ast.AST, file: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        relative = isinstance(node, ast.ImportFrom) and node.level
        for alias in node.names:
            place = file.parents[relative - 1] if relative else root
            for part in filter(None, f"{getattr(node, 'module', None) or ''}.{alias.name}".split(".")):
                place /= part
                yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


def code_fingerprints(function: Any) -> dict[str, str]:
    """A hash for a live function and for each of the user's functions, classes and values that it refers to.

    The rest of a script or notebook does not count. Models and torch's data sets count by what they hold, and a
    library's other objects by their name alone.
    """
    walk = _CodeWalk()
    walk.record("definition", function)
    found = walk.found
    for name, holders in walk.holders.items():
        inside = _CodeWalk(opens_holders=True)
        inside.record(name, holders)
        found[name + CONTENTS] = digest(inside.found)
    return found


class _CodeWalk:
    def __init__(self, opens_holders: bool = False) -> None:
        self.found: dict[str, str] = {}
        # A library's models and data sets, by the name under which they were met.
        self.holders: dict[str, list[Any]] = {}
        self._opens_holders = opens_holders
        self._names: list[str] = []
        # Holding each object keeps its id from being used again.
        self._visited: dict[int, Any] = {}

    def record(self, name: str, value: Any) -> None:
        self._names.append(name)
        description = self._describe(value)
        self._names.pop()
        self.found[name] = digest(self.found.get(name), description)

    def _describe(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | complex | str | bytes | range | PurePath):
            return value
        if isinstance(value, Enum):
            return repr(value)
        if id(value) in self._visited and not isinstance(value, tuple):
            return "seen above"
        self._visited[id(value)] = value
        if isinstance(value, Mapping):
            return [[self._describe(key), self._describe(item)] for key, item in value.items()]
        if isinstance(value, list | tuple):
            return [self._describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(digest(self._describe(item)) for item in value)
        if isinstance(value, functools.partial):
            return self._describe([value.func, value.args, value.keywords])
        if isinstance(value, MethodType):
            return self._describe([value.__func__, value.__self__])
        if isinstance(value, property):
            return self._describe(value.fget)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, self._describe(value.co_consts)]
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._describe_class(value)
        if hasattr(value, "__array__"):
            return value
        if hasattr(value, "__wrapped__") and not _defined_by_user(value):
            return self._describe(value.__wrapped__)
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, steprule.Rule):
            return self._describe([value.name, value.update, repr(value.state), value.conventions])
        plain = is_dataclass(value) or isinstance(value, Namespace | SimpleNamespace)
        if plain or is_users(sys.modules.get(type(value).__module__)):
            return self._describe([type(value), getattr(value, "__dict__", None)])
        # A library's objects hold caches and addresses, which differ between processes.
        contents = _contents(value)
        if contents is not None and self._opens_holders:
            return self._describe([type(value), contents])
        if contents is not None:
            self.holders.setdefault(self._names[-1], []).append(value)
        return self._describe(type(value))

    def _describe_class(self, value: type) -> Any:
        if not is_users(sys.modules.get(value.__module__)):
            return f"{value.__module__}.{value.__qualname__}"
        members = {key: item for key, item in vars(value).items() if callable(item) or key[:1] != "_"}
        return self._describe([value.__bases__, members])

    def _describe_function(self, function: FunctionType) -> Any:
        if not _defined_by_user(function):
            return f"{function.__module__}.{function.__qualname__}"
        instructions = list(_instructions(function.__code__))
        names = {step.argval for step in instructions if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        attributes = {step.argval for step in instructions if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        used = {name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())}
        for name, value in (used | dict(inspect.getclosurevars(function).nonlocals)).items():
            self.record(name, value)
            if isinstance(value, ModuleType) and is_users(value):
                for attribute in sorted(attributes & vars(value).keys()):
                    self.record(f"{name}.{attribute}", getattr(value, attribute))
        return self._describe([function.__code__, function.__defaults__, function.__kwdefaults__])


def _contents(value: Any) -> Any:
    """The settings, parts and arrays of a torch or Keras model, or of a torch data set or loader. Otherwise None."""
    torch, keras = sys.modules.get("torch"), sys.modules.get("keras")
    if keras is not None and isinstance(value, keras.Layer):
        parts = getattr(value, "layers", None)
        # Keras numbers its layers' names anew whenever a notebook's cell is run again.
        return [parts or value.get_config() | {"name": None}, value.get_weights()]
    if torch is not None and isinstance(
        value, torch.nn.Module | torch.utils.data.Dataset | torch.utils.data.DataLoader
    ):
        parts = ("_modules", "_parameters", "_buffers")
        return {key: item for key, item in vars(value).items() if key in parts or (key[0] != "_" and key != "training")}
    return None


def _defined_by_user(value: Any) -> bool:
    if not isinstance(value, FunctionType):
        return False
    module = sys.modules.get(value.__globals__.get("__name__", ""))
    return module is None or is_users(module)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
