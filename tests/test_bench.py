import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from steprule.bench import corner_suite, storage_suite
from steprule.bench.timing import COMPILED, LIMIT, OURS, Cell, race
from steprule.cli import main

QUICK = ["bench", "--optimizers", " NAdam,sgd", "--shapes", "policy", "--seconds", "0"]


def test_contenders_take_turns_and_untimed_work_comes_first():
    calls = []
    contenders = {name: lambda name=name: calls.append(name) for name in "ab"}
    times = race(contenders, 0, before={"b": lambda: calls.append("-")}, clock=lambda call: call() or len(calls))
    assert "".join(calls) == "aa-b-b" + "a-b" * 5 and times == {"a": 13, "b": 15}


def test_the_speedup_is_over_the_best_eager_peer():
    assert Cell("Adam", "mlp", {OURS: 2, "loop": 9, "fused": 6, LIMIT: 1, COMPILED: 3}).speedup == 3


def test_json(capsys):
    assert main([*QUICK, "--suite", "torch", "--json"]) == 0
    nadam, sgd = json.loads(capsys.readouterr().out)["cells"]
    assert (nadam["bytes_moved"], sgd["bytes_moved"]) == (28 * 11085, 20 * 11085)
    assert sgd["seconds"].keys() == {OURS, "loop", "foreach", "fused", LIMIT}


def test_the_table_covers_a_training_loop(capsys):
    main([*QUICK, "--suite", "loop", "--optimizers", "adam"])
    output = capsys.readouterr().out
    assert "Adam: training an MLP" in output and "geometric mean" in output


def test_muon_steps_the_matrices_of_each_set_that_has_any(capsys):
    assert main([*QUICK, "--optimizers", "muon", "--shapes", "policy,tiny", "--suite", "torch", "--json"]) == 0
    cells = json.loads(capsys.readouterr().out)["cells"]
    assert [(cell["shapes"], cell["bytes_moved"]) for cell in cells] == [("policy", 20 * 10816)]
    assert cells[0]["seconds"].keys() == {OURS, "loop", LIMIT}


def test_compact_state_holds_about_seven_bytes(monkeypatch):
    monkeypatch.setitem(storage_suite.SHAPES, "square", [(128, 128)])
    cell = next(cell for cell in storage_suite.cells([], ["square"], 0) if "weights, int8" in cell.work)
    assert cell.notes["bytes a parameter"] == pytest.approx(7.1, abs=0.01)


def test_corners(monkeypatch):
    monkeypatch.setattr(corner_suite, "_MOBILE", [(3, 3)])
    monkeypatch.setattr(
        corner_suite, "_CORNERS", {name: corner_suite._CORNERS[name] for name in ("complex", "a schedule")}
    )
    assert [cell.shapes for cell in corner_suite.cells(["Adam"], [], 0)][:3] == [
        "complex",
        "a schedule",
        "construction",
    ]


def test_an_unknown_name_lists_the_choices(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--shapes", "bert"])
    assert "unknown name 'bert'. Choose from: all, mlp" in capsys.readouterr().err


def test_the_average_is_raced_against_torchs_and_counts_its_bytes(monkeypatch):
    monkeypatch.setitem(storage_suite.SHAPES, "square", [(128, 128)])
    monkeypatch.setattr(storage_suite, "_FORMATS", {})
    cell = next(storage_suite.cells([], ["square"], 0))
    assert (cell.work, len(cell.seconds), cell.bytes_moved) == ("AdamW with ema_decay", 2, 36 * 128 * 128)


def test_runs_become_a_table_of_medians_and_ranges(tmp_path):
    for run, peer in enumerate((3, 9, 4)):
        cell = Cell("Adam", "mlp", {OURS: 2, "fused": peer})
        cells = [{"suite": "torch", **asdict(cell), "speedup": cell.speedup}]
        (tmp_path / f"{run}.json").write_text(json.dumps({"cells": cells}))
    script = Path(__file__).parents[1] / "benchmarks" / "tables.py"
    printed = subprocess.check_output([sys.executable, "-X", "utf8", script, *tmp_path.iterdir()], encoding="utf-8")
    assert "| mlp | 2.00 (1.50–4.50) |" in printed and "memory limit" not in printed
