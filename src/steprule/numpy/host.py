"""NumPy arrays, as the engine needs to see them."""

import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from steprule.engine.host import Geometry, Host, Path, geometry
from steprule.engine.probe import Probe
from steprule.kernels.threads import POOL_SIZE
from steprule.numpy.probe import native_probe

# NumPy has no bfloat16, so state holds its bits under a name.
BFLOAT16_BITS = np.dtype([("bfloat16", np.int16)])
_NAMES = {np.dtype(name): name for name in ("float64", "float32", "float16", "int16", "int8", "uint8")}
_NAMES[BFLOAT16_BITS] = "bfloat16"


class NumpyHost(Host):
    xp, array_type = np, np.ndarray

    def __init__(self) -> None:
        # Tools that run several processes on one machine limit threads through this variable.
        self._threads = int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or POOL_SIZE)

    def probe(self) -> Probe:
        return native_probe() or Probe(self.describe)

    def threads(self) -> int:
        return self._threads

    def state_key(self, position: int, param: Any) -> Hashable:
        return position

    def is_array(self, value: Any) -> bool:
        return isinstance(value, np.ndarray | np.generic)

    def local(self, array: Any) -> Any:
        if not self.is_array(array):
            return array
        array = np.asarray(array)
        return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array

    def wrap(self, local: Any, param: Any, per_block: bool) -> Any:
        is_complex = param.dtype.kind == "c" and not per_block and local.dtype == param.real.dtype
        return local.view(param.dtype)[..., 0] if is_complex else local

    def geometry(self, local: Any) -> Geometry:
        size = local.itemsize
        return geometry(local.shape, tuple(-1 if stride % size else stride // size for stride in local.strides))

    def dtype(self, local: Any) -> str:
        return _NAMES.get(local.dtype) or str(local.dtype)

    def route(self, param: Any, settings: Mapping[str, Any]) -> tuple[Path, str]:
        return "cpu", "dense arrays"

    def address(self, local: Any) -> int:
        return local.ctypes.data

    def is_plain(self, local: Any) -> bool:
        return type(local) is np.ndarray

    def is_shared(self, value: Any) -> bool:
        if not (isinstance(value, np.ndarray) and value.flags.writeable):
            return False
        while isinstance(value, np.ndarray):
            value = value.base
        return value is not None

    def memory_fault(self, local: Any, written: bool) -> str | None:
        return "it is read-only" if written and not local.flags.writeable else None

    def empty(self, like: Any, dtype: str, shape: tuple[int, ...] | None = None) -> Any:
        kind = dtype if dtype != "bfloat16" else like.dtype if like.dtype.name == dtype else BFLOAT16_BITS
        if shape is not None:
            return np.empty(shape, kind)
        return np.empty_like(like, kind, "K" if self.geometry(like).dense else "C", subok=False)

    def counter(self, value: Any, like: Any, path: Path, copy: bool) -> Any:
        usable = type(value) is np.ndarray and value.dtype == np.float64 and not value.ndim and value.flags.writeable
        return value if usable and not copy else np.array(value, np.float64).reshape(())

    def cast(self, x: Any, dtype: str) -> Any:
        return np.asarray(x).astype(dtype, copy=False)

    def assign(self, target: Any, value: Any) -> None:
        if getattr(value, "dtype", None) == BFLOAT16_BITS != target.dtype:
            value = (value.view(np.int16).astype(np.int32) << 16).view(np.float32)
        if target.dtype == BFLOAT16_BITS != getattr(value, "dtype", None):
            target, value = target.view(np.int16), (np.asarray(value, np.float32).view(np.int32) + 0x8000) >> 16
        target[...] = value

    def gradient(self, param: Any, grad: Any) -> Any:
        return self.local(grad)
