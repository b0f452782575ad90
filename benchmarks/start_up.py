"""Import and first-step times in new processes, with an empty kernel cache and then a warm one. Linux only."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import sys, time, torch, torch._dynamo
began = time.perf_counter()
import steprule.torch as optim
from own_rules import LION
imported = time.perf_counter()
weight = torch.zeros(1_000_000)
weight.grad = torch.ones_like(weight)
{optimizer}.step()
print(f"import {{imported - began:.2f}} s, construction and first step {{time.perf_counter() - imported:.2f}} s")
"""
OPTIMIZERS = {
    "NAdam": "optim.NAdam([weight])",
    "Lion": "optim.from_rule(LION)([weight])",
    "AdamW, int8, clipped": "optim.AdamW([weight], state_dtype='int8', max_grad_norm=1.0)",
}

print("After torch and torch._dynamo, which any torch optimizer imports:")
for name, optimizer in OPTIMIZERS.items():
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "warm"):
            print(f"{name:22}{state:7}", end="", flush=True)
            environment = {
                **os.environ,
                "XDG_CACHE_HOME": cache,
                "PYTHONPATH": str(Path(__file__).parents[1] / "examples"),
            }
            subprocess.run([sys.executable, "-c", PROGRAM.format(optimizer=optimizer)], env=environment, check=True)
