"""A torch.optim.Optimizer whose step is run by the engine."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, ClassVar

import torch

# Type checkers look here for torch.optim.optimizer's names. At run time, `mirror_submodules` adds all the rest.
from torch.optim.optimizer import Optimizer as Optimizer
from torch.optim.optimizer import ParamsT as ParamsT

from steprule.backends.triton.graphs import is_capturing
from steprule.engine import checkpoint, report
from steprule.engine.averaging import Averaging
from steprule.engine.decisions import LossScaling
from steprule.engine.engine import Engine
from steprule.engine.inputs import StepInputs
from steprule.engine.options import constructor_defaults, plain_settings
from steprule.engine.state.expanding import expand_state
from steprule.engine.state.members import Member, all_members
from steprule.rules import Rule
from steprule.torch import capture, checkpoints, float32_weights, replicas
from steprule.torch import groups as adding
from steprule.torch.arrays import local
from steprule.torch.backward import BackwardHooks, check_backward_settings, take_over
from steprule.torch.dispatch import (
    is_profiling,
    outside_compiler,
    set_grad_enabled,
    sparing_compiler_import,
    with_hooks,
)
from steprule.torch.flat_pieces import FlatPieces
from steprule.torch.host import device_route, torch_host
from steprule.torch.modes import all_params, between_steps, must_leave_inference, replacing_weights, without_autograd
from steprule.torch.priming import is_priming, prime
from steprule.torch.self_check import on_one_path
from steprule.torch.shards import Peers, TorchProcesses, enclosing_zero_peers, norm_peers

_FLAGS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}
_get_grad = attrgetter("grad")
_is_in_inference_mode = torch.is_inference_mode_enabled


class _Progress:
    """Lightning's wrappers run our methods on themselves and forward only reads, so what changes is kept in here."""

    def __init__(self, optimizer: "RuleOptimizer") -> None:
        self.optimizer = weakref.ref(optimizer)
        self.is_first_step, self.has_accumulated = True, False


