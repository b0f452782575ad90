"""mypy accepts users' correct programs, and finds their usual slips."""

import os
import re
import subprocess
import sys
from pathlib import Path

import steprule

PROGRAM = """
import numpy as np
import torch

import steprule
import steprule.keras
import steprule.numpy
import steprule.optax
import steprule.torch as optim
from steprule.torch.lr_scheduler import StepLR
from steprule.torch.optimizer import Optimizer, ParamsT

model = torch.nn.Sequential(torch.nn.Linear(2, 2))
adamw: torch.optim.AdamW = optim.AdamW(model.parameters(), lr=torch.tensor(1e-3), betas=(torch.tensor(0.9), 0.99))
optim.SGD([{"params": model.parameters(), "lr": 0.1}], lr=1, momentum=0.9, state_dtype=torch.bfloat16).step()
optim.Adam(model.named_parameters(), state_dtype="int8", max_grad_norm=1, norm_group=torch.distributed.group.WORLD)
optim.RMSprop(model.parameters(), convention="tf1", velocity="plain").explain().upper()
StepLR(adamw, 10).step()
optim.lr_scheduler.CosineAnnealingLR(optim.NAdamax(model.parameters()), 10)
others: list[Optimizer] = [optim.LBFGS(model.parameters()), optim.RAdam(model.parameters())]
optim.from_rule(steprule.RULES["adam"])(model.parameters(), lr=0.1, eps=1e-6).zero_grad()
version: str = steprule.__version__


class Halved(optim.AdamW):
    def __init__(self, params: ParamsT, rate: float) -> None:
        super().__init__(params, lr=rate / 2)


w = np.ones(3, np.float32)
steprule.numpy.Adam([w], lr=lambda updates: 0.1 / (1 + updates), state_dtype=np.float32).step([w])
steprule.numpy.SGD({"w": w}, lr=np.float32(0.1)).step({"w": w})
steprule.numpy.NAdam([{"params": [w], "lr": 0.1}])
steprule.optax.adamw(lambda count: 0.1, convention="torch")
steprule.keras.Adam(1e-3, clipnorm=1.0)

optim.AdamW(model.parameters(), lr="1e-3")  # wrong
optim.AdamW(model.parameters(), lr=lambda step: 0.1)  # wrong
optim.AdamW(model.parameters(), betas=("0.9", 0.99))  # wrong
optim.AdamW(model.parameters(), state_dtype="int4")  # wrong
optim.AdamW(model.parameters(), convention="jax")  # wrong
optim.AdamW(model.parameters(), max_norm=1.0)  # wrong
optim.AdamW(model)  # wrong
optim.AdamW(model.parameters)  # wrong
optim.Adamw  # wrong
optim.AdamW(model.parameters()).setp()  # wrong
optim.from_rule(steprule.RULES["adam"])(model)  # wrong
optim.from_rule(steprule.RULES["adam"])(model.parameters(), state_dtype="int4")  # wrong
StepLR(model, 10)  # wrong
steprule.tourch  # wrong
steprule.numpy.Adam([w], lr="1e-3")  # wrong
steprule.numpy.Adam([w], state_dtype="int4")  # wrong
steprule.numpy.Adam([1.0, 2.0])  # wrong
steprule.numpy.Adamw  # wrong
steprule.optax.adam(0.1, b1="0.9")  # wrong
steprule.optax.adamW  # wrong
steprule.keras.Adam(beta_1="0.9")  # wrong
steprule.keras.Adamw  # wrong
"""


def test_mypy_flags_the_wrong_lines_and_no_others(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "program.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(steprule.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    lines = PROGRAM.splitlines()
    flagged = {lines[int(number) - 1] for number in re.findall(r"^program.py:(\d+): error", result.stdout, re.M)}
    assert flagged == {line for line in lines if line.endswith("# wrong")}, result.stdout + result.stderr
