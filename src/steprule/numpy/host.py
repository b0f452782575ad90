"""NumPy as the engine's host."""

import os
from collections.abc import Hashable, Mapping
from typing import NoReturn

import numpy as np

from steprule.backends.arrays.library import ArrayLibrary, Tensor
from steprule.backends.cpu.threads import POOL_SIZE
from steprule.engine.geometry import Geometry, geometry
from steprule.engine.host import Host, Path
from steprule.engine.planning.probe import Probe
from steprule.engine.planning.python_probe import PythonProbe
from steprule.graph.shapes import ELEMENT, Shape, Varies
from steprule.numpy.probe import native_probe

# NumPy has no bfloat16, so state holds its bits under a name.
BFLOAT16_BITS = np.dtype([("bfloat16", np.int16)])
_NAMES = {np.dtype(name): name for name in ("float64", "float32", "float16", "int16", "int8", "uint8")}
_NAMES[BFLOAT16_BITS] = "bfloat16"


def numpy_host() -> Host:
    return Host(NumpyArrays(), NumpyGradients(), NumpyStateKeeping(), NumpyDevices())


def _local(array: Tensor) -> Tensor:
    if not isinstance(array, np.ndarray | np.generic):
        return array
    array = np.asarray(array)
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


class NumpyArrays:
    library = ArrayLibrary(np)
    local = staticmethod(_local)

    def is_array(self, value: object) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def awaits_shape(self, param: np.ndarray) -> bool:
        return False

    def is_frozen(self, param: np.ndarray) -> bool:
        return False

    def wrap(self, local: np.ndarray, param: np.ndarray, varies: Varies) -> np.ndarray:
        is_complex = param.dtype.kind == "c" and varies is ELEMENT and local.dtype == param.real.dtype
        return local.view(param.dtype)[..., 0] if is_complex else local

    def geometry(self, local: np.ndarray) -> Geometry:
        size = local.itemsize
        return geometry(local.shape, tuple(-1 if stride % size else stride // size for stride in local.strides))

    def dtype(self, local: np.ndarray) -> str:
        return _NAMES.get(local.dtype) or str(local.dtype)

    def address(self, local: np.ndarray) -> int:
        return local.ctypes.data

    place = address

    def is_plain(self, local: np.ndarray) -> bool:
        return type(local) is np.ndarray

    def has_values(self, local: np.ndarray) -> bool:
        return True

    def memory_fault(self, local: np.ndarray, written: bool) -> str | None:
        return "it is read-only" if written and not local.flags.writeable else None

    def empty(self, like: np.ndarray, dtype: str, shape: Shape | None = None) -> np.ndarray:
        # A weight may have a bfloat16 of its own, from ml_dtypes.
        own = like.dtype if like.dtype.name == "bfloat16" else BFLOAT16_BITS
        kind = own if dtype == "bfloat16" else np.dtype(dtype)
        if shape is not None:
            return np.empty(shape, kind)
        return np.empty_like(like, kind, "K" if self.geometry(like).dense else "C", subok=False)

    def assign(self, target: np.ndarray, value: Tensor) -> None:
        from_bits, to_bits = getattr(value, "dtype", None) == BFLOAT16_BITS, target.dtype == BFLOAT16_BITS
        if from_bits and not to_bits:
            value = (value.view(np.int16).astype(np.int32) << 16).view(np.float32)
        elif to_bits and not from_bits:
            target, value = target.view(np.int16), (np.asarray(value, np.float32).view(np.int32) + 0x8000) >> 16
        target[...] = value


class NumpyGradients:
    def dense(self, param: np.ndarray, grad: np.ndarray) -> np.ndarray:
        return _local(grad)

    def is_ordinary(self, grad: np.ndarray) -> bool:
        return type(grad) is np.ndarray

    def may_hide_sign(self, param: np.ndarray) -> bool:
        return False

    def is_sparse(self, grad: object) -> bool:
        return False

    def sparse_rows(self, grad: np.ndarray) -> NoReturn:
        raise TypeError("NumPy has no sparse arrays")


class NumpyStateKeeping:
    def key(self, position: int, param: np.ndarray) -> Hashable:
        return position

    def usable(self, state: Mapping[str, object], weight: np.ndarray) -> Mapping[str, object]:
        return state

    def is_shared(self, value: object) -> bool:
        if not (isinstance(value, np.ndarray) and value.flags.writeable):
            return False
        while isinstance(value, np.ndarray):
            value = value.base
        return value is not None

    def counter(self, value: Tensor, like: np.ndarray, path: Path, copy: bool = False) -> np.ndarray:
        usable = type(value) is np.ndarray and value.dtype == np.float64 and not value.ndim and value.flags.writeable
        return value if usable and not copy else np.array(value, np.float64).reshape(())

    def set_counters(self, counters: list[np.ndarray], value: float) -> None:
        for counter in counters:
            counter[...] = value


class NumpyDevices:
    def __init__(self) -> None:
        # Tools that run several processes on one machine limit threads through this variable.
        self._threads = int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or POOL_SIZE)

    def route(self, param: np.ndarray, settings: Mapping[str, object]) -> tuple[Path, str]:
        return "cpu", "dense arrays"

    def probe(self) -> Probe:
        return native_probe() or PythonProbe(NumpyArrays())

    def cpu_threads(self) -> int:
        return self._threads

    def is_on_device(self, value: object) -> bool:
        return False

    def announce_write(self, params: list[np.ndarray]) -> None:
        """NumPy has no autograd to tell."""
