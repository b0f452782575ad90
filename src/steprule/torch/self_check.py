"""Tries a program's GPU kernels on scratch tensors, against the array path."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from steprule.backends.arrays.eager import EagerLoop
from steprule.backends.arrays.evaluator import Evaluator
from steprule.engine.decisions import LossScaling
from steprule.engine.ema import EMA_DECAY
from steprule.engine.engine import Engine
from steprule.engine.host import Devices, Host, Path
from steprule.engine.inputs import StepInputs
from steprule.engine.options import complete
from steprule.engine.planning.routing import Programs
from steprule.graph.calls import MatrixLibrary
from steprule.graph.leaves import Array
from steprule.graph.passes import Pass
from steprule.graph.shapes import ELEMENT, Shape
from steprule.graph.symbols import Symbol, lift
from steprule.program import Program
from steprule.storage.average import AVERAGE
from steprule.storage.bits import EPSILON
from steprule.torch.library import TORCH


class _Case(NamedTuple):
    """A tensor, and by how many elements its weight and gradient are off their alignment."""

    rows: int
    columns: int
    weight_offset: int = 0
    grad_offset: int = 0


_PLAIN = _Case(9, 131)
# Between them they take every loop, with whole tiles and a ragged end.
_CASES = (_PLAIN, _Case(9, 128), _Case(393, 3, 0, 1), _Case(3, 393, 1, 1))
# Relative. It is well above what the order of operations, and a GPU's quick division and roots, can change.
_NOISE = {"float32": 2e-5, "float64": 1e-10}
# Relative. An 8-bit remainder rounds a weight, and compact state may use estimates of roots and reciprocals.
_COMPACT_WEIGHT_ERROR = 2.0**-11


def self_check(host: Host, program: Program, device: torch.device, clips: bool) -> str | None:
    """Why the kernels of the program and of a step's decisions cannot be used on the device, or None if they can.

    Each tensor's values are compared once they are decoded. Beside the format's rounding, an element may be off by as
    much as the array path's own result moves when the gradients are nudged. So a discontinuity raises no false alarm.
    """
    noise = _NOISE[program.precision]
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        start = _Trial(host, _without_matrix_function(program), device, clips)
        start.step("array", seed=1)
        expected, *nudged = (start.next_values("array", nudge) for nudge in (0.0, noise, -noise))
        try:
            actual = start.next_values("gpu", 0.0)
        except Exception as error:
            # A missing compiler, header or driver can raise nearly anything.
            return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    is_compact = program.compact_remainder or program.state_dtype != program.precision
    rounding = dict.fromkeys(("weight", AVERAGE), _COMPACT_WEIGHT_ERROR if is_compact else 0.0)
    if program.matrix_call:
        rounding = {name: error + 2 * EPSILON[program.matrix_call.array.dtype] for name, error in rounding.items()}
    for name, values in expected.items():
        spread = np.nan_to_num(np.maximum(*(abs(other[name] - values) for other in nudged)), nan=np.inf)
        size = abs(values[np.isfinite(values)]).max(initial=0.0)
        allowed = (noise + rounding.get(name, 4 * EPSILON[program.state_dtype])) * size
        allowed += 2 * spread + 16 * np.median(spread)
        is_same = (actual[name] == values) | (np.isnan(actual[name]) & np.isnan(values))
        if not (is_same | (abs(actual[name] - values) <= allowed)).all():
            return f"their {name} differs from the array path's"
    return None


class _Identity:
    allows_bfloat16 = True

    def family(self, shape: Sequence[int]) -> Hashable:
        return None

    def __call__(self, library: MatrixLibrary, stacks: list[Tensor]) -> list[Tensor]:
        return stacks


def _without_matrix_function(program: Program) -> Program:
    """With the same kernels. The function is none of them, and would magnify harmless differences of rounding."""
    if not program.matrix_call:
        return program
    twin = copy.copy(program)
    vars(twin)["matrix_call"] = program.matrix_call._replace(function=_Identity())
    return twin


class _OnePath:
    """A host's devices, with the choice of a path already made."""

    def __init__(self, devices: Devices, path: Path) -> None:
        self._devices, self._path = devices, path

    def __getattr__(self, name: str) -> Any:
        return getattr(self._devices, name)

    def route(self, param: Tensor, settings: Mapping[str, object]) -> tuple[Path, str]:
        return "array" if settings.get("stays_on_arrays") else self._path, "chosen in advance"


def on_one_path(host: Host, path: Path) -> Host:
    return host._replace(devices=_OnePath(host.devices, path))


class _OneProgram(Programs):
    def __init__(self, program: Program) -> None:
        self._program = program

    def interned(self, program: Program) -> Program:
        return self._program


