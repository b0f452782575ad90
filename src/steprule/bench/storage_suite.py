"""Clipping, compact state, a weight average and lazy rows, beside torch's fused float32 AdamW and its SparseAdam."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import steprule.torch
from steprule.bench.contenders import arrays_of, bytes_moved, clock_for, parameters, torch
from steprule.bench.shapes import SHAPES
from steprule.bench.timing import OURS, Call, Cell, race
from steprule.constructors import StateDType, WeightRounding

# The dtype of the weights, the state's, and whether to clip.
_Formats = dict[str, tuple[torch.dtype, StateDType, bool]]
_STOCHASTIC: _Formats = {
    "stochastic bfloat16 weights, bfloat16 state": (torch.bfloat16, "bfloat16", False),
    "stochastic bfloat16 weights, int8 state": (torch.bfloat16, "int8", False),
}
_FORMATS: _Formats = {
    "float32, clipped": (torch.float32, None, True),
    "bfloat16 state": (torch.float32, "bfloat16", False),
    "int8 state": (torch.float32, "int8", False),
    "bfloat16 weights": (torch.bfloat16, None, False),
    "bfloat16 weights, int8 state": (torch.bfloat16, "int8", False),
    "bfloat16 weights, int8 state, clipped": (torch.bfloat16, "int8", True),
    "float16 weights, int8 state": (torch.float16, "int8", False),
    **_STOCHASTIC,
}
_EMA_DECAY = 0.999


def has_peer(name: str) -> bool:
    return name == "AdamW"


def cells(optimizers: Sequence[str], shapes: Sequence[str], seconds: float, device: str = "cpu") -> Iterator[Cell]:
    for shape_set in shapes:
        peer = torch.optim.AdamW(parameters(SHAPES[shape_set], device), fused=True)
        for title, (dtype, state_dtype, clips) in _FORMATS.items():
            rounding: WeightRounding = "stochastic" if title in _STOCHASTIC else "remainder"
            params = parameters(SHAPES[shape_set], device, dtype)
            ours = steprule.torch.AdamW(
                params, state_dtype=state_dtype, weight_rounding=rounding, max_grad_norm=1.0 if clips else None
            )
            steps: dict[str, Call] = {OURS: ours.step, "fused": _clipping(peer) if clips else peer.step}
            if title in _STOCHASTIC and state_dtype == "bfloat16":
                # This takes the same memory as torch on bfloat16 weights, so that is its peer.
                steps["fused"] = torch.optim.AdamW(parameters(SHAPES[shape_set], device, dtype), fused=True).step
            times = race(steps, seconds, clock=clock_for(device))
            held = sum(array.nbytes for arrays in arrays_of(ours) for array in arrays)
            moved = bytes_moved(ours) + clips * sum(param.nbytes for param in params)
            notes = {"bytes a parameter": held / sum(map(math.prod, SHAPES[shape_set]))}
            yield Cell(f"AdamW, {title}", shape_set, times, moved, notes)
        yield _averaged(shape_set, peer, seconds, device)
    yield _lazy_rows(seconds, device)


def _clipping(optimizer: Any) -> Call:
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0, foreach=True)
        optimizer.step()

    return step


def _averaged(shape_set: str, peer: Any, seconds: float, device: str) -> Cell:
    model, swa = torch.nn.ParameterList(peer.param_groups[0]["params"]), torch.optim.swa_utils
    # The list wraps each tensor in a new Parameter, which shares its memory.
    averaged = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(_EMA_DECAY))

    def step_and_average() -> None:
        peer.step()
        averaged.update_parameters(model)

    ours = steprule.torch.AdamW(parameters(SHAPES[shape_set], device), ema_decay=_EMA_DECAY)
    times = race({OURS: ours.step, "fused": step_and_average}, seconds, clock=clock_for(device))
    return Cell("AdamW with ema_decay", shape_set, times, bytes_moved(ours))


def _lazy_rows(seconds: float, device: str) -> Cell:
    tables = {mode: torch.nn.Embedding(10**6, 64, sparse=True, device=device) for mode in (OURS, "SparseAdam")}
    steps = {
        OURS: steprule.torch.SparseAdam(tables[OURS].parameters()).step,
        "SparseAdam": torch.optim.SparseAdam(tables["SparseAdam"].parameters()).step,
    }

    def new_gradient(table: Any) -> Call:
        def backward() -> None:
            table.zero_grad()
            table(torch.randint(10**6, (1000,), device=device)).square().sum().backward()

        return backward

    before = {mode: new_gradient(table) for mode, table in tables.items()}
    return Cell("lazy Adam", "1,000 rows of a million", race(steps, seconds, before, clock_for(device)))
