"""One parameter's entry in a plan."""

from dataclasses import dataclass, field

from steprule.backends.arrays.library import Tensor
from steprule.engine.inputs import ParamState, StepInputs
from steprule.engine.planning.gradients import Handling
from steprule.engine.planning.routing import Route
from steprule.engine.state.sharing import WorkingCopy
from steprule.graph.shapes import Shape
from steprule.program import Program
from steprule.storage.bits import ITEM_BYTES


@dataclass(slots=True)
class Entry:
    """`index` counts within the step's own list of parameters, and `position` within the whole optimizer."""

    param: Tensor
    name: str
    index: int
    position: int
    group: int
    route: Route
    handling: Handling
    # What the kernel reads under each key: the user's own state, unless some of it is private.
    state: ParamState = field(default_factory=dict)
    scratch: dict[str, Tensor] = field(default_factory=dict)
    shares_memory: bool = False
    working_copies: list[WorkingCopy] = field(default_factory=list)
    # Set while values that the user wrote over 8-bit state wait for their step, which takes them as floats.
    compact_program: Program | None = None
    noise_seed: int = 0

    def was_replaced(self, inputs: StepInputs) -> bool:
        return inputs.params[self.index] is not self.param

    @property
    def noise_key(self) -> int:
        """What kernels read as POSITION, to give this tensor rounding noise of its own."""
        return self.position + self.noise_seed

    @property
    def whole_shape(self) -> Shape:
        """Over all shards, with a complex number as two reals."""
        local = self.route.geometry.shape
        return (*self.param.shape, *local[self.param.ndim :]) if self.route.sharding else local

    @property
    def span(self) -> int:
        """The bytes from the weight's first element to the end of its last."""
        return self.route.geometry.reach * ITEM_BYTES[self.route.program.weight_dtype]
