"""Tests and measures a GPU, and prints tables for docs/gpu.md. `make test-gpu` runs the tests alone.

python benchmarks/gpu.py > card.md
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import torch
from figures import RUNS, print_header, print_row
from tables import print_tables

import steprule.torch
from steprule.bench import loop_suite, storage_suite, torch_suite
from steprule.bench.contenders import parameters
from steprule.bench.shapes import SHAPES, stepped_by

ROOT = Path(__file__).parents[1]
SUITES = {
    "torch": (torch_suite, ["SGD", "Adagrad", "RMSprop", "AdamW", "NAdam", "Adafactor", "Muon"]),
    "loop": (loop_suite, ["SGD", "AdamW", "NAdam", "Adafactor", "Muon"]),
    "storage": (storage_suite, ["AdamW"]),
}
# An optimizer, the dtype of its weights, and its settings.
STEPS = {
    "AdamW": ("AdamW", torch.float32, {}),
    "AdamW, clipped": ("AdamW", torch.float32, {"max_grad_norm": 1.0}),
    "AdamW, bfloat16 weights, int8 state": ("AdamW", torch.bfloat16, {"state_dtype": "int8"}),
    "Adafactor": ("Adafactor", torch.float32, {}),
    "Muon": ("Muon", torch.float32, {}),
}


def build(title: str) -> torch.optim.Optimizer:
    name, dtype, settings = STEPS[title]
    return getattr(steprule.torch, name)(parameters(stepped_by(name, SHAPES["transformer"]), "cuda", dtype), **settings)


def time_first_step(title: str) -> float:
    optimizer, began = build(title), time.perf_counter()
    optimizer.step()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def first_steps(title: str) -> list[str]:
    """In a new process: with Triton's cache empty, and then with what that left in it."""
    with tempfile.TemporaryDirectory() as cache:
        command, environment = (
            [sys.executable, __file__, "--first-step", title],
            os.environ | {"TRITON_CACHE_DIR": cache},
        )
        return [subprocess.check_output(command, env=environment, text=True).strip() for _ in range(2)]


def launches_and_waits(title: str) -> list[str]:
    optimizer = build(title)
    optimizer.step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        optimizer.step()
        torch.cuda.synchronize()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
    launches = sum(event.device_type == torch.profiler.DeviceType.CUDA for event in profile.events())
    return [str(launches), str(sum("called a synchronizing" in str(each.message) for each in caught))]


def print_costs() -> None:
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 2)) as pool:
        seconds = list(pool.map(first_steps, STEPS))
    print()
    print_header(["Step", "Device operations", "Waits", "First step: seconds", "With Triton's cache filled"])
    for title, first in zip(STEPS, seconds, strict=True):
        print_row([title, *launches_and_waits(title), *first])


def run_tests() -> bool:
    """Most of their time goes into compiling kernels, so they take a process for each core."""
    command = [sys.executable, "-m", "pytest", "--gpu", "-q", "--tb=short", "-n", "auto", "--maxschedchunk", "4"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=sys.stderr)
    print("\nThe tests passed." if done.returncode == 0 else "\nSOME TESTS FAILED.", flush=True)
    return done.returncode == 0


def measure(shapes: list[str], seconds: float) -> list[dict[str, object]]:
    return [
        {"suite": name, **asdict(cell), "speedup": cell.speedup}
        for name, (suite, optimizers) in SUITES.items()
        for cell in suite.cells(optimizers, shapes, seconds, device="cuda")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["mlp", "lora", "transformer", "gpt2"])
    parser.add_argument("--seconds", type=float, default=0.1, help="the least time to spend on a cell in each run")
    parser.add_argument("--first-step", choices=STEPS, help="only print the seconds that this first step takes")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    if arguments.first_step:
        print(f"{time_first_step(arguments.first_step):.1f}")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}", flush=True)
    have_passed = arguments.skip_tests or run_tests()
    print_tables([measure(arguments.shapes, arguments.seconds) for _ in range(RUNS)])
    print_costs()
    sys.exit(0 if have_passed else "Some tests failed.")


if __name__ == "__main__":
    main()
