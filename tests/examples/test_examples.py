import os
import re
import subprocess
import sys
from pathlib import Path

import demo
import muon_treebank
import pytest
import torch

EXAMPLES = Path(demo.__file__).parent


def python(*arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTEST_ADDOPTS": ""}
    run = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_the_demo_learns_the_digits_with_both_optimizers():
    shown = python(EXAMPLES / "demo.py", "--epochs", "3")
    ours, theirs = map(float, re.findall(r"([\d.]+)%", shown))
    assert ours > 94
    assert ours == pytest.approx(theirs, abs=1)
    for part in ("time in the optimizer", "first step", "total time", "fused CPU kernel"):
        assert part in shown


def test_the_demo_names_the_file_that_a_folder_lacks(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["demo.py", str(tmp_path)])
    with pytest.raises(SystemExit):
        demo.main()
    assert "train-images-idx3-ubyte.gz is missing" in capsys.readouterr().err


def test_the_numpy_network_learns_with_only_the_base_install():
    block_extras = "sys.modules.update(dict.fromkeys(['torch', 'jax', 'keras', 'sklearn', 'scipy', 'tqdm']))"
    run = "runpy.run_path(sys.argv[1], run_name='__main__')"
    shown = python("-c", f"import runpy, sys; {block_extras}; {run}", EXAMPLES / "numpy_network.py")
    first, *_, last = map(float, re.findall(r"([\d.]+)%", shown))
    assert first < 50
    assert last > 98
    assert "fused CPU kernel" in shown


def test_the_trainer_examples():
    assert " passed" in python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("in_trainers.py")
    )


@pytest.mark.exhaustive
def test_muon_with_adamw_learns_a_text_in_compact_formats(monkeypatch, capsys):
    windows = (torch.arange(40)[:, None] + torch.arange(muon_treebank.CONTEXT + 1)) % 40
    monkeypatch.setattr(muon_treebank, "read_windows", lambda folder: (windows, windows))
    monkeypatch.setattr(sys, "argv", ["muon_treebank.py", "folder", "--compact", "--steps", "30"])
    muon_treebank.main()
    shown = capsys.readouterr().out
    assert "Muon" in shown and "AdamW" in shown
    # Guessing among the text's words would give 40.
    assert float(shown.split()[-1]) < 10
