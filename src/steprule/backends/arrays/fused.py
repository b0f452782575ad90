"""An array library's own fused optimizer, as a stand-in for the part of a program's graph that it computes."""

from collections.abc import Callable
from typing import NamedTuple

from steprule.graph.symbols import Symbol
from steprule.program import SCALE, STEP, Program, trace_update
from steprule.rules import Variant
from steprule.storage.halves import read_float

COUNT = STEP.load() + 1


class FusedStep(NamedTuple):
    """`call(gradients, *arrays, *numbers)` turns `before` into `after` in place. It takes a list for each array.

    It may be used while the `condition` holds. Of its `numbers`, only COUNT may have a value for each tensor.
    """

    gradient: Symbol
    before: tuple[Symbol, ...]
    after: tuple[Symbol, ...]
    numbers: tuple[Symbol, ...]
    condition: Symbol
    call: Callable[..., None]


def fused_step(
    program: Program, computed: Variant, numbers: tuple[Symbol, ...], condition: Symbol, call: Callable[..., None]
) -> FusedStep | None:
    """For a `call` that takes the weight and then the slots, and follows the variant that is `computed`.

    Equal expressions are one symbol. So the two graphs say whether that is exactly what the program does.
    """
    if computed.slots != program.variant.slots:
        return None
    gradient = SCALE * read_float(program.grad_sum if program.accumulates else program.grad)
    update = trace_update(computed, program.weight, program.state, gradient, COUNT, resolution=0.0)
    after = (update.weight, *update.state.values())
    if not set(after) <= set(program.update[-1][-1].body):
        return None
    before = (program.weight.read(), *map(program.state.read, computed.slots))
    return FusedStep(gradient, before, after, numbers, condition, call)
