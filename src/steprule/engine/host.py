"""What the engine needs from a framework: a small protocol for each job.

A "local" array is one that kernels can use: this process's shard, with complex numbers as pairs of reals.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from steprule.backends.arrays.library import ArrayLibrary, Tensor
from steprule.backends.chunks import Table
from steprule.backends.launcher import Calculator, Launcher, Scalar
from steprule.engine.geometry import Geometry
from steprule.engine.planning.probe import Probe
from steprule.graph.shapes import Shape, Varies
from steprule.program import Program

# The back end that steps a parameter: the CPU kernel, the Triton kernel, or the framework's own operations.
Path = Literal["cpu", "gpu", "array"]


class Arrays(Protocol):
    """Looks at arrays, and makes them."""

    library: ArrayLibrary

    def is_array(self, value: object) -> bool: ...

    def local(self, array: Tensor) -> Tensor: ...

    def awaits_shape(self, param: Tensor) -> bool:
        """Whether it belongs to a lazy module that has not run yet."""

    def is_frozen(self, param: Tensor) -> bool: ...

    def wrap(self, local: Tensor, param: Tensor, varies: Varies) -> Tensor:
        """The inverse of `local`, for a piece of the state of `param`."""

    def geometry(self, local: Tensor) -> Geometry: ...

    def dtype(self, local: Tensor) -> str: ...

    def address(self, local: Tensor) -> int: ...

    def place(self, local: Tensor) -> int | None:
        """Where it starts, in bytes, on a scale that shows overlap. None for an array with no memory of its own."""

    def is_plain(self, local: Tensor) -> bool:
        """Whether the memory at its address is all there is to it."""

    def has_values(self, local: Tensor) -> bool:
        """False for an array that has only a shape."""

    def memory_fault(self, local: Tensor, written: bool) -> str | None:
        """Why its elements cannot all be read, or written."""

    def empty(self, like: Tensor, dtype: str, shape: Shape | None = None) -> Tensor:
        """On the device of `like`, and with its packed strides unless a shape is given."""

    def assign(self, target: Tensor, value: Tensor | float) -> None: ...


class Gradients(Protocol):
    """Turns the gradients that users give into ones that kernels can read."""

    def dense(self, param: Tensor, grad: Tensor) -> Tensor:
        """A dense local array."""

    def is_ordinary(self, grad: Tensor) -> bool:
        """Whether it is dense, and of the framework's own array type."""

    def may_hide_sign(self, param: Tensor) -> bool:
        """Whether its gradient could be a negated view that the probe cannot tell from a plain array."""

    def is_sparse(self, grad: object) -> bool: ...

    def sparse_rows(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The distinct rows that a sparse gradient names, in order, and their local values."""


class StateKeeping(Protocol):
    """How the framework's optimizers keep their state."""

    def key(self, position: int, param: Tensor) -> Hashable:
        """The parameter's key in the optimizer's `state`."""

    def usable(self, state: Mapping[str, object], weight: Tensor) -> Mapping[str, object]:
        """`state` with sparse arrays made dense, and without arrays that hold no values."""

    def is_shared(self, value: object) -> bool:
        """Whether it is an array that other processes may see."""

    def counter(self, value: Scalar, like: Tensor, path: Path, copy: bool = False) -> Tensor:
        """`value` as a float64 with no axes, where that path wants it. It is `value` itself if that will do."""

    def set_counters(self, counters: list[Tensor], value: float) -> None: ...


class Devices(Protocol):
    """Chooses a back end, and gives the means to run it."""

    def route(self, param: Tensor, settings: Mapping[str, object]) -> tuple[Path, str]:
        """The path that a dense parameter takes, and why."""

    def probe(self) -> Probe: ...

    def cpu_threads(self) -> int: ...

    def is_on_device(self, value: object) -> bool:
        """Whether reading this number would wait for a device."""

    def announce_write(self, params: list[Tensor]) -> None:
        """Called before these parameters change."""


class Gpu(Protocol):
    """The means to run the "gpu" path, on the device of `like`."""

    def fault(self, program: Program, like: Tensor, clips: bool) -> str | None:
        """Why the program's kernels cannot be used there."""

    def launcher(self, program: Program, table: Table, written: Callable[[], object], like: Tensor) -> Launcher:
        """`like` is one of the parameters. `written` gives the arrays that the table points to just now."""

    def calculator(self, like: Tensor) -> Calculator: ...


class Split(NamedTuple):
    """The processes among which a parameter is cut up, and the axis along which it is."""

    peers: Hashable
    axis: int


# Empty for a parameter that is replicated. A plain array has None in its place.
Sharding = tuple[Split, ...]


class Processes(Protocol):
    """Adds up what several processes hold. Each of them must make the same calls in the same order."""

    @property
    def norm_peers(self) -> Hashable | None:
        """Those that hold other parameters altogether, and share a norm for clipping with this process."""

    def are_several(self) -> bool: ...

    def sharding(self, param: Tensor) -> Sharding | None: ...

    def hides_shards(self, param: Tensor) -> bool:
        """Whether it looks like a plain array, but is part of one whose other parts cannot be reached."""

    def check_whole(self, param: Tensor, program: Program, clips: bool) -> None:
        """Raises ValueError if it `hides_shards` that the step needs."""

    def add_numbers(self, numbers: Sequence[Scalar], peers: Hashable) -> Sequence[Scalar]: ...

    def add_arrays(self, arrays: Sequence[Tensor], peers: Hashable) -> None:
        """In place, and in one exchange."""

    def count_sharers(self, param: Tensor) -> int:
        """How many processes hold a different part of it."""

    def map_whole_matrices(self, function: Callable[[Tensor], Tensor], stack: Tensor, param: Tensor) -> Tensor:
        """`stack` has shards of matrices that are split like `param`. Each process gets some of them whole."""


class Host(NamedTuple):
    arrays: Arrays
    gradients: Gradients
    state: StateKeeping
    devices: Devices
    # None for a framework that knows only one process.
    processes: Processes | None = None
    gpu: Gpu | None = None
