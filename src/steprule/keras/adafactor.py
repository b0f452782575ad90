"""What Keras's own Adafactor has and the rule lacks: an idle argument, and three variables for every weight."""

from typing import Any

import numpy as np

from steprule.keras.names import stepped
from steprule.keras.state import StatefulOptimizer

_STOCK_ORDER = ("row_var", "col_var", "variance")


class StockAdafactor(StatefulOptimizer):
    def _configure(self, arguments: dict[str, Any]) -> None:
        relative_step = arguments.pop("relative_step", True)
        super()._configure(arguments)
        self.relative_step = relative_step

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "relative_step": self.relative_step}

    def load_own_variables(self, store: Any) -> None:
        """Ours keeps no variable of a matrix's size, so a stock file has more than there is a place for."""
        indices = stepped(self._trainable_variables) if self.built else []
        places = [self.held.arrays[at].get(key) for at in indices for key in _STOCK_ORDER]
        own = {id(place) for place in places}
        places = [*(variable for variable in self._stock_variables() if id(variable) not in own), *places]
        if len(store.keys()) != len(places):
            return super().load_own_variables(store)
        pairs = [(place, np.asarray(store[str(at)])) for at, place in enumerate(places) if place is not None]
        self._assign_saved([place for place, _ in pairs], [_with_kept_axis(value, place) for place, value in pairs])


def _with_kept_axis(value: np.ndarray, place: Any) -> np.ndarray:
    """Keras drops the axis that it takes a mean over."""
    shape = tuple(place.shape)
    return value.reshape(shape) if value.squeeze().shape == tuple(n for n in shape if n != 1) else value
