"""The array path beside torch's foreach mode in float32, which is torch's default on accelerators.

The kernels are switched off. With `--device cuda` it also gives each step's time, launches and temporary memory.
"""

import argparse
import gc
from collections.abc import Callable
from unittest import mock

import torch
from figures import RUNS, print_header, print_row, spread
from torch.profiler import ProfilerActivity, profile

from steprule.bench.contenders import builders, clock_for, parameters
from steprule.bench.shapes import SHAPES
from steprule.bench.timing import OURS, race

# By title: an optimizer, its weights' dtype, and its state's.
CASES = {
    **{name: (name, torch.float32, None) for name in ("SGD", "Adagrad", "RMSprop", "AdamW", "Adamax", "NAdam")},
    "AdamW, bfloat16": ("AdamW", torch.bfloat16, None),
    "NAdam, bfloat16": ("NAdam", torch.bfloat16, None),
    "AdamW, bfloat16 and 8-bit state": ("AdamW", torch.bfloat16, "int8"),
}
Step = Callable[[], object]


def make_step(title: str, mode: str, shapes: str, device: str) -> Step:
    name, dtype, state_dtype = CASES[title]
    if mode == OURS:
        return builders(name)[mode](parameters(SHAPES[shapes], device, dtype), state_dtype=state_dtype).step
    return builders(name)[mode](parameters(SHAPES[shapes], device)).step


def print_speedups(options: argparse.Namespace) -> None:
    print_header(["Shapes", *CASES])
    for shapes in options.shapes:
        cells = [f"`{shapes}`"]
        for title in CASES:
            steps = {mode: make_step(title, mode, shapes, options.device) for mode in (OURS, "foreach")}
            runs = [race(steps, options.seconds, clock=clock_for(options.device)) for _ in range(options.runs)]
            cells.append(spread(run["foreach"] / run[OURS] for run in runs))
        print_row(cells)


def launches(step: Step) -> int:
    """Kernels and copies."""
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    on_device = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(not event.is_user_annotation for event in on_device)


def temporary_megabytes(step: Step, others: int) -> float:
    """The peak beyond weights, gradients, state and the `others`. It includes a buffer that is kept between steps."""
    optimizer = step.__self__
    arrays = [x for param, state in optimizer.state.items() for x in (param, param.grad, *state.values())]
    torch.cuda.reset_peak_memory_stats()
    step()
    lasting = sum(x.nbytes for x in arrays if x.is_cuda)
    return (torch.cuda.memory_stats()["requested_bytes.all.peak"] - others - lasting) / 1e6


def costs(title: str, mode: str, shapes: str, options: argparse.Namespace) -> str:
    gc.collect()
    others = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    step = make_step(title, mode, shapes, options.device)
    seconds = race({mode: step}, options.seconds, clock=clock_for(options.device))[mode]
    return f"{1000 * seconds:.2f}; {launches(step)}; {temporary_megabytes(step, others):.0f}"


def print_costs(options: argparse.Namespace) -> None:
    print(f"\nMilliseconds; launches; MB of temporaries. On {torch.cuda.get_device_name(options.device)}.\n")
    modes = (OURS, "foreach", "fused")
    print_header(["Shapes", "Optimizer", *modes])
    for shapes in options.shapes:
        for title, (name, _, _) in CASES.items():
            cells = [costs(title, mode, shapes, options) if mode in builders(name) else "" for mode in modes]
            print_row([f"`{shapes}`", title, *cells])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", help="cpu or cuda")
parser.add_argument(
    "--shapes", nargs="+", choices=SHAPES, default=["mlp", "policy", "tiny", "lora", "mobilenet", "resnet18"]
)
parser.add_argument("--seconds", type=float, default=0.3, help="for each run of each cell")
parser.add_argument("--runs", type=int, default=RUNS)
arguments = parser.parse_args()
with mock.patch("steprule.torch.host.device_route", return_value=("array", "switched off")):
    print_speedups(arguments)
    if arguments.device != "cpu":
        print_costs(arguments)
