"""The order of a step: check, accumulate, measure the norm, update."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from steprule.engine.groups import GroupTable
from steprule.engine.host import Host
from steprule.engine.interrupts import uninterrupted
from steprule.engine.items import Router
from steprule.engine.options import PENDING
from steprule.engine.plan import Plan
from steprule.engine.survey import Groups, State, Survey
from steprule.kernels.threads import step_lock
from steprule.rules import Rule


class Engine:
    """Steps parameters in place. Groups and state belong to the caller, who may change them between steps.

    Whatever depends on the gradients is a Python number on the CPU, and stays a device array on a GPU.
    """

    def __init__(
        self,
        rule: Rule,
        host: Host,
        defaults: Mapping[str, Any],
        first_place: tuple[int, int, int] = (0, 0, 0),
        router: Router | None = None,
    ) -> None:
        self.rule, self.host, self.router = rule, host, router or Router(host)
        self.table = GroupTable(rule, host, defaults)
        self.survey = Survey(self.router, self.table, first_place)
        self.plan: Plan | None = None
        self.grad_norm: Any = None
        self.overflows: Any = 0
        self.bad_norms: Any = 0
        self._lock, self._warned = step_lock(), False
        self._first_group: dict[str, Any] = {}

    def step(
        self,
        groups: Groups,
        members: Sequence[Sequence[Any]],
        params: list[Any],
        grads: list[Any],
        state: State,
        loss_scale: Any = 1.0,
        overflow: Any = False,
        flush: bool = False,
    ) -> Any:
        """`members` lists each group's parameters, and `params` is all of them in a row. A gradient may be None.

        The gradients are divided by `loss_scale`. With `overflow`, the call leaves no trace.
        With `flush`, the gradients are ignored and an open window is applied. Gives whether the weights were updated.
        """
        if not groups:
            return False
        with self._lock:
            self.follow_first_group(groups)
            self.table.refresh(groups)
            if overflow is True:
                self.overflows = self.overflows + 1
                self.grad_norm = None if groups[0]["max_grad_norm"] is None else math.inf
                return False
            plan = self._bind(groups, members, params, grads, state)
            try:
                plain = groups[0]["accumulate"] == 1 and groups[0]["max_grad_norm"] is None and overflow is False
                # Python cannot interrupt one native call.
                if plain and plan.is_one_call:
                    self._announce(params, grads)
                    batch = plan.batches[0]
                    batch.run(batch.blueprint.update, self.table, (1 / loss_scale, 1.0, 1.0))
                    return True
                with uninterrupted():
                    go = self._step_in_stages(plan, groups[0], params, grads, state, 1 / loss_scale, overflow, flush)
                    if go is not False:
                        self._store_edited_state(plan, grads, state)
                    return go
            finally:
                plan.release()
                self.survey.created.clear()

    def follow_first_group(self, groups: Groups) -> None:
        """The count of the open window moves to whichever group now comes first."""
        former = self._first_group
        if not groups or groups[0] is former:
            return
        holders = [group for group in groups if PENDING in group]
        was_removed = not holders and groups[0].get("accumulate") != 1
        if PENDING in former and (was_removed or any(group is former for group in holders)):
            holders = [former]
        if holders:
            groups[0][PENDING] = holders[0].pop(PENDING)
        self._first_group = groups[0]
        self.table.reset(len(groups))

    def _store_edited_state(self, plan: Plan, grads: list[Any], state: State) -> None:
        for copy in plan.working_copies:
            copy.write_back()
        for item in plan.expanded:
            if item.blueprint.accumulates or grads[item.position - self.survey.first_place[0]] is not None:
                self.plan = None
                self.survey.compact(item, state)

    def _bind(
        self,
        groups: Groups,
        members: Sequence[Sequence[Any]],
        params: list[Any],
        grads: list[Any],
        state: State,
    ) -> Plan:
        plan, sizes, self.plan = self.plan, list(map(len, members)), None
        if plan and (plan.version is not self.table.version or plan.sizes != sizes):
            plan = None
        if not (plan and plan.bind(groups, params, grads, state)):
            if groups[0]["accumulate"] == 1 and groups[0].get(PENDING):
                raise ValueError(
                    "accumulate=1 would drop the batches of the open window: call flush() before you set it"
                )
            trusted = plan.still_true(groups, params, grads, state) if plan else {}
            plan = Plan(self.survey, self.survey.items(groups, members, grads, state, trusted), sizes, params, state)
            if groups[0]["accumulate"] == 1:
                groups[0].pop(PENDING, None)
            if not plan.bind(groups, params, grads, state):
                raise RuntimeError("the parameters, gradients or state changed during the step")
        self.plan = plan
        return plan

    def _announce(self, params: list[Any], grads: list[Any]) -> None:
        self.host.announce_write([param for param, grad in zip(params, grads, strict=True) if grad is not None])

    def _step_in_stages(
        self,
        plan: Plan,
        first: dict[str, Any],
        params: list[Any],
        grads: list[Any],
        state: State,
        scale: Any,
        overflow: Any,
        flush: bool,
    ) -> Any:
        go = due = overflow == 0
        self.overflows = self._updated(self.overflows, self.overflows + overflow)
        accumulates = first["accumulate"] > 1
        if accumulates:
            pending = first.get(PENDING, 0)
            if not flush:
                for batch in plan.batches:
                    batch.run(batch.blueprint.accumulate, self.table, (scale, go, due))
                pending = pending + go
            go = due = pending >= (1 if flush else first["accumulate"])
            first[PENDING] = self._updated(first.get(PENDING, 0), self._where(due, 0, pending))
            if due is False:
                return False
            scale = 1 / self._where(due, self._as_float(pending), 1.0)
        if first["max_grad_norm"] is not None:
            scale, go = self._clip(plan, first, scale, due)
        if go is not False:
            if accumulates:
                self.host.announce_write([item.param for item in plan.items])
            else:
                self._announce(params, grads)
        elif not accumulates:
            for key in self.survey.created:
                del state[key]
        for batch in plan.batches if go is not False or accumulates else ():
            batch.run(batch.blueprint.update, self.table, (scale, go, due))
        if go is False:
            self.skipped_steps()
        return go

    def _clip(self, plan: Plan, first: Mapping[str, Any], scale: Any, due: Any) -> tuple[Any, Any]:
        totals = [
            (batch.sharding, batch.run(batch.blueprint.sum_of_squares, self.table, (scale, due, due)))
            for batch in plan.batches
        ]
        total = self.host.add_up(totals)
        norm = (total if plan.on_device else float(total)) ** 0.5
        if self.grad_norm is None or due is True:
            self.grad_norm = norm
        else:
            self.grad_norm = self._updated(self.grad_norm, self._where(due, norm, self.grad_norm))
        go = due & (norm < math.inf)
        self.bad_norms = self._updated(self.bad_norms, self.bad_norms + (due ^ go))
        limit, padded = float(first["max_grad_norm"]), norm + (1e-6 if first["convention"] == "torch" else 0.0)
        return scale / self._where(padded > limit, padded / limit, 1.0), go

    def _where(self, condition: Any, a: Any, b: Any) -> Any:
        return (a if condition else b) if isinstance(condition, bool) else self.host.xp.where(condition, a, b)

    def _as_float(self, count: Any) -> Any:
        return self.host.cast(count, "float64") if self.host.is_array(count) else count

    def _updated(self, old: Any, new: Any) -> Any:
        """A device array is updated in place, so that a replayed CUDA graph carries it from step to step."""
        if not self.host.is_array(old):
            return new
        self.host.assign(old, new)
        return old

    def skipped_steps(self) -> int:
        """On a GPU this waits for the device, and is where a skipped step is first reported."""
        bad_norms = int(self.bad_norms)
        if bad_norms and not self._warned:
            self._warned = True
            warnings.warn(
                "The gradient norm was not finite, so a step was skipped. `skipped_steps` counts any more of these.",
                RuntimeWarning,
                stacklevel=2,
            )
        return bad_norms + int(self.overflows)
