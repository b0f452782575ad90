"""The arithmetic of a step's decisions. It runs as it stands on Python numbers, and is traced into a GPU's kernels.

Each function's first results are the new values of its first arguments, which last from step to step.
"""

import math

from steprule.backends.launcher import Calculation, Scalar
from steprule.graph.functions import where
from steprule.graph.reductions import SHRINK, squares


def _where(condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(condition, bool):
        return a if condition else b
    return where(condition, a, b)


def _root(plain: Scalar, shrunk: Scalar, shrink: Scalar) -> Scalar:
    return _where(plain < math.inf, plain**0.5, shrunk**0.5 / shrink)


def admit(
    overflows: Scalar, pending: Scalar, loss_scale: Scalar, overflow: Scalar, batches: Scalar, window: Scalar
) -> tuple[Scalar, ...]:
    """Counts `batches` into the window unless they overflowed.

    Then come the factor for the batch and whether it fits, and the factor for the window's sum and whether it is full.
    """
    fits = overflow == 0
    count = pending + _where(fits, batches, 0)
    ends = count >= window
    return (
        overflows + _where(fits, 0, 1),
        _where(ends, 0, count),
        1 / loss_scale,
        fits,
        1 / _where(ends, count, 1),
        ends,
    )


def add_squares(
    plain_sum: Scalar, shrunk_sum: Scalar, plain: Scalar, shrunk: Scalar, shrink: Scalar, factor: Scalar
) -> tuple[Scalar, Scalar]:
    """Adds some gradients' squares, which were shrunk by `shrink`, to float64 sums, as if multiplied by `factor`."""
    more_plain, more_shrunk = squares(_root(plain, shrunk, shrink) * factor, "float64")
    return plain_sum + more_plain, shrunk_sum + more_shrunk


def clip(
    bad_norms: Scalar, last_norm: Scalar, scale: Scalar, go: Scalar, fits: Scalar, limit: Scalar, padding: Scalar,
    plain_sum: Scalar, shrunk_sum: Scalar, plain: Scalar, shrunk: Scalar, shrink: Scalar, factor: Scalar,
) -> tuple[Scalar, ...]:  # fmt: skip
    """Ends with `add_squares`'s arguments. Gives the new `scale`, and a `go` that needs a finite norm too."""
    norm = _root(*add_squares(plain_sum, shrunk_sum, plain, shrunk, shrink, factor), SHRINK["float64"])
    is_due = go != 0
    acts = is_due & (norm < math.inf)
    shown_norm = _where(fits != 0, _where(is_due, norm, last_norm), math.inf)
    excess = _where(norm + padding > limit, (norm + padding) / limit, 1.0)
    return bad_norms + (is_due ^ acts), shown_norm, scale / excess, acts


# GradScaler's two tensors are float32.
ADMIT = Calculation(admit, 6, singles=("loss_scale", "overflow"))
ADD_SQUARES = Calculation(add_squares, 2, sums=("plain", "shrunk"))
CLIP = Calculation(clip, 4, sums=("plain", "shrunk"))
