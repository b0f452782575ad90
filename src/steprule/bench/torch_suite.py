"""A float32 step beside each of torch's modes, and beside the memory limit."""

from collections.abc import Iterator, Sequence
from typing import Any

from steprule.bench.contenders import arrays_of, builders, bytes_moved, clock_for, parameters, torch
from steprule.bench.contenders import has_peer as has_peer
from steprule.bench.limit import touching
from steprule.bench.shapes import SHAPES, stepped_by
from steprule.bench.timing import COMPILED, LIMIT, OURS, Call, Cell, race


def cells(
    optimizers: Sequence[str], shapes: Sequence[str], seconds: float, device: str = "cpu", compiled: bool = False
) -> Iterator[Cell]:
    for shape_set in shapes:
        for name in optimizers:
            makers, stepped = builders(name), stepped_by(name, SHAPES[shape_set])
            if not stepped:
                continue
            built = {mode: make(parameters(stepped, device)) for mode, make in makers.items()}
            steps: dict[str, Call] = {mode: optimizer.step for mode, optimizer in built.items()}
            built[OURS].step()
            steps[LIMIT] = _touching(built[OURS]) if device == "cpu" else _copying(built[OURS], device)
            if compiled:
                torch.compiler.reset()
                steps[COMPILED] = torch.compile(makers["loop"](parameters(stepped, device)).step)
            yield Cell(name, shape_set, race(steps, seconds, clock=clock_for(device)), bytes_moved(built[OURS]))


def _touching(optimizer: Any) -> Call:
    arrays = [[tensor.detach().numpy() for tensor in row] for row in arrays_of(optimizer)]
    if optimizer.rule.name == "Adafactor":
        # Its state is far smaller than the weights, and the loop takes only arrays of their size.
        arrays = [row[:2] for row in arrays]
    return touching(arrays, reads_first=optimizer.rule.name == "Lamb")


def _copying(optimizer: Any, device: str) -> Call:
    """One copy that moves as many bytes as the step."""
    source, target = torch.zeros((2, bytes_moved(optimizer) // 32 * 4), device=device)
    return lambda: target.copy_(source)
