"""What a step decides for all tensors at once: whether to act, and by what to scale the gradients.

Whatever depends on the gradients is a Python number on the CPU. On a GPU it stays a device array, so that the step
never waits, and is updated in place, so that a replayed CUDA graph carries it from step to step.
"""

import math
import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from steprule.backends.launcher import Controls, Scalar
from steprule.engine.host import Host
from steprule.engine.inputs import Group
from steprule.engine.options import PENDING
from steprule.engine.planning.stages import PlannedStage
from steprule.graph.reductions import SHRINK, squares

# torch's clip_grad_norm_ adds this to the norm. The other frameworks add nothing.
_TORCHS_PADDING = 1e-6
# A sum of squares at the two scales of `reductions.squares`.
Squares = Sequence[Scalar]


class LossScaling(NamedTuple):
    """From GradScaler: what the gradients have been multiplied by, and whether none of them overflowed."""

    scale: Scalar
    fits: Scalar


def is_known_false(condition: Scalar) -> bool:
    """A condition on a device is never known."""
    return isinstance(condition, bool) and not condition


class Decisions:
    def __init__(self, host: Host) -> None:
        self._arrays, self._processes, self._has_warned = host.arrays, host.processes, False
        self.grad_norm: Scalar | None = None
        self.overflows: Scalar = 0
        self.bad_norms: Scalar = 0

    def note_overflow(self, first_group: Group) -> None:
        """For one that is known on the host, where nothing else of the step needs to run."""
        self.overflows += 1
        self.grad_norm = None if first_group["max_grad_norm"] is None else math.inf

    def unscale(self, scaling: LossScaling) -> Controls:
        """For the batch at hand, which is left out if it overflowed."""
        self.overflows = self._carried(self.overflows, self.overflows + self._where(scaling.fits, 0, 1))
        return Controls(1 / scaling.scale, go=scaling.fits, window_ends=scaling.fits)

    def count_batch(self, first_group: Group, added: Scalar, flush: bool) -> Controls:
        """For the window's sum, to which a batch has just been `added`, or not. It acts once the window is full."""
        before = first_group.get(PENDING, 0)
        count = before + added
        ends = count >= (1 if flush else first_group["accumulate"])
        first_group[PENDING] = self._carried(before, self._where(ends, 0, count))
        if self._arrays.is_array(count):
            count = self._arrays.library.cast(count, "float64")
        return Controls(1 / self._where(ends, count, 1.0), go=ends, window_ends=ends)

    def measured_norm(self, measurement: PlannedStage, scale: Scalar) -> Scalar:
        """The norm of all gradients in all processes, from the totals of the `measurement` that has just run."""
        by_peers: dict[tuple[Hashable, ...], Squares] = {}
        for batch, each in measurement.runs:
            # Each process unscales its own, because their loss scales may differ.
            norm = self._root(batch.totals(each), batch.program.precision) * scale
            peers = tuple(split.peers for split in batch.entries[0].route.sharding or ())
            by_peers[peers] = _added(by_peers.get(peers), squares(norm, "float64"))
        # A replicated tensor counts once, because only the processes among which it is split add theirs up.
        whole = None
        for all_peers, part in by_peers.items():
            whole = _added(whole, self._across(all_peers, part))
        others = self._processes.norm_peers if self._processes else None
        return self._root(self._across([others] if others else [], whole or (0.0, 0.0)), "float64")

    def _across(self, all_peers: Sequence[Hashable], part: Squares) -> Squares:
        for peers in all_peers:
            assert self._processes
            part = self._processes.add_numbers(part, peers)
        return part

    def _root(self, totals: Squares, precision: str) -> Scalar:
        plain, shrunk = totals
        return self._where(plain < math.inf, plain**0.5, shrunk**0.5 / SHRINK[precision])

    def clip(self, first_group: Group, controls: Controls, norm: Scalar) -> Controls:
        """Scales the gradients down to `max_grad_norm`, and skips the step if their norm is not finite."""
        if self.grad_norm is None:
            self.grad_norm = norm
        else:
            self.grad_norm = self._carried(self.grad_norm, self._where(controls.go, norm, self.grad_norm))
        go = controls.go & (norm < math.inf)
        self.bad_norms = self._carried(self.bad_norms, self.bad_norms + (controls.go ^ go))
        limit = float(first_group["max_grad_norm"])
        padded = norm + (_TORCHS_PADDING if first_group["convention"] == "torch" else 0.0)
        return Controls(controls.scale / self._where(padded > limit, padded / limit, 1.0), go, controls.window_ends)

    def skipped_steps(self) -> int:
        """On a GPU this waits for the device, and is where a skipped step is first reported."""
        bad_norms = int(self.bad_norms)
        if bad_norms and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The gradient norm was not finite, so a step was skipped. `skipped_steps` counts any more of these.",
                RuntimeWarning,
                stacklevel=2,
            )
        return bad_norms + int(self.overflows)

    def _where(self, condition: Scalar, a: Scalar, b: Scalar) -> Scalar:
        if isinstance(condition, bool):
            return a if condition else b
        return self._arrays.library.xp.where(condition, a, b)

    def _carried(self, old: Scalar, new: Scalar) -> Scalar:
        if not self._arrays.is_array(old):
            return new
        self._arrays.assign(old, new)
        return old


def _added(first: Squares | None, second: Squares) -> Squares:
    if first is None:
        return second
    if hasattr(first[0], "device") and hasattr(second[0], "device"):
        second = [number.to(first[0].device) for number in second]
    return [a + b for a, b in zip(first, second, strict=True)]
