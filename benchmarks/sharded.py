"""A float32 step under FSDP2 beside torch's, on two ranks of one thread each.

torchrun --standalone --nproc-per-node 2 benchmarks/sharded.py
"""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch
import torch.distributed as dist
from figures import RUNS, print_header, print_row, spread
from torch import nn
from torch.distributed.fsdp import fully_shard

import steprule.torch as optim
from steprule.bench.timing import Call, wall_time

Builder = Callable[[list[nn.Parameter]], Call]
# The number of square layers, and their width.
MODELS = ((100, 64), (24, 1024))
# The ranks must take the same number of steps, so a run is not bounded by time.
STEPS = 20


def stepping(cls: Callable[..., optim.Optimizer], **settings: object) -> Builder:
    return lambda params: cls(params, **settings).step


def clipping_first(params: list[nn.Parameter]) -> Call:
    clip, step = partial(nn.utils.clip_grad_norm_, params, 1.0), torch.optim.AdamW(params, fused=True).step
    return lambda: (clip(), step())


# Ours, and then torch's modes.
CASES: dict[str, list[Builder]] = {
    "NAdam": [stepping(optim.NAdam), *(stepping(torch.optim.NAdam, foreach=each) for each in (False, True))],
    "AdamW": [stepping(optim.AdamW), stepping(torch.optim.AdamW, fused=True)],
    "AdamW, clipped": [stepping(optim.AdamW, max_grad_norm=1.0), clipping_first],
}


def sharded_parameters(layers: int, width: int) -> list[nn.Parameter]:
    model = fully_shard(nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))))
    for param in model.parameters():
        param.grad = torch.full_like(param, 0.01)
    return list(model.parameters())


def median_times(steps: list[Call]) -> list[float]:
    """The contenders take turns, and the ranks start each step together."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(STEPS):
        for step, own in zip(steps, times, strict=True):
            dist.barrier()
            own.append(wall_time(step))
    return list(map(median, times))


def main() -> None:
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    rows = []
    for layers, width in MODELS:
        for name, builders in CASES.items():
            steps = [build(sharded_parameters(layers, width)) for build in builders]
            runs = [median_times(steps) for _ in range(RUNS)]
            figures = spread(1000 * run[0] for run in runs), spread(min(run[1:]) / run[0] for run in runs)
            rows.append([f"{layers} layers of width {width:,}", name, *figures])
    if dist.get_rank() == 0:
        print_header(["Model", "Step", "Our ms", "Speed-up"])
        for row in rows:
            print_row(row)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
