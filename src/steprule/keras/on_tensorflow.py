"""On TensorFlow, the step is array operations in the graph."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from steprule.backends.arrays.library import ArrayLibrary, Operations, Tensor
from steprule.keras.optimizer import RuleOptimizer, value_of


def _matched(operation: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow would read a Python number as 32 bits wide, whatever the other operand."""

    def call(*args: Any) -> Any:
        *condition, a, b = args
        dtype = a.dtype if tf.is_tensor(a) else b.dtype if tf.is_tensor(b) else None
        return operation(*condition, tf.convert_to_tensor(a, dtype), tf.convert_to_tensor(b, dtype))

    return call


class _TensorFlow(ArrayLibrary):
    def cast(self, x: Tensor, dtype: str) -> tf.Tensor:
        # Converting first makes an embedding's IndexedSlices dense, with repeated rows summed.
        return tf.cast(tf.convert_to_tensor(x, dtype_hint=dtype), dtype)

    def bitcast(self, x: tf.Tensor, dtype: str) -> tf.Tensor:
        return tf.bitcast(x, dtype)

    def transposed(self, x: tf.Tensor) -> tf.Tensor:
        return tf.linalg.matrix_transpose(x)

    def overrides(self) -> Operations:
        return {
            "ratio": _matched(tf.math.divide_no_nan),
            "shl": _matched(tf.bitwise.left_shift),
            "shr": _matched(tf.bitwise.right_shift),
        }


_NUMPY_NAMES = SimpleNamespace(
    **{name: getattr(tf.math, name) for name in ("abs", "sqrt", "exp", "expm1", "log")},
    **{name: _matched(getattr(tf, name)) for name in ("maximum", "minimum", "where")},
    eye=tf.eye,
    sum=tf.reduce_sum,
    zeros_like=tf.zeros_like,
)


class BackendOptimizer(RuleOptimizer):
    adds_in_place = True
    library = _TensorFlow(_NUMPY_NAMES)

    def _for_each_variable(self, variables: Sequence[Any], change: Callable[[Any], None]) -> None:
        def on_each_replica(strategy: Any) -> None:
            for variable in variables:
                strategy.extended.update(value_of(variable), change, group=False)

        tf.__internal__.distribute.interim.maybe_merge_call(on_each_replica, self._distribution_strategy)