class _Trial:
    """A scratch optimizer that runs the program under GradScaler, whatever its own settings would choose."""

    def __init__(self, host: Host, program: Program, device: torch.device, clips: bool) -> None:
        self._host, self._program, self._device, self._clips = host._replace(processes=None), program, device, clips
        # The first tensor stays on the array path, so that the norm has two parts to add.
        self._cases = [_PLAIN, *_CASES]
        if program.average:
            # This one sits out the second update, in which only its average advances.
            self._cases.append(_PLAIN)
        self._weights = self._numbers(seed=0)
        self._state: dict[int, dict[str, Tensor]] = {}

    def _numbers(self, seed: int) -> list[Tensor]:
        """Of one size, and with signs that every seed shares, so that no average cancels."""
        signs, sizes = np.random.default_rng(0), np.random.default_rng(seed)
        shapes = (_shape(self._program, case) for case in self._cases)
        return [torch.from_numpy(signs.choice([-1.0, 1.0], each) * sizes.uniform(0.5, 1.5, each)) for each in shapes]

    def _placed(self, values: Tensor, dtype: str, offset: int) -> Tensor:
        memory = torch.empty(offset + values.numel(), dtype=getattr(torch, dtype), device=self._device)
        return memory[offset:].view(values.shape).copy_(values)

    def step(self, path: Path, seed: int, nudge: float = 0.0) -> Engine:
        """One update, on copies of the weights."""
        program, rule = self._program, self._program.variant.rule
        window = 2 if program.accumulates else 1
        options = {"lr": 1.0, "accumulate": window, "max_grad_norm": 50 * (1 + nudge) if self._clips else None}
        if program.average:
            options[EMA_DECAY] = 0.5
        settings = complete(rule, {"convention": next(iter(rule.conventions)), **options})
        groups = [{**settings, "stays_on_arrays": True}, settings]
        engine = Engine(rule, on_one_path(self._host, path), settings, programs=_OneProgram(program))
        engine.follow_first_group(groups)
        engine.groups.refresh(groups)
        # With usual numbers, some terms would be too small to see.
        engine.groups.table[:] = np.linspace(0.25, 0.75, engine.groups.table.shape[1])

        weights: list[Tensor] = []
        grads: list[Tensor | None] = []
        for case, weight, grad in zip(self._cases, self._weights, self._numbers(seed), strict=True):
            weights.append(self._placed(weight, program.weight_dtype, case.weight_offset))
            grads.append(self._placed(grad, program.grad_dtype, case.grad_offset))
        if program.average and self._state:
            grads[-1] = None
        state = {weights[at]: copy.deepcopy(kept) for at, kept in self._state.items()}
        scale, overflow = (torch.full((), x, dtype=torch.float32, device=self._device) for x in (0.75 + nudge, 0.0))
        for _ in range(window):
            inputs = StepInputs(groups, [weights[:1], weights[1:]], weights, grads, state)
            engine.step(inputs, LossScaling(scale, overflow))
        self._weights, self._state = weights, {at: state.get(weight, {}) for at, weight in enumerate(weights)}
        return engine

    def next_values(self, path: Path, nudge: float) -> dict[str, np.ndarray]:
        """What one more update would give, decoded, with all the tensors in a row. This trial is left as it is."""
        trial = copy.copy(self)
        engine = trial.step(path, seed=2, nudge=nudge)
        assert engine.plan
        found = [self._decoded({**entry.state, "weight": entry.param}) for entry in engine.plan.entries]
        values = {name: np.concatenate([_flat(each[name]) for each in found]) for name in found[0]}
        if self._clips:
            values["gradient norm"] = np.array([float(engine.decisions.grad_norm or 0.0)])
        return values

    def _decoded(self, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
        program, slots = self._program, self._program.variant.rule.state
        coded = {
            slots[name].key: program.state.read(name) for name in program.variant.slots if slots[name].may_be_compact
        }
        coded["weight"] = program.weight.read()
        if program.average:
            coded[AVERAGE] = program.average.read()
        stores = {Array(key, program.precision): value for key, value in coded.items()}
        each = Pass(ELEMENT, lift(True, "bool"), stores, {})
        known: dict[Symbol, float] = {}
        dtype, shape = getattr(torch, program.precision), arrays["weight"].shape
        decoded = {key: torch.empty(shape, dtype=dtype, device=self._device) for key in coded}
        Evaluator(each.scalars)(TORCH, "float64", known)
        EagerLoop(TORCH, each, program.precision).run(arrays, decoded, known, range(len(shape)))
        encoded = {array.key for array in each.loads}
        return decoded | {array.key: arrays[array.key] for array in program.kept if array.key not in encoded}


def _shape(program: Program, case: _Case) -> Shape:
    ndim = program.variant.ndim
    if program.is_collapsed:
        return case.rows, case.columns, 1, 1
    return (*[1] * (ndim - 2), case.rows, case.columns) if ndim > 1 else (case.rows * case.columns,)


def _flat(array: Tensor) -> np.ndarray:
    return array.cpu().double().numpy().ravel()
