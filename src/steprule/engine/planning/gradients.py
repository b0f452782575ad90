"""Checks a gradient, and works out what it needs before a kernel can read it."""

from enum import Enum, auto
from typing import NamedTuple

from steprule.backends.arrays.library import Tensor
from steprule.engine.allocation import FLOATS, check_memory, laid_out_like
from steprule.engine.host import Host


class Handling(Enum):
    AS_GIVEN = auto()
    # A shard or a complex number: the probe checks what is inside.
    UNWRAPPED = auto()
    # Checked in Python, and copied into the weight's layout if need be.
    FITTED = auto()
    # Only the rows of a sparse gradient are stepped. See lazy_rows.py.
    LAZY_ROWS = auto()


class GradientForm(NamedTuple):
    """What a plan expects of a parameter's gradient. Until one has been seen, the dtype is None: the weight's."""

    dtype: str | None = None
    handling: Handling = Handling.AS_GIVEN


def check_gradient(host: Host, param: Tensor, grad: Tensor) -> None:
    if not host.arrays.is_array(grad):
        raise ValueError(f"its gradient must be an array, not {type(grad).__name__}")
    if grad.shape != param.shape:
        raise ValueError(f"its gradient has shape {tuple(grad.shape)}, not {tuple(param.shape)}")


def fit_gradient(host: Host, param: Tensor, grad: Tensor) -> Tensor:
    """A local array that is laid out like the weight."""
    check_gradient(host, param, grad)
    arrays = host.arrays
    local, weight = host.gradients.dense(param, grad), arrays.local(param)
    dtype = arrays.dtype(local)
    if dtype not in FLOATS or local.shape != weight.shape:
        raise ValueError(f"its gradient has dtype {grad.dtype}, which does not suit {param.dtype}")
    check_memory(arrays, local, written=False)
    return laid_out_like(arrays, local, weight, dtype)


def dense_form(host: Host, param: Tensor, grad: Tensor) -> GradientForm:
    arrays, fitted = host.arrays, fit_gradient(host, param, grad)
    dtype = arrays.dtype(fitted)
    if fitted is grad:
        return GradientForm(dtype, Handling.AS_GIVEN)
    local = host.gradients.dense(param, grad)
    is_in_place = arrays.is_plain(local) and arrays.address(local) == arrays.address(fitted)
    return GradientForm(dtype, Handling.UNWRAPPED if is_in_place else Handling.FITTED)
