"""An optimizer that updates NumPy arrays in place."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from operator import is_
from typing import Any, ClassVar

import numpy as np

from steprule.engine import checkpoint, report
from steprule.engine.allocation import FLOATS, check_memory
from steprule.engine.averaging import Averaging
from steprule.engine.engine import Engine
from steprule.engine.inputs import StepInputs, naming, parameter_name
from steprule.engine.interrupts import uninterrupted
from steprule.engine.options import constructor_defaults, new_group, plain_settings
from steprule.engine.several_rules import rule_of
from steprule.engine.state.expanding import expand_state
from steprule.numpy import archive
from steprule.numpy.aliasing import WeightMemory
from steprule.numpy.host import numpy_host
from steprule.rules import Rule

_TORCH_MODES = ("foreach", "fused", "capturable")
_REBUILT = ("_last_groups", "_last_params", "_last_state", "_memory")


class Optimizer(Averaging):
    """`params` is a list of arrays, a dict of arrays by name, or a list of groups, each a dict with "params".

    `lr` may be a schedule: a function of the number of updates so far. `state` is keyed by a parameter's position.
    """

    rule: ClassVar[Rule]

    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        if given.pop("differentiable", False) | given.pop("step_in_backward", False):
            raise ValueError("differentiable and step_in_backward need autograd, which NumPy does not have")
        if given.pop("norm_group", None) is not None:
            raise ValueError("norm_group is a process group of torch.distributed, so it needs steprule.torch")
        if isinstance(params, np.ndarray):
            raise TypeError("params must be a list or dict of arrays, not one array")
        self._given = {name: value for name, value in given.items() if name not in _TORCH_MODES}
        self.defaults = constructor_defaults(self.rule, _at_start(self._given), {})
        if callable(given.get("lr")):
            self.defaults["lr"] = given["lr"]
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[int, dict[str, Any]] = {}
        self._schedules: dict[int, Any] = {}
        self._engine = Engine(self.rule, numpy_host(), _at_start(self.defaults))
        self._note_order([])
        params = params if isinstance(params, Mapping) else list(params)
        if not params:
            raise ValueError("optimizer got an empty parameter list")
        for group in params if isinstance(params, list) and isinstance(params[0], dict) else [{"params": params}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        self._follow_order()
        group = new_group(self.rule, _at_start(param_group), _at_start(self.defaults), self._given, self.param_groups)
        params, index, arrays = group["params"], len(self.param_groups), self._engine.host.arrays
        rule = rule_of(group, self.rule)
        if isinstance(params, Mapping):
            group["param_names"], params = list(params), params.values()
        group["params"], group["updates"] = [params] if isinstance(params, np.ndarray) else list(params), 0
        for at, param in enumerate(group["params"]):
            with naming(parameter_name(group, index, at)):
                if not isinstance(param, np.ndarray) or arrays.dtype(arrays.local(param)) not in FLOATS:
                    raise ValueError(
                        f"it must be a NumPy array of floats, not {getattr(param, 'dtype', type(param).__name__)}"
                    )
                check_memory(arrays, param, written=True)
                rule.check_shape(param.shape)
        identities = set(map(id, group["params"]))
        if len(identities) < len(group["params"]) or not identities.isdisjoint(self._identities()):
            raise ValueError("an array is listed twice: list it once, and add up its gradients")
        if callable(rate := param_group.get("lr", self._given.get("lr") if rule is self.rule else None)):
            self._schedules[index] = rate
        self.param_groups.append(group)
        self._note_order(self._all_params())

    def _all_params(self) -> list[Any]:
        params: list[Any] = []
        for group in self.param_groups:
            params += group["params"]
        return params

    def _note_order(self, params: list[Any]) -> None:
        self._last_groups, self._last_params, self._last_state = list(self.param_groups), params, dict(self.state)
        self._memory: WeightMemory | None = None
        self._engine.follow_first_group(self.param_groups)

    def _follow_order(self) -> list[Any]:
        """State and schedules are kept by position, so they move with arrays and groups. Gives all the parameters."""
        groups, params = self.param_groups, self._all_params()
        if _are_same(params, self._last_params) and _are_same(groups, self._last_groups):
            return params
        moves = _moves(self._last_groups, groups)
        self._schedules = {moves[at]: schedule for at, schedule in self._schedules.items() if at in moves}
        if groups and any(groups[0] is group for group in self._last_groups):
            groups[0]["updates"] = self._last_groups[0]["updates"]
        # A user who has rearranged the state has moved it already.
        state, last = self.state, self._last_state
        if state.keys() == last.keys() and all(state[at] is last[at] for at in last):
            moves = _moves(self._last_params, params)
            state.clear()
            state.update({moves[at]: last[at] for at in last if at in moves})
        self._note_order(params)
        return params

    def _identities(self) -> set[int]:
        return {id(param) for group in self.param_groups for param in group["params"]}

    def step(self, grads: Iterable[Any] | Mapping[str, Any]) -> None:
        """`grads` is in the order of the parameters, or a dict with their names. None skips a parameter."""
        if isinstance(grads, np.ndarray):
            raise TypeError("grads must be a list or dict of arrays, not one array")
        self._run(self._in_order(grads) if isinstance(grads, Mapping) else list(grads))

    def flush(self) -> None:
        """With `accumulate`, applies the mean of a window that is not full."""
        if self.param_groups[0]["accumulate"] > 1:
            self._run([None for group in self.param_groups for _ in group["params"]], flush=True)

    def _in_order(self, grads: Mapping[str, Any]) -> list[Any]:
        names = [name for group in self.param_groups for name in group.get("param_names", ())]
        if len(names) != len(grads) or not all(map(grads.__contains__, names)):
            missing, unknown = (
                [name for name in names if name not in grads],
                [name for name in grads if name not in names],
            )
            raise ValueError(f"the gradients' names do not match the parameters': missing {missing}, unknown {unknown}")
        return [grads[name] for name in names]

    def _run(self, grads: list[Any], flush: bool = False) -> None:
        groups = self.param_groups
        members = [group["params"] for group in groups]
        params = self._follow_order()
        if len(grads) != len(params):
            raise ValueError(f"got {len(grads)} gradients for {len(params)} parameters")
        if self._memory is None:
            self._memory = WeightMemory(params)
        grads = self._memory.separated(grads)
        updates, plan = groups[0]["updates"], self._engine.plan
        for index, schedule in self._schedules.items():
            groups[index]["lr"] = float(schedule(updates))
        # A schedule depends on this count, so Ctrl-C must not come between it and the step.
        with np.errstate(all="ignore"), uninterrupted() if self._schedules else nullcontext():
            inputs = StepInputs(groups, members, params, grads, self.state)
            groups[0]["updates"] = updates + self._engine.step(inputs, flush=flush)
        if plan is None or self._engine.plan is not plan:
            self._last_state = dict(self.state)

    @property
    def grad_norm(self) -> float | None:
        """With `max_grad_norm`, the norm before clipping at the last update."""
        return self._engine.decisions.grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a norm that was not finite."""
        return self._engine.decisions.skipped_steps()

    def explain(self) -> str:
        """For each group: the rule, the convention, the path taken and why, and the bytes of state."""
        self._follow_order()
        return report.explain(self._engine, self.param_groups, self.state)

    def state_dict(self) -> dict[str, Any]:
        """Laid out as in torch. It refers to the live arrays."""
        self._refuse_inside_block("saved")
        self._follow_order()
        positions = count()
        groups = [plain_settings(rule_of(group, self.rule), group, arrays_too=True) for group in self.param_groups]
        for group in groups:
            group["params"] = [next(positions) for _ in group["params"]]
        return {"state": self._with_training_weights(self.state), "param_groups": groups}

    @np.errstate(all="ignore")
    def plain_state_dict(self) -> dict[str, Any]:
        """A copy of `state_dict()` with state as plain floats, whatever the storage format."""
        return checkpoint.plain(self._engine, self.param_groups, self.state_dict())

    @np.errstate(all="ignore")
    def expand_state(self) -> None:
        """Makes compact state plain, under torch's keys, for code that edits it. The next step packs it again."""
        self._follow_order()
        expand_state(self._engine, self.param_groups, self.state)

    @np.errstate(all="ignore")
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Checks all of it first, then takes a copy."""
        self._refuse_inside_block("loaded")
        params = self._follow_order()
        groups, states = checkpoint.restore(self._engine, self.param_groups, state_dict, self._given)
        for index, (live, group) in enumerate(zip(self.param_groups, groups, strict=True)):
            if group.pop("param_names", None) not in (None, names := live.get("param_names")) and names:
                raise ValueError(
                    f"group {index} of the checkpoint has other parameter names, or another order, than {names}"
                )
            group |= {name: live[name] for name in ("params", "param_names") if name in live}
            group.setdefault("updates", 0)
        self.param_groups, self.state = groups, {position: state for position, state in enumerate(states) if state}
        self._note_order(params)
        self._engine.plan = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the optimizer's state and settings, but not the weights or a schedule, to one .npz file."""
        archive.write(path, self.state_dict())

    def load(self, path: str | os.PathLike[str]) -> None:
        self.load_state_dict(archive.read(path))

    def _editing_weights(self) -> AbstractContextManager[object]:
        self._follow_order()
        return np.errstate(all="ignore")

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_inside_block("copied or pickled")
        self._follow_order()
        kept = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return {**kept, "_engine": self._engine.decisions.bad_norms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _engine=Engine(self.rule, numpy_host(), _at_start(state["defaults"])))
        self._engine.decisions.bad_norms = state["_engine"]
        self._note_order(self._all_params())


def _are_same(new: list[Any], old: list[Any]) -> bool:
    return len(new) == len(old) and all(map(is_, new, old))


def _moves(old: list[Any], new: list[Any]) -> dict[int, int]:
    """The new index for each old one that has one. A newcomer takes over from the one whose place it took."""
    places, known = {id(each): at for at, each in enumerate(new)}, set(map(id, old))
    replaced = {at: at for at, each in enumerate(new) if id(each) not in known}
    return replaced | {at: places[id(each)] for at, each in enumerate(old) if id(each) in places}


def _at_start(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, "lr": float(settings["lr"](0))} if callable(settings.get("lr")) else dict(settings)