class RuleOptimizer(Averaging, torch.optim.Optimizer):
    rule: ClassVar[Rule]

    def _configure(self, params: Any, given: dict[str, Any]) -> None:
        self._in_backward, norm_group = bool(given.pop("step_in_backward", False)), given.pop("norm_group", None)
        self._given = plain_settings(self.rule, given)
        defaults = constructor_defaults(self.rule, given, _FLAGS)
        if defaults["fused"] and defaults["differentiable"]:
            raise RuntimeError("`fused` does not support `differentiable`")
        if defaults["fused"] and defaults["foreach"]:
            raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
        self._attach(defaults, enclosing_zero_peers())
        if norm_group is not None and self._processes.zero_peers is not None:
            raise ValueError("norm_group cannot be used inside ZeroRedundancyOptimizer, which brings its own group")
        self._has_own_names = True
        super().__init__(params, defaults)
        self._has_own_names = adding.NAMES in self.param_groups[0]
        if norm_group is not None:
            self._processes.norm_group = norm_peers(norm_group, self.param_groups[0]["max_grad_norm"])
        if self.param_groups[0]["accumulate"] > 1:
            replicas.watch_wrappers()

    def _attach(self, defaults: Mapping[str, Any], zero_peers: Peers | None) -> None:
        """Makes all that a copy or a pickle leaves behind."""
        self._progress, self._flat_pieces = _Progress(self), FlatPieces(self)
        self._processes = TorchProcesses(zero_peers, self._flat_pieces)
        self._engine = Engine(self.rule, torch_host(self._processes), defaults)
        self._backward_hooks = BackwardHooks(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        groups, torchs_add = self.param_groups, sparing_compiler_import(super().add_param_group)
        if not isinstance(param_group, dict):
            return torchs_add(param_group)
        for name, value in (("norm_group", None), ("step_in_backward", self._in_backward)):
            if param_group.get(name, value) != value:
                raise ValueError(f"{name} is not a setting of one group: pass it to the constructor")
        with nullcontext() if self._has_own_names else adding.names_giving_way(groups, param_group):
            settings = adding.settings_for(self.rule, param_group, self.defaults, self._given, groups)
            if self._in_backward:
                check_backward_settings(settings)
            adding.add(self.rule, param_group, settings, groups, torchs_add)
        self._flat_pieces.note_given(param_group["params"])
        with without_autograd(param_group["params"]):
            capture.keep_rates_on_device([param_group])
        if self._in_backward:
            self._backward_hooks.follow(groups)
        else:
            take_over(param_group["params"])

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
        if _is_in_inference_mode() and must_leave_inference(params):
            with without_autograd(params):
                return RuleOptimizer._run(self, flush)
        grads = [None] * len(params) if flush else list(map(_get_grad, params))
        inputs, first = StepInputs(groups, members, params, grads, self.state), groups[0] if groups else {}
        # A `with` block takes twice as long, which shows in a small model's step.
        was_enabled = torch.is_grad_enabled()
        set_grad_enabled(self.defaults["differentiable"])
        try:
            if is_capturing():
                capture.check_capture(groups, params, self._engine.plan)
            elif (self._progress.is_first_step or not self.state) and self._has_primed(inputs):
                return
            elif first.get("capturable"):
                capture.keep_rates_on_device(groups)
            if first.get("accumulate", 1) != 1 and not flush:
                self._check_replicas(params)
            if self._in_backward:
                inputs = self._backward_hooks.left_for_step(inputs)
            self._engine.step(inputs, self._scaling() if hasattr(self, "found_inf") else None, flush)
        finally:
            set_grad_enabled(was_enabled)

    def _has_primed(self, inputs: StepInputs) -> bool:
        """Takes the step if it is the one by which torch.distributed.checkpoint asks for state."""
        is_first_step, self._progress.is_first_step = self._progress.is_first_step, False
        # An optimizer without state comes here on every step.
        if inputs.groups and type(rate := inputs.groups[0].get("lr")) is float and rate:
            return False
        if not is_priming(self._engine, self._processes, inputs, is_first_step):
            return False
        prime(self._engine, inputs)
        return True

    def _check_replicas(self, params: list[torch.Tensor]) -> None:
        # Trainers wrap the model after the optimizer is made.
        if not self._progress.has_accumulated:
            self._progress.has_accumulated = True
            replicas.watch_wrappers()
        replicas.check_averaged(params)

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

    @between_steps
    def explain(self) -> str:
        """For each group: the rule, the convention, the path taken and why, and the bytes of state."""
        return report.explain(self._engine, self.param_groups, self.state)

    @between_steps
    def state_dict(self) -> dict[str, Any]:
        self._refuse_inside_block("saved")
        self._engine.follow_first_group(self.param_groups)

        def complete(_: Any, saved: dict[str, Any]) -> None:
            saved["state"] = self._with_training_weights(saved["state"])
            if 0 < len(self.state) < len(all_params(self.param_groups)):
                members = all_members(self._engine, self.param_groups, self.state)
                saved["state"] |= checkpoints.empty_states(members, self.param_groups)

        # The user's own hooks may change the layout, so they come after this one.
        with self.register_state_dict_post_hook(complete, prepend=True):
            saved = super().state_dict()
        checkpoints.make_portable(self._engine, saved)
        return saved

    @between_steps
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Checks all of it first, then takes a copy. torch would cast float32 state to a 16-bit weight's dtype."""
        if "_progress" not in vars(self) and (owner := self._progress.optimizer()):
            # This is a wrapper, on which the new groups and state would land.
            return RuleOptimizer.load_state_dict(owner, state_dict)
        self._refuse_inside_block("loaded")
        params = all_params(self.param_groups)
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
        capture.keep_rates_on_device(self.param_groups)
        if any(group["capturable"] for group in self.param_groups):
            # The next step may be captured, and a plan cannot be made then.
            self._engine.prepare(
                StepInputs(self.param_groups, self._members(), params, [None] * len(params), self.state)
            )

    @between_steps
    def plain_state_dict(self) -> dict[str, Any]:
        """A checkpoint that torch.optim can load, whatever the storage format."""
        # As in torch.optim, the array path keeps its counters on the CPU.
        engine = Engine(self.rule, on_one_path(self._engine.host, "array"), self.defaults)
        plain = checkpoint.plain(engine, self.param_groups, self.state_dict())
        checkpoints.make_numbers_movable(plain)
        return plain

    @between_steps
    def expand_state(self) -> None:
        """Makes compact state plain, under torch's keys, for code that edits it. The next step packs it again."""
        expand_state(self._engine, self.param_groups, self.state)

    @between_steps
    def float32_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """A copy of the model's state_dict with 16-bit tensors as float32, and the weights' remainders added back."""
        return float32_weights.export(model, self._members_of_whole_model())

    @between_steps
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
        if self._flat_pieces.holds_only_copies():
            raise RuntimeError(
                "averaged weights cannot be shown, because a wrapper such as DeepSpeed has replaced the parameters "
                "by copies, which the model does not use. Keep the model in float32, or use fully_shard (FSDP2)"
            )
        return replacing_weights(all_params(self.param_groups))

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_inside_block("copied or pickled")
        if self._processes.norm_group:
            raise TypeError("an optimizer with norm_group cannot be pickled or copied: save its state_dict()")
        self._engine.follow_first_group(self.param_groups)
        skips = int(self._engine.decisions.overflows), int(self._engine.decisions.bad_norms)
        own = {name: getattr(self, name) for name in ("_given", "_in_backward", "_has_own_names")}
        return {**super().__getstate__(), **own, "_skips": skips}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: value for name, value in state.items() if name != "_skips"})
        if "_engine" in vars(self):
            self._engine.plan = None
        else:
            self._attach(self.defaults, None)
            self._engine.decisions.overflows, self._engine.decisions.bad_norms = state["_skips"]
            self._flat_pieces.note_given(all_params(self.param_groups))
            self._has_own_names = state.get("_has_own_names", True)
        self._engine.follow_first_group(self.param_groups)
        if self._in_backward:
            self._backward_hooks.follow(self.param_groups)
