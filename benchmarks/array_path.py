"""The array path beside torch's foreach mode, which is torch's default on accelerators.

It runs on the CPU with the kernel switched off, or on the device named as an argument.
"""

import sys
from unittest import mock

from steprule.bench.contenders import builders, clock_for, parameters
from steprule.bench.shapes import SHAPES
from steprule.bench.timing import OURS, race

device = sys.argv[1] if sys.argv[1:] else "cpu"
with mock.patch("steprule.torch.host.device_route", return_value=("array", "switched off")):
    for shapes in ("mlp", "tiny", "resnet18"):
        ratios = []
        for name in ("SGD", "Adagrad", "RMSprop", "AdamW", "Adamax", "NAdam"):
            makers = builders(name, without=("loop", "fused"))
            steps = {mode: make(parameters(SHAPES[shapes], device)).step for mode, make in makers.items()}
            times = race(steps, 0.5, clock=clock_for(device))
            ratios.append(f"{name} {times['foreach'] / times[OURS]:.2f}x")
        print(f"{shapes:10}", ", ".join(ratios))
