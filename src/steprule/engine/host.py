"""What the engine needs from an array framework."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from steprule.engine.probe import DTYPE_BITS, EMPTY_ADDRESS, UNUSABLE, Probe
from steprule.kernels.array import Operations
from steprule.kernels.chunks import Table
from steprule.kernels.cpu import CpuLauncher
from steprule.storage.array import ITEM_BYTES

Path = Literal["cpu", "gpu", "array"]


class Geometry(NamedTuple):
    """Strides are in elements, and 0 along an axis of one. `dense` means no gaps and no overlap.

    `packed` are the strides that state and gradients must have: the same, or C order where these are not dense.
    `order` lists the axes from the widest packed stride to the narrowest.
    `reach` counts the places from the first element to the last. `run` is the length of the unbroken stretches of a
    view, or 0 if they do not follow each other in C order.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    packed: tuple[int, ...]
    size: int
    dense: bool
    contiguous: bool
    order: tuple[int, ...]
    reach: int
    run: int


class Sharding(NamedTuple):
    """The process groups over which a parameter is split, and whether it is split only between rows."""

    groups: tuple[Any, ...]
    by_rows: bool


@lru_cache(maxsize=4096)
def geometry(shape: tuple[int, ...], raw_strides: tuple[int, ...]) -> Geometry:
    size, axes = math.prod(shape), range(len(shape))

    def pack(order: tuple[int, ...]) -> tuple[int, ...]:
        inner = {axis: math.prod(shape[later] for later in order[at + 1 :]) for at, axis in enumerate(order)}
        return tuple(inner[axis] if size and shape[axis] > 1 else 0 for axis in axes)

    strides = tuple(raw_strides[axis] if size and shape[axis] > 1 else 0 for axis in axes)
    order = tuple(sorted(axes, key=lambda axis: -strides[axis]))
    if pack(order) == strides:
        return Geometry(tuple(shape), strides, strides, size, True, strides == pack(tuple(axes)), order, size, size)
    reach = run = 1
    for axis in reversed(axes):
        if shape[axis] > 1:
            unbroken = run == reach == strides[axis]
            run = run * shape[axis] if unbroken else run if strides[axis] >= reach else 0
            reach += (shape[axis] - 1) * abs(strides[axis])
    return Geometry(tuple(shape), strides, pack(tuple(axes)), size, False, False, tuple(axes), reach, run)


class Host(ABC):
    """A "local" array is one that kernels can use: this process's shard, with complex numbers as pairs of reals."""

    xp: Any
    array_type: type
    overrides: Operations = {}  # noqa: RUF012

    @abstractmethod
    def probe(self) -> Probe: ...

    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def state_key(self, position: int, param: Any) -> Hashable: ...

    @abstractmethod
    def is_array(self, value: Any) -> bool: ...

    @abstractmethod
    def local(self, array: Any) -> Any: ...

    @abstractmethod
    def wrap(self, local: Any, param: Any, per_block: bool) -> Any:
        """The inverse of `local`, for the state of `param`."""

    @abstractmethod
    def geometry(self, local: Any) -> Geometry: ...

    @abstractmethod
    def dtype(self, local: Any) -> str: ...

    @abstractmethod
    def route(self, param: Any, settings: Mapping[str, Any]) -> tuple[Path, str]:
        """The path that a dense parameter takes, and why."""

    @abstractmethod
    def address(self, local: Any) -> int: ...

    @abstractmethod
    def memory_fault(self, local: Any, written: bool) -> str | None:
        """Why its elements cannot all be read, or written."""

    @abstractmethod
    def is_plain(self, local: Any) -> bool:
        """Whether the memory at its address is all there is to it."""

    @abstractmethod
    def empty(self, like: Any, dtype: str, shape: tuple[int, ...] | None = None) -> Any:
        """On the device of `like`, and with its packed strides unless a shape is given."""

    @abstractmethod
    def counter(self, value: Any, like: Any, path: Path, copy: bool) -> Any:
        """`value` as a float64 with no axes, where that path wants it. It is `value` itself if that will do."""

    @abstractmethod
    def cast(self, x: Any, dtype: str) -> Any: ...

    @abstractmethod
    def assign(self, target: Any, value: Any) -> None: ...

    @abstractmethod
    def gradient(self, param: Any, grad: Any) -> Any:
        """A dense local array."""

    def fill(self, counters: list[Any], value: float) -> None:
        for counter in counters:
            self.assign(counter, value)

    def is_strided(self, array: Any) -> bool:
        return True

    def is_shared(self, value: Any) -> bool:
        """Whether it is an array that other processes may see."""
        return False

    def usable_state(self, state: Mapping[str, Any], weight: Any) -> Mapping[str, Any]:
        """`state` with sparse arrays made dense, and without arrays that hold no values."""
        return state

    def is_sparse(self, grad: Any) -> bool:
        return False

    def sparse_rows(self, grad: Any) -> tuple[Any, Any]:
        """The distinct rows that a sparse gradient names, in order, and their local values."""
        raise NotImplementedError

    def hides_sign(self, param: Any) -> bool:
        """Whether its gradient could be a negated view that the probe cannot tell from a plain array."""
        return False

    def launcher(self, path: Path, like: Any, table: Table, sizes: Table) -> Any:
        return CpuLauncher(table, sizes, self.threads)

    def batched(self, arrays: list[Any]) -> Callable[..., Any] | None:
        """A function that applies one of torch's operations, by name, to lists of arrays like these."""
        return None

    def is_on_device(self, value: Any) -> bool:
        """Whether reading this number would wait for a device."""
        return False

    def sharding(self, param: Any) -> Sharding | None:
        return None

    def add_up(self, totals: list[tuple[Sharding | None, Any]]) -> Any:
        """The sum over all processes, given this one's for each batch."""
        return sum(total for _, total in totals)

    def announce_write(self, params: list[Any]) -> None:  # noqa: B027
        """Called before these parameters change."""

    def check_memory(self, local: Any, written: bool) -> None:
        if fault := self.memory_fault(local, written):
            raise ValueError(fault)

    def describe(self, array: Any, written: bool) -> tuple[int, int]:
        """The address and layout for the probe, in plain Python."""
        if not (self.is_array(array) and self.is_plain(array)) or self.memory_fault(array, written):
            return 0, UNUSABLE
        shape, dtype = self.geometry(array), self.dtype(array)
        if dtype not in ITEM_BYTES:
            return 0, UNUSABLE
        layout = hash((shape.shape, shape.strides, array.device)) & ~DTYPE_BITS
        return self.address(array) if shape.size else EMPTY_ADDRESS, layout | (list(ITEM_BYTES).index(dtype) + 1)

    def fit(self, local: Any, like: Any, dtype: str, copy: bool = False) -> Any:
        """`local` with the device and packed strides of `like`, copied only if need be."""
        fits = not copy and self.dtype(local) == dtype and local.device == like.device
        if fits and self.is_plain(like):
            fits = self.is_plain(local) and self.geometry(local).strides == self.geometry(like).packed
        if fits:
            return local
        fitted = self.empty(like, dtype)
        self.assign(fitted, local)
        return fitted
