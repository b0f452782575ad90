"""The one adapter for array libraries. NumPy, torch, JAX and TensorFlow each subclass it where they differ."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from steprule.backends.arrays.device import Device, Tensor
from steprule.graph.operations import COMPARISONS

Operations = dict[str, Callable[..., Tensor]]


class ArrayLibrary:
    """`xp` is a module with NumPy's function names."""

    def __init__(self, xp: Any) -> None:
        self.xp = xp
        self._operations: dict[str, Operations] = {}

    def device_of(self, x: Tensor) -> Device | None:
        """None unless the array can be stepped in pieces, through views of it."""
        return _NUMPYS_DEVICE if type(x) is np.ndarray else None

    def strides(self, x: Tensor) -> tuple[int, ...]:
        return x.strides

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        """`x` may be a Python number."""
        return self.xp.asarray(x, dtype=getattr(self.xp, dtype))

    def bitcast(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(self.xp, dtype))

    def constant(self, number: float, dtype: str, like: Tensor) -> Tensor:
        """An array with no axes that can meet `like`."""
        return self.cast(number, dtype)

    def add_along(self, x: Tensor, axes: tuple[int, ...] | None) -> Tensor:
        """These axes stay, with the extent 1. None adds up everything, and leaves no axis."""
        if axes is None:
            return self.xp.sum(x)
        return self.xp.sum(x, axis=axes, keepdims=True) if axes else x

    def waits_for_launches(self, x: Tensor) -> bool:
        return False

    def transposed(self, x: Tensor) -> Tensor:
        return self.xp.swapaxes(x, -1, -2)

    def joined(self, stacks: list[Tensor], room: Tensor | None = None) -> Tensor:
        """This and the next three may leave their result in `room`."""
        return stacks[0] if len(stacks) == 1 else self.xp.concatenate(stacks, out=room)

    def product(self, left: Tensor, right: Tensor, room: Tensor | None = None) -> Tensor:
        return left @ right if room is None else self.xp.matmul(left, right, out=room)

    def add_product(
        self, keep: float, x: Tensor, scale: float, left: Tensor, right: Tensor, room: Tensor | None = None
    ) -> Tensor:
        result = self.product(left, right, room)
        if scale != 1:
            result *= scale
        result += keep * x
        return result

    def add_identity(self, x: Tensor, scale: float, room: Tensor | None = None) -> Tensor:
        return x + scale * self.xp.eye(x.shape[-1], dtype=x.dtype)

    def has_bfloat16(self, like: Tensor) -> bool:
        """Whether this array's device multiplies bfloat16 matrices in hardware."""
        return False

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A library that traces may wrap the function that steps one tensor, to trace it once for each shape."""
        return function

    def overrides(self) -> Operations:
        """The element-wise operations that differ from NumPy's."""
        return {}

    def operations(self, precision: str) -> Operations:
        """Each element-wise operation, on arrays of this precision. Some of its arguments may be Python numbers."""
        if precision not in self._operations:
            self._operations[precision] = self._usual_operations(precision) | self.overrides()
        return self._operations[precision]

    def _usual_operations(self, precision: str) -> Operations:
        xp = self.xp

        def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
            if isinstance(a, int | float) and isinstance(b, int | float):
                a = self.constant(a, {bool: "bool", int: "int32", float: precision}[type(a)], condition)
            return xp.where(condition, a, b)

        def ratio(a: Tensor, b: Tensor) -> Tensor:
            if isinstance(b, float):
                return a / b if b else xp.zeros_like(a)
            # Dividing by 1 in the unused branch keeps derivatives finite.
            zero = b == 0
            return xp.where(zero, 0.0, a / xp.where(zero, 1.0, b))

        return {
            **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "pow", "xor", *COMPARISONS)},
            **{op: getattr(xp, op) for op in ("abs", "sqrt", "exp", "log", "maximum", "minimum")},
            **dict.fromkeys(("div", "quick_div"), operator.truediv),
            "and": operator.and_,
            "or": operator.or_,
            "shl": operator.lshift,
            "shr": operator.rshift,
            "where": where,
            "add_scaled": lambda x, a, scale: x + scale * a,
            "add_product": lambda x, a, b, scale: x + scale * a * b,
            "add_quotient": lambda x, a, b, scale: x + scale * a / b,
            "ratio": ratio,
            "flush": lambda x, smallest: xp.where(xp.abs(x) < smallest, 0.0, x),
            "to_int": lambda x: self.cast(x, "int32"),
            "to_real": lambda n: self.cast(n, precision),
            "to_bits": lambda x: self.bitcast(self.cast(x, "float32"), "int32"),
            "from_bits": lambda bits: self.cast(self.bitcast(bits, "float32"), precision),
        }


NUMPY = ArrayLibrary(np)
_NUMPYS_DEVICE = Device(NUMPY)
