"""Runs a calculation on single numbers as a Triton kernel."""

import inspect
from collections.abc import Sequence
from functools import cache
from types import ModuleType

import torch

from steprule.backends.launcher import Calculation, Scalar
from steprule.backends.triton.device import GpuDevice
from steprule.backends.triton.graphs import Recording
from steprule.backends.triton.kernels import Launch, load_kernels
from steprule.backends.triton.printer import Printer, add_up, module_text
from steprule.backends.triton.uploads import Argument
from steprule.graph.symbols import leaf, lift, ordered


def parameters_of(calculation: Calculation) -> list[str]:
    return list(inspect.signature(calculation.function).parameters)


def calculation_text(calculation: Calculation) -> str:
    """`calculate` takes a pointer for each argument, with a count for a sum, then one for each result."""
    names, printer = parameters_of(calculation), Printer("x", "float64", "[1]", {})
    results = [lift(result) for result in calculation.function(*map(leaf, names))]
    parameters, body = [], ["only = tl.arange(0, 1)"]
    for name in names:
        if name in calculation.sums:
            parameters += [f"{name}_at", f"{name}_count"]
            body += add_up(f"{name}_value", f"{name}_at", f"{name}_count")
        else:
            parameters.append(f"{name}_at")
            body.append(f"{name}_value = tl.load({name}_at + only).to(tl.float64)")
    body += printer.assign(ordered(results), lambda symbol: f"{symbol.detail}_value")
    # Every warp must have read an argument before any warp replaces it.
    body.append("tl.debug_barrier()")
    for at, result in enumerate(results):
        parameters.append(f"result{at}")
        body.append(f"tl.store(result{at} + only, {printer.name(result)})")
    return module_text({f"calculate({', '.join(parameters)})": body})


@cache
def _kernels_of(calculation: Calculation) -> ModuleType:
    return load_kernels(calculation_text(calculation))


class _LoadedCalculation:
    def __init__(self, calculation: Calculation, gpu: GpuDevice) -> None:
        device = gpu.device
        self._launch, self._sums = Launch(_kernels_of(calculation).calculate, 1, gpu), calculation.sums
        self._arguments = {
            name: Argument(device, torch.float32 if name in calculation.singles else torch.float64)
            for name in parameters_of(calculation)
        }
        self.results = torch.empty(calculation.results, dtype=torch.float64, device=device).unbind()

    def launch(self, arguments: Sequence[Scalar], results: Sequence[torch.Tensor], recording: Recording) -> None:
        passed: list[torch.Tensor | int] = []
        if recording is not None:
            recording += results
        for (name, cell), value in zip(self._arguments.items(), arguments, strict=True):
            pointer = cell.holding(value, recording)
            passed += [pointer, pointer.numel()] if name in self._sums else [pointer]
        self._launch(*passed, *results)


class TritonCalculator:
    def __init__(self, gpu: GpuDevice) -> None:
        self._gpu, self._device = gpu, gpu.device
        self._loaded: dict[Calculation, _LoadedCalculation] = {}

    def number(self, value: Scalar) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.to(self._device, torch.float64)
        return torch.full((), value, dtype=torch.float64, device=self._device)

    def run(self, calculation: Calculation, lasting: Sequence[Scalar], others: Sequence[Scalar]) -> Sequence[Scalar]:
        if calculation not in self._loaded:
            self._loaded[calculation] = _LoadedCalculation(calculation, self._gpu)
        loaded, kept = self._loaded[calculation], list(map(self.number, lasting))
        results = [*kept, *loaded.results[len(kept) :]]
        with self._gpu.made_current():
            loaded.launch([*kept, *others], results, self._gpu.graphs.recording())
        return results
