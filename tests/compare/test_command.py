"""`steprule compare`, as it is typed."""

import json
import os
import subprocess
import sys

import pytest

from steprule.cli import main

pytestmark = pytest.mark.usefixtures("no_charts")

SCRIPT = """\
import argparse
import numpy as np
from steprule.compare import Entrant

parser = argparse.ArgumentParser()
parser.add_argument("--floor", type=float, default=7)
options = parser.parse_args()
größer = Entrant("any", "adam")

def task(trial):
    trial.optimizer.numpy([np.ones(1)])
    trial.report(1, val_loss=options.floor + parser.parse_args().floor, **trial.settings)
"""


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT, "utf-8")
    monkeypatch.chdir(tmp_path)


def test_a_script_that_parses_arguments_runs_in_a_worker_from_an_ascii_terminal():
    words = ["compare", "train.py:task", "--optimizers", "train.py:größer", "--seeds", "2", "--workers", "1"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    shown = subprocess.check_output([sys.executable, "-m", "steprule", *words], env=environment, text=True)
    assert shown.startswith("Use gr\\xf6\\xdfer.")
    assert "14 +- 0" in shown


def test_a_script_that_demands_arguments_is_told_what_to_change(tmp_path, capsys):
    (tmp_path / "train.py").write_text(SCRIPT.replace("default=7", "required=True"), "utf-8")
    assert main(["compare", "train.py:task"]) == 2
    shown = capsys.readouterr().err
    assert "give them defaults" in shown
    assert "Traceback" not in shown


def test_ranges_are_read_as_they_are_written(tmp_path):
    words = "compare train.py:task --optimizers sgd --seeds 2 --workers 0 --weight-decay 1e-3:1"
    assert main([*words.split(), "--tune", "batch=16:256", "drop=0:0.5", "--tune", "scale=1.0:8"]) == 0
    space = json.loads((tmp_path / "study" / "results.json").read_text())["entrants"][0]["space"]
    assert {name: (span["low"], span["high"], span["linear"], span["whole"]) for name, span in space.items()} == {
        "lr": (pytest.approx(1e-6), 1e4, False, False),
        "weight_decay": (1e-3, 1, False, False),
        "task.batch": (16, 256, False, True),
        "task.drop": (0, 0.5, True, False),
        "task.scale": (1, 8, False, False),
    }


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tune batch", "Write NAME=LOW:HIGH"),
        ("--tune batch=16", "Write LOW:HIGH"),
        ("--weight-decay 1:x", "not a range"),
    ],
)
def test_a_malformed_range_is_named(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "digits", *words.split()])
    assert message in capsys.readouterr().err
