"""The array path beside torch's foreach mode, which is torch's default on accelerators.

It runs on the CPU with the kernel switched off, or on the device named as an argument.
"""

import sys
from unittest import mock

from figures import RUNS, print_header, print_row, spread

from steprule.bench.contenders import builders, clock_for, parameters
from steprule.bench.shapes import SHAPES
from steprule.bench.timing import OURS, race

NAMES = ("SGD", "Adagrad", "RMSprop", "AdamW", "Adamax", "NAdam")

device = sys.argv[1] if sys.argv[1:] else "cpu"
print_header(["Shapes", *NAMES])
with mock.patch("steprule.torch.host.device_route", return_value=("array", "switched off")):
    for shapes in ("mlp", "tiny", "resnet18"):
        cells = [f"`{shapes}`"]
        for name in NAMES:
            makers = builders(name, without=("loop", "fused"))
            steps = {mode: make(parameters(SHAPES[shapes], device)).step for mode, make in makers.items()}
            runs = [race(steps, 0.5, clock=clock_for(device)) for _ in range(RUNS)]
            cells.append(spread(run["foreach"] / run[OURS] for run in runs))
        print_row(cells)
