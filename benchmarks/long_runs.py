"""A million steps under a schedule, and how costs grow with ten times the work."""

import multiprocessing
from statistics import median

import psutil
from figures import RUNS, print_header, print_row, spread

import steprule.torch as optim
from steprule.bench.contenders import parameters
from steprule.bench.shapes import SHAPES
from steprule.bench.timing import race, wall_time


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
    return 1000 * step, 1000 * first, megabytes() - before


def in_new_process(shapes):
    """It has no freed memory to reuse."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(costs, [shapes])


def growth():
    print_header(["NAdam on", "Step, ms", "First step, ms", "Added memory, MB"])
    for count, size in ((1000, 256), (10_000, 256), (100_000, 256), (8, 2 * 10**6), (8, 2 * 10**7)):
        runs = [in_new_process([(size,)] * count) for _ in range(RUNS)]
        print_row([f"{count:,} tensors of {size:,}", *map(spread, zip(*runs, strict=True))])


if __name__ == "__main__":
    million_steps()
    growth()
