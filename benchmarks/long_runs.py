"""A million steps under a schedule, growth with ten times the work, and Lion beside our own momentum SGD."""

import runpy
import time
from pathlib import Path
from statistics import median

import psutil

import steprule.torch as optim
from steprule.bench.contenders import parameters
from steprule.bench.shapes import SHAPES
from steprule.bench.timing import race, wall_time

LION = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "own_rules.py"))["LION"]


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


def million_steps():
    params = parameters(SHAPES["policy"])
    optimizer = optim.NAdam(params)
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, 10**6 + 1)
    for fifth in range(1, 6):
        times = []
        for step in range(200_000):
            # Half of the time the moments only decay, which is where subnormal numbers would appear.
            if step % 50_000 == 0:
                for param in params:
                    param.grad.uniform_(-1, 1).mul_(step % 100_000 == 0)
            times.append(wall_time(optimizer.step))
            scheduler.step()
        print(f"  {fifth * 200_000:9,} steps: {median(times) * 1e6:.1f} µs a step, {megabytes():.0f} MB")


def growth():
    for title, shapes in (("tensors", [(256,)] * 1000), ("elements", [(2_000_000,)] * 8)):
        larger = shapes * 10 if title == "tensors" else [(10 * size,) for (size,) in shapes]
        steps, costs = {}, []
        for size, each in (("small", shapes), ("large", larger)):
            optimizer, before = optim.NAdam(parameters(each)), megabytes()
            began = time.perf_counter()
            optimizer.step()
            costs.append((time.perf_counter() - began, megabytes() - before))
            steps[size] = optimizer.step
        times, (first, memory) = race(steps, 3), (large / small for small, large in zip(*costs, strict=True))
        print(f"  {title}: step {times['large'] / times['small']:.1f}x, first step {first:.1f}x, memory {memory:.1f}x")


def lion():
    for shapes in ("mlp", "tiny", "resnet18"):
        steps = {
            "Lion": optim.from_rule(LION)(parameters(SHAPES[shapes])).step,
            "SGD": optim.SGD(parameters(SHAPES[shapes]), momentum=0.9).step,
        }
        times = race(steps, 3)
        print(f"  {shapes}: {times['Lion'] / times['SGD']:.2f}")


for heading, measure in (
    ("NAdam under OneCycleLR", million_steps),
    ("Ten times the", growth),
    ("Lion's time over momentum SGD's", lion),
):
    print(heading)
    measure()
