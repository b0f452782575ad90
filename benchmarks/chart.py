"""Draws the README's chart from the medians of runs of `steprule bench --json`.

python benchmarks/chart.py docs/img/speed.svg RUN.json...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

MODELS = {
    "mlp": "MLP\n6 tensors, 0.1M",
    "lora": "LoRA\n192 tensors, 1.2M",
    "tiny": "1,000 tensors\nof 256",
    "resnet18": "ResNet-18\n11.7M",
    "gpt2": "GPT-2\n124M",
}

speedups = defaultdict(list)
for path in sys.argv[2:]:
    for cell in json.loads(Path(path).read_text())["cells"]:
        speedups[cell["work"], cell["shapes"]].append(cell["speedup"])
names = list(dict.fromkeys(name for name, _ in speedups))
figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
width = 0.86 / len(names)
for at, name in enumerate(names):
    places = np.arange(len(MODELS)) + (at - (len(names) - 1) / 2) * width
    bars = axes.bar(places, [np.median(speedups[name, shapes]) for shapes in MODELS], width, label=name)
    axes.bar_label(bars, fmt="%.2g", fontsize=7)
axes.axhline(1, color="black", linewidth=0.8)
axes.set_xticks(range(len(MODELS)), MODELS.values())
axes.set(ylabel="times torch's fastest eager mode", title="Speed of one float32 step on 2 CPU cores")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, ncols=2)
figure.savefig(sys.argv[1], metadata={"Date": None})
