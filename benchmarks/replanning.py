"""Loops whose set of tensors keeps changing, beside torch's default mode. The two take turns step by step."""

import random
import time
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from figures import RUNS, print_header, print_row, spread

import steprule.torch

Step = Callable[[], object]


def sparse_experts(optim: ModuleType) -> Iterator[Step]:
    """12 of 2,000 tensors have a gradient, chosen at random, for the first 600 steps."""
    experts = [torch.zeros(32, 64, requires_grad=True) for _ in range(2000)]
    optimizer, choices, gradient = optim.Adam(experts), random.Random(0), torch.ones(32, 64)
    for _ in range(600):
        optimizer.zero_grad()
        for expert in choices.sample(experts, 12):
            expert.grad = gradient.clone()
        yield optimizer.step


def growing_model(optim: ModuleType) -> Iterator[Step]:
    """Six groups of one tensor, as in Gaussian splatting. Each gains ten rows on every step, and so does its state."""
    optimizer = optim.Adam([{"params": [torch.zeros(2000, width)]} for width in (3, 3, 45, 1, 3, 4)])
    for _ in range(300):
        for group in optimizer.param_groups:
            old = group["params"][0]
            rows, state = old.new_zeros(10, old.shape[1]), optimizer.state.pop(old, {})
            new = group["params"][0] = torch.cat([old, rows])
            optimizer.state[new] = {key: torch.cat([x, rows]) if x.ndim else x for key, x in state.items()}
            new.grad = torch.ones_like(new)
        yield optimizer.step


def one_replaced(optim: ModuleType) -> Iterator[Step]:
    """One of 100 tensors is replaced by a new one on every step."""
    optimizer = optim.Adam([torch.zeros(32, 64) for _ in range(100)])
    params = optimizer.param_groups[0]["params"]
    for step in range(300):
        optimizer.state.pop(params[step % 100], None)
        params[step % 100] = torch.zeros(32, 64)
        for param in params:
            param.grad = torch.ones_like(param)
        yield optimizer.step


def speed_up(loop: Callable[[ModuleType], Iterator[Step]]) -> tuple[float, float]:
    """Ours over torch's in total, and our mean microseconds a step."""
    seconds, count = [0.0, 0.0], 0
    for steps in zip(loop(steprule.torch), loop(torch.optim), strict=True):
        count += 1
        for at, step in enumerate(steps):
            began = time.perf_counter()
            step()
            seconds[at] += time.perf_counter() - began
    return seconds[1] / seconds[0], 1e6 * seconds[0] / count


if __name__ == "__main__":
    print_header(["Loop", "Speed-up", "Our µs a step"])
    for loop in (sparse_experts, growing_model, one_replaced):
        # The first run compiles.
        speed_up(loop)
        runs = [speed_up(loop) for _ in range(RUNS)]
        print_row([loop.__name__.replace("_", " "), *map(spread, zip(*runs, strict=True))])
