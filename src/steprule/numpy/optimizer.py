"""An optimizer that updates NumPy arrays in place."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from itertools import chain, count
from typing import Any, ClassVar

import numpy as np

from steprule.engine import checkpoint, report
from steprule.engine.engine import Engine
from steprule.engine.interrupts import uninterrupted
from steprule.engine.items import naming, parameter_name
from steprule.engine.options import constructor_defaults, new_group
from steprule.engine.state import FLOATS
from steprule.numpy import archive
from steprule.numpy.host import NumpyHost
from steprule.rules import Rule

_TORCH_MODES = ("foreach", "fused", "capturable")


class Optimizer:
    """`params` is a list of arrays, a dict of arrays by name, or a list of groups, each a dict with "params".

    `lr` may be a schedule: a function of the number of updates so far. `state` is keyed by a parameter's position.
    """

    rule: ClassVar[Rule]

    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        if given.pop("differentiable", False) | given.pop("step_in_backward", False):
            raise ValueError("differentiable and step_in_backward need autograd, which NumPy does not have")
        if isinstance(params, np.ndarray):
            raise TypeError("params must be a list or dict of arrays, not one array")
        self._given = {name: value for name, value in given.items() if name not in _TORCH_MODES}
        self.defaults = constructor_defaults(self.rule, _at_start(self._given), {})
        self.param_groups: list[dict[str, Any]] = []
        self.state: dict[int, dict[str, Any]] = {}
        self._schedules: dict[int, Any] = {}
        self._engine = Engine(self.rule, NumpyHost(), self.defaults)
        params = params if isinstance(params, Mapping) else list(params)
        if not params:
            raise ValueError("optimizer got an empty parameter list")
        for group in params if isinstance(params, list) and isinstance(params[0], dict) else [{"params": params}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        group = new_group(self.rule, _at_start(param_group), self.defaults, self._given, self.param_groups)
        params, index, host = group["params"], len(self.param_groups), self._engine.host
        if isinstance(params, Mapping):
            group["param_names"], params = list(params), params.values()
        group["params"], group["updates"] = [params] if isinstance(params, np.ndarray) else list(params), 0
        for at, param in enumerate(group["params"]):
            with naming(parameter_name(group, index, at)):
                if not isinstance(param, np.ndarray) or host.dtype(host.local(param)) not in FLOATS:
                    raise ValueError(
                        f"it must be a NumPy array of floats, not {getattr(param, 'dtype', type(param).__name__)}"
                    )
                host.check_memory(param, written=True)
        identities = set(map(id, group["params"]))
        if len(identities) < len(group["params"]) or not identities.isdisjoint(self._identities()):
            raise ValueError("an array is listed twice: list it once, and add up its gradients")
        if callable(rate := param_group.get("lr", self._given.get("lr"))):
            self._schedules[index] = rate
        self.param_groups.append(group)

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
        params = list(chain.from_iterable(members))
        if len(grads) != len(params):
            raise ValueError(f"got {len(grads)} gradients for {len(params)} parameters")
        # The gradient of x·y is y itself, which this step may change before it is read.
        if not (weights := set(map(id, params))).isdisjoint(map(id, grads)):
            grads = [grad.copy() if id(grad) in weights else grad for grad in grads]
        updates = groups[0]["updates"]
        for index, schedule in self._schedules.items():
            groups[index]["lr"] = float(schedule(updates))
        # A schedule depends on this count, so Ctrl-C must not come between it and the step.
        with np.errstate(all="ignore"), uninterrupted() if self._schedules else nullcontext():
            groups[0]["updates"] = updates + self._engine.step(groups, members, params, grads, self.state, flush=flush)

    @property
    def grad_norm(self) -> float | None:
        """With `max_grad_norm`, the norm before clipping at the last update."""
        return self._engine.grad_norm

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped for a norm that was not finite."""
        return self._engine.skipped_steps()

    def explain(self) -> str:
        """For each group: the rule, the convention, the path taken and why, and the bytes of state."""
        return report.explain(self._engine, self.param_groups, self.state)

    def state_dict(self) -> dict[str, Any]:
        """Laid out as in torch. It refers to the live arrays."""
        positions = count()
        groups = [{**group, "params": [next(positions) for _ in group["params"]]} for group in self.param_groups]
        return {"state": dict(self.state), "param_groups": groups}

    @np.errstate(all="ignore")
    def plain_state_dict(self) -> dict[str, Any]:
        """A copy of `state_dict()` with state as plain floats, whatever the storage format."""
        return checkpoint.plain(self.rule, self._engine.router, self.param_groups, self.state_dict())

    @np.errstate(all="ignore")
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Checks all of it first, then takes a copy."""
        groups, states = checkpoint.restore(self.rule, self._engine.router, self.param_groups, state_dict)
        for index, (live, group) in enumerate(zip(self.param_groups, groups, strict=True)):
            if group.pop("param_names", None) not in (None, names := live.get("param_names")) and names:
                raise ValueError(
                    f"group {index} of the checkpoint has other parameter names, or another order, than {names}"
                )
            group |= {name: live[name] for name in ("params", "param_names") if name in live}
            group.setdefault("updates", 0)
        self.param_groups, self.state = groups, {position: state for position, state in enumerate(states) if state}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the optimizer's state and settings, but not the weights or a schedule, to one .npz file."""
        archive.write(path, self.state_dict())

    def load(self, path: str | os.PathLike[str]) -> None:
        self.load_state_dict(archive.read(path))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_engine": self._engine.bad_norms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _engine=Engine(self.rule, NumpyHost(), state["defaults"]))
        self._engine.bad_norms = state["_engine"]


def _at_start(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {**settings, "lr": float(settings["lr"](0))} if callable(settings.get("lr")) else dict(settings)
