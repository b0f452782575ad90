"""The order of a step: check, accumulate, measure the norm, update."""

from collections.abc import Mapping, Sequence
from itertools import repeat
from operator import is_not
from typing import Any

from steprule.backends.cpu.threads import step_lock
from steprule.backends.launcher import Controls, Scalar
from steprule.engine.decisions import NO_SCALING, Decisions, LossScaling, is_known_false
from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.inputs import Group, Place, StepInputs
from steprule.engine.interrupts import uninterrupted
from steprule.engine.options import PENDING, SHOWS_AVERAGE
from steprule.engine.planning.plan import Plan
from steprule.engine.planning.planner import Planner
from steprule.engine.planning.routing import Programs
from steprule.engine.planning.seeds import is_undrawn
from steprule.engine.state.averaged import (
    averaged_weights,
    drop_training_weights,
    in_other_mode,
    keeps_training_weights,
)
from steprule.rules import Rule

_GO_AHEAD = Controls()
# Planning for a parameter costs about as much as checking this many that are in the plan.
_FEW = 16


class Engine:
    """Steps parameters in place. One that steps part of an optimizer is told its `first` place and its `programs`."""

    def __init__(
        self,
        rule: Rule,
        host: Host,
        defaults: Mapping[str, Any],
        first: Place | None = None,
        programs: Programs | None = None,
    ) -> None:
        self.rule, self.host, self.programs = rule, host, programs or Programs()
        self.groups = GroupTable(rule, host.devices, defaults)
        self.planner = Planner(host, self.programs, self.groups, first or Place())
        self.decisions = Decisions(host)
        self.plan: Plan | None = None
        # Of `averaged_weights()`. On the optimizer, a wrapper that forwards attributes would get a count of its own.
        self.open_blocks = 0
        self._lock = step_lock()
        self._first_group: Group = {}

    def step(self, inputs: StepInputs, scaling: LossScaling | None = None, flush: bool = False) -> Scalar:
        """Gives whether the weights were updated. With `flush`, an open window is applied without new gradients."""
        if not inputs.groups:
            return False
        if inputs.groups[0].get(SHOWS_AVERAGE):
            raise RuntimeError(
                "the parameters hold their average, which must not be stepped: "
                "call the optimizer's train(), or leave averaged_weights()"
            )
        with self._lock:
            if inputs.groups[0] is not self._first_group:
                self.follow_first_group(inputs.groups)
            self.groups.refresh(inputs.groups)
            if scaling and isinstance(scaling.overflow, float) and scaling.overflow:
                self.decisions.note_overflow(inputs.groups[0])
                return False
            if len(inputs.params) > _FEW and inputs.groups[0]["accumulate"] == 1 and not self.groups.averaged:
                inputs = self._without_idle_majority(inputs)
            plan = self._bound_plan(inputs)
            try:
                # Python cannot interrupt one native call.
                if plan.is_plain and scaling is None:
                    self._update(plan, inputs, _GO_AHEAD)
                    return True
                with uninterrupted():
                    return self._decide_and_update(plan, inputs, scaling, flush)
            finally:
                plan.release()
                self.planner.created.clear()

    def prepare(self, inputs: StepInputs) -> None:
        """Makes the plan that the next step would make, and steps nothing."""
        with self._lock:
            self.follow_first_group(inputs.groups)
            self.groups.refresh(inputs.groups)
            self._bound_plan(inputs).release()
            self.planner.created.clear()

    def _decide_and_update(self, plan: Plan, inputs: StepInputs, scaling: LossScaling | None, flush: bool) -> Scalar:
        first = inputs.groups[0]
        accumulates = first["accumulate"] > 1
        batch = controls = _GO_AHEAD
        if scaling or accumulates:
            batch, controls = self.decisions.admit(first, scaling or NO_SCALING, flush)
        if accumulates:
            if not flush:
                plan.accumulation.run(self.groups, batch)
            if is_known_false(controls.window_ends):
                return False
        if first["max_grad_norm"] is not None:
            plan.measurement.run(self.groups, controls)
            controls = self.decisions.clip(first, controls, batch.go, plan.measurement)
        if not is_known_false(controls.go):
            self._update(plan, inputs, controls)
            self._store_edited_state(plan, inputs)
            return controls.go

        # The step is skipped.
        if not accumulates:
            self.planner.remove_created(inputs.state)
        elif plan.update:
            # This changes no weight, but empties the window.
            plan.update[-1].run(self.groups, controls)
        self.decisions.warn_of_bad_norms()
        return False

    def _update(self, plan: Plan, inputs: StepInputs, controls: Controls) -> None:
        if inputs.groups[0]["accumulate"] > 1:
            stepped = [entry.param for entry in plan.entries]
        else:
            stepped = [param for param, grad in zip(inputs.params, inputs.grads, strict=True) if grad is not None]
        self.host.devices.announce_write(stepped)
        if self.groups.averaged and (len(stepped) < len(inputs.params) or inputs.groups[0]["accumulate"] > 1):
            with uninterrupted():
                for stage in (*plan.update[:-1], plan.idle_averaging, *plan.update[-1:]):
                    stage.run(self.groups, controls)
            return
        for stage in plan.update:
            stage.run(self.groups, controls)

    def _store_edited_state(self, plan: Plan, inputs: StepInputs) -> None:
        for copy in plan.working_copies:
            copy.write_back()
        for entry in plan.expanded:
            if entry.route.program.accumulates or inputs.grads[entry.index] is not None:
                self.plan = None
                self.planner.compact(entry, inputs.state)

    def _without_idle_majority(self, inputs: StepInputs) -> StepInputs:
        """If few parameters have a gradient, as in a sparse mixture of experts, the step looks at those alone."""
        most = len(inputs.params) // _FEW
        if all(map(is_not, inputs.grads[: most + 1], repeat(None))):
            return inputs
        positions = self.host.devices.probe().present(inputs.grads)
        if not 0 < len(positions) <= most:
            return inputs
        # Another process might decide otherwise, and would then wait for totals that this one never sends.
        return inputs if self.host.processes and self.host.processes.are_several() else inputs.only_at(positions)

    def _bound_plan(self, inputs: StepInputs) -> Plan:
        """The last step's plan if it still holds, or else a new one."""
        plan, self.plan = self.plan, None
        if plan and plan.is_for(self.groups, inputs) and plan.bind(inputs):
            self.plan = plan
            return plan
        first = inputs.groups[0]
        if first["accumulate"] == 1 and first.get(PENDING):
            raise ValueError("accumulate=1 would drop the batches of the open window: call flush() before you set it")
        awaits_check = self._check_mode(inputs)
        try:
            plan = self.planner.plan(inputs, plan)
        except BaseException:
            self.planner.remove_created(inputs.state)
            raise
        if first["accumulate"] == 1:
            first.pop(PENDING, None)
        self.decisions.follow(plan.entries, first)
        if not plan.bind(inputs):
            raise RuntimeError("the parameters, gradients or state changed during the step")
        # What had to wait for gradients is done with the next plan.
        if inputs.has_gradients() or not (awaits_check or any(map(is_undrawn, plan.entries))):
            self.plan = plan
        return plan

    def _check_mode(self, inputs: StepInputs) -> bool:
        """Holds the weights against those in a checkpoint that has been loaded. True if that has to wait."""
        has_average = any(variant.rule.average for variant in self.groups.variants.values())
        if not (has_average and keeps_training_weights(inputs.state)):
            return False
        if not inputs.has_gradients():
            return True
        weights = averaged_weights(self.host, self.rule, inputs.groups, inputs.members, inputs.state)
        if in_other_mode(weights, should_show_average=False):
            raise RuntimeError(
                "the model was saved with its average, but the optimizer in training mode. To bring the training "
                "weights back, call the optimizer's train(), or enter and leave averaged_weights(), after loading both"
            )
        drop_training_weights(inputs.state)
        return False

    def follow_first_group(self, groups: Sequence[Group]) -> None:
        """The count of the open window moves to whichever group now comes first."""
        former = self._first_group
        if not groups or groups[0] is former:
            return
        # The former first group has the live count, unless a load has replaced it by groups that bring their own.
        holder = next((group for group in groups if PENDING in group), None)
        is_still_listed = any(group is former for group in groups)
        was_removed = holder is None and groups[0].get("accumulate") != 1
        if PENDING in former and (is_still_listed or was_removed):
            holder = former
        if holder is not None:
            groups[0][PENDING] = holder.pop(PENDING)
        self._first_group = groups[0]
        self.groups.reset(len(groups))
