"""A million steps under a schedule, growth with ten times the work, and Lion beside our own momentum SGD."""

import multiprocessing
import runpy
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


def costs(shapes):
    optim.NAdam(parameters([(10**6,)])).step()
    optimizer, before = optim.NAdam(parameters(shapes)), megabytes()
    first = wall_time(optimizer.step)
    step = race({"step": optimizer.step}, 2)["step"]
    return f"step {1000 * step:.3g} ms, first step {1000 * first:.0f} ms, {megabytes() - before:.0f} MB"


def growth():
    for count, size in ((1000, 256), (10_000, 256), (100_000, 256), (8, 2 * 10**6), (8, 2 * 10**7)):
        # A new process has no freed memory to reuse.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"  {count:,} tensors of {size:,}: {pool.apply(costs, [[(size,)] * count])}")


def lion():
    for shapes in ("mlp", "tiny", "resnet18"):
        steps = {
            "Lion": optim.from_rule(LION)(parameters(SHAPES[shapes])).step,
            "SGD": optim.SGD(parameters(SHAPES[shapes]), momentum=0.9).step,
        }
        times = race(steps, 3)
        print(f"  {shapes}: {times['Lion'] / times['SGD']:.2f} of momentum SGD's time")


if __name__ == "__main__":
    for measure in (million_steps, growth, lion):
        print(measure.__name__.replace("_", " "))
        measure()
