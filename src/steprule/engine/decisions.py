"""What a step decides for all tensors at once: whether to act, and by what to scale the gradients.

Whatever depends on the gradients is a Python number on the CPU. On a GPU it stays a device array, so that the step
never waits, and is updated in place, so that a replayed CUDA graph carries it from step to step.
"""

import math
import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from steprule.backends.launcher import Calculator, Controls, Scalar
from steprule.engine.calculations import ADD_SQUARES, ADMIT, CLIP, add_squares, admit, clip
from steprule.engine.host import Host
from steprule.engine.inputs import Group
from steprule.engine.options import PENDING
from steprule.engine.planning.entry import Entry
from steprule.engine.planning.stages import PlannedStage
from steprule.graph.reductions import SHRINK

# torch's clip_grad_norm_ adds this to the norm. The other frameworks add nothing.
_TORCHS_PADDING = 1e-6
_NO_NORM_YET = -1.0
# The last four arguments of `add_squares`: some gradients' squares at two scales, the second scale, and a factor.
Part = tuple[Scalar, Scalar, float, Scalar]
_NO_GRADIENTS: Part = (0.0, 0.0, 1.0, 1.0)


class LossScaling(NamedTuple):
    """From GradScaler: what the gradients have been multiplied by, and 0 unless some of them overflowed."""

    scale: Scalar = 1.0
    overflow: Scalar = 0.0


NO_SCALING = LossScaling()


def is_known_false(condition: Scalar) -> bool:
    """A condition on a device is never known."""
    return condition is False


class Decisions:
    def __init__(self, host: Host) -> None:
        self._host, self._has_warned = host, False
        # It is set while some parameters are stepped by a GPU's kernels.
        self._calculator: Calculator | None = None
        self._last_norm: Scalar = _NO_NORM_YET
        self._has_norm = False
        self.overflows: Scalar = 0
        self.bad_norms: Scalar = 0

    @property
    def grad_norm(self) -> Scalar | None:
        """Until it has seen a first norm, this may have to wait for the device."""
        self._has_norm = self._has_norm or bool(self._last_norm != _NO_NORM_YET)
        return self._last_norm if self._has_norm else None

    def follow(self, entries: Sequence[Entry], first_group: Group) -> None:
        """Moves to where a new plan runs. A CUDA graph must find all that lasts on the device already."""
        gpu = self._host.gpu
        param = next((entry.param for entry in entries if entry.route.path == "gpu"), None)
        self._calculator = gpu.calculator(param) if gpu and param is not None else None
        if self._calculator:
            lasting = (self.overflows, self.bad_norms, self._last_norm)
            self.overflows, self.bad_norms, self._last_norm = map(self._calculator.number, lasting)
            if first_group.get("capturable") and first_group["accumulate"] > 1:
                first_group[PENDING] = self._calculator.number(first_group.get(PENDING, 0))

    def note_overflow(self, first_group: Group) -> None:
        """For one that is known on the host, where nothing else of the step needs to run."""
        self.overflows += 1
        if first_group["max_grad_norm"] is not None:
            self._last_norm = math.inf

    def admit(self, first_group: Group, scaling: LossScaling, flush: bool) -> tuple[Controls, Controls]:
        """The controls for the batch at hand, and those for the update. With `accumulate`, that is of a full window."""
        calculator, is_array, window = self._calculator, self._host.arrays.is_array, int(first_group["accumulate"])
        pending, counts = first_group.get(PENDING, 0), (0, 1) if flush else (1, window)
        if calculator and (is_array(scaling.overflow) or is_array(pending)):
            lasting = (self.overflows, pending) if window > 1 else (self.overflows,)
            others = (*scaling, *counts) if window > 1 else (0, *scaling, *counts)
            self.overflows, pending, scale, fits, mean, ends = calculator.run(ADMIT, lasting, others)
        else:
            numbers = float(scaling.scale), float(scaling.overflow)
            overflows, pending, scale, fits, mean, ends = admit(0, int(pending), *numbers, *counts)
            if overflows:
                self.note_overflow(first_group)
        batch = Controls(scale, go=fits, window_ends=fits)
        if window == 1:
            return batch, batch
        first_group[PENDING] = pending
        return batch, Controls(mean, go=ends, window_ends=ends)

    def clip(self, first_group: Group, controls: Controls, fits: Scalar, measurement: PlannedStage) -> Controls:
        """Scales the gradients down to `max_grad_norm`, and skips the step if their norm is not finite.

        The norm is that of all gradients in all processes, from the totals of the `measurement` that has just run.
        """
        *earlier, last = self._parts(measurement, controls.scale) or [_NO_GRADIENTS]
        padding = _TORCHS_PADDING if first_group["convention"] == "torch" else 0.0
        limit = float(first_group["max_grad_norm"])
        others = (controls.scale, controls.go, fits, limit, padding, *self._added(earlier), *last)
        if self._calculator:
            results = self._calculator.run(CLIP, (self.bad_norms, self._last_norm), others)
        else:
            results = clip(int(self.bad_norms), float(self._last_norm), *others)
        self.bad_norms, self._last_norm, scale, go = results
        self._has_norm |= controls.go is True
        return Controls(scale, go, controls.window_ends)

    def _parts(self, measurement: PlannedStage, scale: Scalar) -> list[Part]:
        """A replicated tensor counts once, because only the processes among which it is split add theirs up."""
        parts: list[Part] = []
        split: dict[tuple[Hashable, ...], list[Part]] = {}
        for batch, each in measurement.runs:
            plain, shrunk = batch.totals(each)
            # Each process unscales its own, because their loss scales may differ.
            part = (plain, shrunk, SHRINK[batch.program.precision], scale)
            if sharding := batch.entries[0].route.sharding:
                split.setdefault(tuple(cut.peers for cut in sharding), []).append(part)
            else:
                parts.append(part)
        for all_peers, own_parts in split.items():
            parts.append(self._across(all_peers, own_parts))
        others = self._host.processes.norm_peers if self._host.processes else None
        return [self._across([others], parts)] if others else parts

    def _across(self, all_peers: Sequence[Hashable], parts: list[Part]) -> Part:
        assert self._host.processes
        sums = self._added(parts)
        for peers in all_peers:
            sums = self._host.processes.add_numbers(sums, peers)
        plain, shrunk = sums if self._calculator else map(float, sums)
        return plain, shrunk, SHRINK["float64"], 1.0

    def _added(self, parts: list[Part]) -> Sequence[Scalar]:
        """On a device, the result holds until the next call."""
        sums: Sequence[Scalar] = (0.0, 0.0)
        for part in parts:
            if self._calculator:
                sums = self._calculator.run(ADD_SQUARES, (), (*sums, *part))
            else:
                sums = add_squares(sums[0], sums[1], *part)
        return sums

    def skipped_steps(self) -> int:
        """On a GPU this waits for the device, and is where a skipped step is first reported."""
        self.warn_of_bad_norms()
        return int(self.bad_norms) + int(self.overflows)

    def warn_of_bad_norms(self) -> None:
        if int(self.bad_norms) and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "The gradient norm was not finite, so a step was skipped. `skipped_steps` counts any more of these.",
                RuntimeWarning,
                stacklevel=2,
            )
