"""A torch.optim.Optimizer whose step is run by the engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import chain, filterfalse
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch.nn.parameter import is_lazy

# Type checkers look here for torch.optim.optimizer's names. At run time, `mirror_submodules` adds all the rest.
from torch.optim.optimizer import Optimizer as Optimizer
from torch.optim.optimizer import ParamsT as ParamsT

from steprule.backends.triton.launcher import is_capturing
from steprule.engine import checkpoint, report
from steprule.engine.averaging import Averaging
from steprule.engine.decisions import LossScaling
from steprule.engine.engine import Engine
from steprule.engine.inputs import StepInputs
from steprule.engine.options import PENDING, constructor_defaults, new_group, plain_settings
from steprule.engine.several_rules import rule_of
from steprule.engine.state.expanding import expand_state
from steprule.engine.state.members import Member, all_members
from steprule.graph.shapes import ELEMENT
from steprule.rules import Rule
from steprule.rules.sparse_adam import SPARSE_ADAM
from steprule.storage.weights import REMAINDER
from steprule.torch import float32_weights, replicas
from steprule.torch.arrays import HostNumber, local
from steprule.torch.backward import BackwardHooks, check_backward_settings, take_over
from steprule.torch.dispatch import (
    is_profiling,
    outside_compiler,
    set_grad_enabled,
    sparing_compiler_import,
    with_hooks,
)
from steprule.torch.gathered import drop_gathered_copies
from steprule.torch.host import device_route, torch_host
from steprule.torch.self_check import on_one_path
from steprule.torch.shards import TorchProcesses, enclosing_zero_peers, norm_peers

_FLAGS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_get_grad = attrgetter("grad")


class RuleOptimizer(Averaging, torch.optim.Optimizer):
    rule: ClassVar[Rule]
    _has_accumulated = False

    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        self._in_backward, norm_group = bool(given.pop("step_in_backward", False)), given.pop("norm_group", None)
        self._given = plain_settings(self.rule, given)
        defaults = constructor_defaults(self.rule, given, _FLAGS)
        if defaults["fused"] and defaults["differentiable"]:
            raise RuntimeError("`fused` does not support `differentiable`")
        if defaults["fused"] and defaults["foreach"]:
            raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        self._processes = TorchProcesses(enclosing_zero_peers())
        if norm_group is not None and self._processes.zero_peers is not None:
            raise ValueError("norm_group cannot be used inside ZeroRedundancyOptimizer, which brings its own group")
        self._engine = Engine(self.rule, torch_host(self._processes), defaults)
        self._backward_hooks = BackwardHooks(self)
        super().__init__(params, defaults)
        if norm_group is not None:
            self._processes.norm_group = norm_peers(norm_group, self.param_groups[0]["max_grad_norm"])
        if self.param_groups[0]["accumulate"] > 1:
            replicas.watch_wrappers()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            for name, value in (("norm_group", None), ("step_in_backward", self._in_backward)):
                if param_group.get(name, value) != value:
                    raise ValueError(f"{name} is not a setting of one group: pass it to the constructor")
            given, named = dict(param_group), rule_of(param_group, self.rule)
            if named is not self.rule and SPARSE_ADAM in (named, self.rule):
                # Laziness comes with that rule, not with the optimizer.
                given.setdefault("lazy", named is SPARSE_ADAM)
            settings = new_group(self.rule, given, self.defaults, self._given, self.param_groups)
            if self._in_backward:
                check_backward_settings(settings)
            param_group.pop(PENDING, None)
            param_group.update(settings)
            self._drop_names_unless_given(param_group)
        ours = set(param_group) if isinstance(param_group, dict) else set()
        sparing_compiler_import(super().add_param_group)(param_group)
        rule = rule_of(param_group, self.rule)
        if rule is not self.rule:
            # torch has just filled in the constructor's defaults.
            for name in {*self.rule.numbers, *self.rule.switches} - ours:
                param_group.pop(name, None)
        try:
            for param in filterfalse(is_lazy, param_group["params"]):
                rule.check_shape(param.shape)
        except ValueError:
            self.param_groups.pop()
            raise
        if param_group["capturable"]:
            _keep_rate_on_device(param_group)
        if self._in_backward:
            self._backward_hooks.follow(self.param_groups)
        else:
            take_over(param_group["params"])

    def _drop_names_unless_given(self, new_group: dict[str, Any]) -> None:
        """torch wants names in all groups or in none, but a program cannot know that its checkpoint brought some."""
        members = new_group.get("params")
        if isinstance(members, Iterator):
            members = new_group["params"] = list(members)
        if not (isinstance(members, Sequence) and members and isinstance(members[0], tuple)):
            for group in self.param_groups:
                group.pop("param_names", None)

    @with_hooks
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Gives the closure's loss, if there is a closure."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._run(flush=False)
        if self._in_backward:
            # A parameter that had no hook has been stepped just now, and its gradient must not be applied again.
            RuleOptimizer.zero_grad(self)
        return loss

    @outside_compiler
    def flush(self) -> None:
        """With `accumulate`, applies the mean of a window that is not full, such as the last of an epoch."""
        if self._processes.zero_peers is not None:
            raise RuntimeError(
                "flush() cannot be used inside ZeroRedundancyOptimizer, which shares out weights only in step()"
            )
        if self.param_groups[0].get("accumulate", 1) > 1:
            self._run(flush=True)

    def _run(self, flush: bool) -> None:
        groups = self.param_groups
        members = [group["params"] for group in groups]
        params = members[0] if len(members) == 1 else list(chain.from_iterable(members))
        grads = [None] * len(params) if flush else list(map(_get_grad, params))
        if groups and groups[0].get("accumulate", 1) != 1 and not flush:
            self._check_replicas(params)
        scaling = self._scaling() if hasattr(self, "found_inf") else None
        if is_capturing():
            self._check_capture(params)
        # A `with` block takes twice as long, which shows in a small model's step.
        was_enabled = torch.is_grad_enabled()
        set_grad_enabled(self.defaults["differentiable"])
        try:
            inputs = StepInputs(groups, members, params, grads, self.state)
            if self._in_backward:
                inputs = self._backward_hooks.left_for_step(inputs)
            self._engine.step(inputs, scaling, flush)
        finally:
            set_grad_enabled(was_enabled)

    def _check_replicas(self, params: list[torch.Tensor]) -> None:
        # Trainers wrap the model after the optimizer is made.
        if not self._has_accumulated:
            self._has_accumulated = True
            replicas.watch_wrappers()
        replicas.check_averaged(params)

    def _check_capture(self, params: list[torch.Tensor]) -> None:
        """A graph replays only what ran on the device, and would replay the zeroing of new state too."""
        if not all(group["capturable"] for group in self.param_groups):
            raise RuntimeError("to capture a step in a CUDA graph, construct the optimizer with capturable=True")
        entries = self._engine.plan.entries if self._engine.plan else []
        fused = {id(entry.param) for entry in entries if entry.route.path == "gpu"}
        if any(param.grad is not None and id(param) not in fused for param in params):
            raise RuntimeError("before capturing a CUDA graph, every parameter must have taken a fused step on the GPU")

    def _scaling(self) -> LossScaling:
        """GradScaler's scale and overflow flag. They stay on the device where a kernel can read them there."""
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", 0)
        scale = 1.0 if scale is None else local(scale)
        if isinstance(overflow, torch.Tensor):
            overflow = local(overflow)
            if self._processes.norm_group:
                # A rank that skipped the step alone would leave the others waiting for its norm.
                overflow = self._processes.add_numbers([overflow], self._processes.norm_group)[0].to(overflow)
            if device_route(overflow.device)[0] == "gpu":
                return LossScaling(scale, overflow)
        return LossScaling(float(scale), float(overflow))

    @cached_property
    def _step_supports_amp_scaling(self) -> bool:
        """Whether GradScaler leaves unscaling to `step`. As in torch, only the constructor's `fused` says so."""
        # The scaler asks this first, and asks it through any wrapper that forwards attributes.
        if self._in_backward:
            raise RuntimeError(
                "step_in_backward cannot be used with GradScaler or a trainer's clipping, which come after the update"
            )
        return bool(self.defaults["fused"])

    @outside_compiler
    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._in_backward:
            self._backward_hooks.follow(self.param_groups)
            self._backward_hooks.allow_next_gradients()
        if not set_to_none or is_profiling():
            return sparing_compiler_import(super().zero_grad)(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """With `max_grad_norm`, the norm before clipping at the last update, or None before the first."""
        norm = self._engine.decisions.grad_norm
        if isinstance(norm, float):
            return torch.tensor(norm, dtype=torch.float64, device="cpu")
        return None if norm is None else norm.clone()

    @property
    def skipped_steps(self) -> int:
        """Steps skipped for a norm that was not finite, or with `fused=True` for GradScaler's overflow."""
        return self._engine.decisions.skipped_steps()

    @torch.no_grad()
    def explain(self) -> str:
        """For each group: the rule, the convention, the path taken and why, and the bytes of state."""
        return report.explain(self._engine, self.param_groups, self.state)

    @outside_compiler
    @torch.no_grad()
    def state_dict(self) -> dict[str, Any]:
        """A 16-bit remainder is shown as pairs of bytes, because neither NCCL nor gloo can gather int16."""
        self._refuse_inside_block("saved")
        self._engine.follow_first_group(self.param_groups)
        saved, arrays = super().state_dict(), self._engine.host.arrays
        for group in saved.get("param_groups", ()):
            group.update(plain_settings(rule_of(group, self.rule), group, arrays_too=True))
            if PENDING in group:
                group[PENDING] = int(group[PENDING])
        for key, state in saved.get("state", {}).items():
            if isinstance(state, dict) and getattr(state.get(REMAINDER), "dtype", None) == torch.int16:
                pairs = local(state[REMAINDER]).unsqueeze(-1).view(torch.int8)
                saved["state"][key] = {**state, REMAINDER: arrays.wrap(pairs, state[REMAINDER], ELEMENT)}
        return _with_movable_numbers(saved)

    @outside_compiler
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks all of it first, then takes a copy. torch would cast float32 state to a 16-bit weight's dtype."""
        self._refuse_inside_block("loaded")
        params = [param for group in self.param_groups for param in group["params"]]
        states: list[dict[str, Any]] = []

        def convert(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            groups, states[:] = checkpoint.restore(self._engine, self.param_groups, saved, self._given)
            keys = {key for group in groups for key in group["params"]}
            return {
                "param_groups": groups,
                "state": {key: value for key, value in saved["state"].items() if key not in keys},
            }

        def install(_: Any) -> None:
            self.state.update((param, state) for param, state in zip(params, states, strict=True) if state)

        # The user's own hooks run before the first of these and after the second.
        with (
            self.register_load_state_dict_pre_hook(convert),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)
        for group in self.param_groups:
            if group["capturable"]:
                _keep_rate_on_device(group)
        if any(group["capturable"] for group in self.param_groups):
            # The next step may be captured, and a plan cannot be made then.
            members = [group["params"] for group in self.param_groups]
            self._engine.prepare(StepInputs(self.param_groups, members, params, [None] * len(params), self.state))

    @torch.no_grad()
    def plain_state_dict(self) -> dict[str, Any]:
        """A checkpoint that torch.optim can load, whatever the storage format."""
        # As in torch.optim, the array path keeps its counters on the CPU.
        engine = Engine(self.rule, on_one_path(self._engine.host, "array"), self.defaults)
        return _with_movable_numbers(checkpoint.plain(engine, self.param_groups, self.state_dict()))

    @outside_compiler
    @torch.no_grad()
    def expand_state(self) -> None:
        """Makes compact state plain, under torch's keys, for code that edits it. The next step packs it again."""
        expand_state(self._engine, self.param_groups, self.state)

    @outside_compiler
    @torch.no_grad()
    def float32_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of the model's state_dict with 16-bit tensors as float32, and the weights' remainders added back."""
        return float32_weights.export(model, self._members_of_whole_model())

    @outside_compiler
    @torch.no_grad()
    def load_float32_state_dict(self, model: torch.nn.Module, weights: Mapping[str, Any]) -> None:
        """Checks all of `weights`, loads them into the model, and keeps what 16 bits cannot hold as remainders."""
        float32_weights.load(model, self._members_of_whole_model(), self.state, weights)

    def _members_of_whole_model(self) -> list[Member]:
        if self._processes.zero_peers is not None:
            raise RuntimeError(
                "float32 weights cannot be saved or loaded inside ZeroRedundancyOptimizer, where each rank has only "
                "its share of the remainders. Shard with FSDP instead"
            )
        return list(all_members(self._engine, self.param_groups, self.state))

    def _editing_weights(self) -> AbstractContextManager[object]:
        if self._processes.zero_peers is not None:
            raise RuntimeError(
                "averaged weights cannot be shown inside ZeroRedundancyOptimizer, where each rank has only its share "
                "of the average. Shard with FSDP instead"
            )
        drop_gathered_copies(param for group in self.param_groups for param in group["params"])
        return torch.no_grad()

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_inside_block("copied or pickled")
        if self._processes.norm_group:
            raise TypeError("an optimizer with norm_group cannot be pickled or copied: save its state_dict()")
        self._engine.follow_first_group(self.param_groups)
        skips = int(self._engine.decisions.overflows), int(self._engine.decisions.bad_norms)
        return {**super().__getstate__(), "_given": self._given, "_in_backward": self._in_backward, "_skips": skips}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_skips"})
        if "_engine" in vars(self):
            self._engine.plan = None
        else:
            self._processes = TorchProcesses()
            self._engine = Engine(self.rule, torch_host(self._processes), self.defaults)
            self._engine.decisions.overflows, self._engine.decisions.bad_norms = state["_skips"]
            self._backward_hooks = BackwardHooks(self)
        self._engine.follow_first_group(self.param_groups)
        if self._in_backward:
            self._backward_hooks.follow(self.param_groups)


def _with_movable_numbers(saved: dict[str, Any]) -> dict[str, Any]:
    """A Python number is exact, loads in torch.optim, and is left alone by `map_location`."""
    for key, state in saved.get("state", {}).items():
        if isinstance(state, dict):
            numbers = {name: value.item() for name, value in state.items() if isinstance(value, HostNumber)}
            if numbers:
                saved["state"][key] = state | numbers
    return saved


def _keep_rate_on_device(group: dict[str, Any]) -> None:
    """Schedulers write into a tensor rate in place, which is how a replayed CUDA graph sees them."""
    devices = [param.device for param in group["params"] if param.is_cuda]
    if devices:
        rate = group["lr"]
        group["lr"] = (
            rate.to(devices[0])
            if isinstance(rate, torch.Tensor)
            else torch.tensor(rate, dtype=torch.float64, device=devices[0])
        )
