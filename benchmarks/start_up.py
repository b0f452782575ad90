"""From the import to the end of the first step, in new processes that have imported torch. Linux only."""

import os
import subprocess
import sys
import tempfile

from figures import RUNS, spread

PROGRAM = """
import time, torch
weight = torch.zeros(1_000_000)
weight.grad = torch.ones_like(weight)
began = time.perf_counter()
import {module} as optim
optim.{optimizer}.step()
print(time.perf_counter() - began)
"""
OURS = ["NAdam([weight])", "Lamb([weight])", "AdamW([weight], state_dtype='int8', max_grad_norm=1.0)"]


def seconds(module: str, optimizer: str, cache: str) -> float:
    program = PROGRAM.format(module=module, optimizer=optimizer)
    return float(subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"XDG_CACHE_HOME": cache}))


if __name__ == "__main__":
    times: dict[str, list[float]] = {}
    for _ in range(RUNS):
        for optimizer in OURS:
            with tempfile.TemporaryDirectory() as folder:
                for state in ("empty", "warm"):
                    times.setdefault(f"{optimizer}, {state} cache", []).append(
                        seconds("steprule.torch", optimizer, folder)
                    )
        times.setdefault("torch.optim's NAdam", []).append(seconds("torch.optim", OURS[0], ""))
    for name, found in times.items():
        print(f"{name}: {spread(found)} s")
