"""How the moving average of a weight is held, and how it advances."""

from steprule.graph.functions import where
from steprule.graph.leaves import Array, Setting, Stores
from steprule.graph.shapes import TENSOR
from steprule.graph.symbols import Symbol, lift
from steprule.storage.noise import Noise
from steprule.storage.weights import WeightFormat

AVERAGE, AVERAGE_REMAINDER = "weight_average", "weight_average_remainder"
# The optimizer's updates since it began to average. The first of them copies the weight.
AVERAGE_COUNT = Array("weight_average_count", "float64", TENSOR)
AVERAGE_DECAY = Setting("decay of the average")


class AverageFormat(WeightFormat):
    """A plain float, or for Keras, which needs the weight's dtype, 16 bits and a remainder."""

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype, compact=False)
        self.visible = Array(AVERAGE, dtype)
        self.remainder = None if self.visible.is_real else Array(AVERAGE_REMAINDER, "int16")
        self.arrays = (self.visible, self.remainder) if self.remainder else (self.visible,)

    def set_to(self, value: Symbol) -> Stores:
        # No bit is dropped, so the noise goes unused.
        return self.write(value, Noise(lift(0)))

    def advance(self, weight: Symbol) -> Stores:
        """Adding a share of the difference keeps a weight that stands still exactly equal to its average."""
        decay, old = AVERAGE_DECAY.load(), self.read()
        remembers = AVERAGE_COUNT.load() * decay > 0
        return self.set_to(where(remembers, old + (1 - decay) * (weight - old), weight))
