"""Our AdamW beside torch's fused one, DeepSpeed's CPUAdam and the 8-bit AdamW of bitsandbytes and torchao, on the CPU.

    pip install deepspeed bitsandbytes torchao
    python benchmarks/other_libraries.py

DeepSpeed compiles its kernel at first use, and torchao one for each shape. That needs a C++ compiler, and is not timed.
"""

import argparse
import math
from functools import partial
from importlib.metadata import version

import torch
from bitsandbytes.optim import AdamW8bit as BitsAndBytesAdamW
from deepspeed.ops.adam import DeepSpeedCPUAdam
from figures import RUNS, print_header, print_row, spread
from torchao.optim import AdamW8bit as TorchaoAdamW

import steprule.torch as optim
from steprule.bench.contenders import parameters
from steprule.bench.shapes import SHAPES
from steprule.bench.timing import race

# The libraries' defaults differ.
SETTINGS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
PLAIN, COMPACT = "steprule, float32", "steprule, bfloat16 weights, 8-bit state"
# Each one's weights, its class, and which of ours it is compared with.
CONTENDERS = {
    PLAIN: (torch.float32, optim.AdamW, PLAIN),
    "torch fused, float32": (torch.float32, partial(torch.optim.AdamW, fused=True), PLAIN),
    "DeepSpeed CPUAdam, float32": (torch.float32, partial(DeepSpeedCPUAdam, adamw_mode=True), PLAIN),
    COMPACT: (torch.bfloat16, partial(optim.AdamW, state_dtype="int8"), COMPACT),
    "bitsandbytes, bfloat16 weights, 8-bit state": (torch.bfloat16, BitsAndBytesAdamW, COMPACT),
    "torchao, bfloat16 weights, 8-bit state": (torch.bfloat16, TorchaoAdamW, COMPACT),
}


def checked_step(name, shapes):
    """A contender's step, once it has been seen to do AdamW's work: the first moves each weight by the rate."""
    dtype, build, _ = CONTENDERS[name]
    params = parameters(shapes, dtype=dtype)
    # 16 bits can hold a step from zero.
    watched = max(params, key=torch.numel)
    watched.detach().zero_()
    grad = watched.grad.clone()
    step = build(params, **SETTINGS).step
    step()
    travelled = -(watched.float() * grad.sign()).mean().item()
    if not math.isclose(travelled, SETTINGS["lr"], rel_tol=0.05):
        raise RuntimeError(f"{name} moved its weights by {travelled:.3g}, not by {SETTINGS['lr']}")
    return step


def report(shape_set, runs, seconds):
    steps = {name: checked_step(name, SHAPES[shape_set]) for name in CONTENDERS}
    times = [race(steps, seconds) for _ in range(runs)]
    print(f"\n{shape_set}, {sum(map(math.prod, SHAPES[shape_set])):,} parameters\n")
    print_header(["AdamW", "Step, ms", "Over steprule's in the same format"])
    for name, (_, _, ours) in CONTENDERS.items():
        ratios = "" if name == ours else spread([run[name] / run[ours] for run in times])
        print_row([name, spread(1000 * run[name] for run in times), ratios])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["transformer", "gpt2"])
    parser.add_argument("--runs", type=int, default=RUNS, help="each figure is their median, with their range")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each run, shared by the contenders")
    arguments = parser.parse_args()
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "deepspeed", "bitsandbytes", "torchao"))
    print(f"{versions}; {torch.get_num_threads()} threads; {arguments.runs} runs")
    torch.manual_seed(0)
    for shape_set in arguments.shapes:
        report(shape_set, arguments.runs, arguments.seconds)


if __name__ == "__main__":
    main()
