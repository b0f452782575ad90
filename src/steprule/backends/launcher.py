"""What the engine and a compiling back end need of each other."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from steprule.graph.passes import Pass

# A Python number, or an array of one number on a device, where reading it would mean waiting.
Scalar = Any


class Controls(NamedTuple):
    """The values of the program's CONTROLS."""

    scale: Scalar = 1.0
    go: Scalar = True
    window_ends: Scalar = True


class SettingsTable(Protocol):
    """A row of numbers for each group. The cells in `on_device` are device arrays, and are NaN in `table`."""

    table: NDArray[np.float64]
    on_device: dict[tuple[int, int], Scalar]

    def host_address(self) -> int:
        """Of a table with every cell filled in."""


class Launcher(Protocol):
    """Runs a program's passes on all the tensors of an address table. Its owner keeps the addresses true."""

    def run(self, each: Pass, settings: SettingsTable, controls: Controls) -> None: ...

    def totals(self, each: Pass) -> Sequence[Scalar]:
        """The `tensor_totals` of the pass's last run, over all the tensors. A GPU gives each as an array of shares."""


class Calculation(NamedTuple):
    """A function from numbers to a tuple of `results` numbers, which can also be traced on symbols.

    On a device its parameters are float64, but for the `singles`. Each of the `sums` may be given as shares to add up.
    """

    function: Callable[..., tuple[Scalar, ...]]
    results: int
    singles: tuple[str, ...] = ()
    sums: tuple[str, ...] = ()


class Calculator(Protocol):
    """Runs calculations on a device, each in one launch."""

    def number(self, value: Scalar) -> Scalar:
        """`value` as a float64 on the device. It is `value` itself if that will do."""

    def run(self, calculation: Calculation, lasting: Sequence[Scalar], others: Sequence[Scalar]) -> Sequence[Scalar]:
        """The first results replace the `lasting` arguments, in place. The rest hold until the next such run."""
