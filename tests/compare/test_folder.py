"""Nothing is lost, and nothing is mixed up."""

import errno
import json
import os
import shutil
from functools import partial

import numpy as np
import pytest
from compare.toy_tasks import noisy_bowl, run_files, saved_metrics, study
from filelock import FileLock

from steprule.compare import Entrant, StudyError
from steprule.compare.running.worker import Job
from steprule.compare.usercode.fingerprint import code_fingerprints

pytestmark = pytest.mark.usefixtures("no_charts")

TASK_FILE = """\
from parts.bowl import train

def task(trial):
    train(trial)
"""
HELPER_FILE = "from compare.toy_tasks import noisy_bowl as train\n"


def test_a_full_disk_loses_only_the_run_being_written(tmp_path, monkeypatch):
    study(noisy_bowl, "adam,sgd", tmp_path / "unbroken")
    executed, execute = [], Job.execute
    monkeypatch.setattr(Job, "execute", lambda job, run: executed.append(run.id) or execute(job, run))

    def fill_up(descriptor):
        if len(executed) == 7:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fill_up)
        study(noisy_bowl, "adam,sgd", tmp_path / "full")
    assert {path.name for path in (tmp_path / "full" / "runs").iterdir()} == {f"{run}.json" for run in executed[:6]}
    study(noisy_bowl, "adam,sgd", tmp_path / "full")
    assert (len(executed), len(set(executed))) == (
        len(run_files(tmp_path / "unbroken")) + 1,
        len(run_files(tmp_path / "unbroken")),
    )
    assert saved_metrics(tmp_path / "full") == saved_metrics(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 21}, "steps was 20 and is now 21"),
        ({"seeds": 4}, "rounds was 3 and is now 4"),
        ({"tune": {"batch": (1, 9)}}, "tune was"),
        ({"optimizers": [Entrant("adam", "nadam")]}, "an optimizer changed: adam"),
        ({"task": lambda trial: noisy_bowl(trial)}, "the task code changed"),
    ],
)
def test_another_plan_is_refused_with_the_difference(tmp_path, change, message):
    options = {"task": noisy_bowl, "optimizers": "adam,sgd", "out": tmp_path}
    study(**options)
    with pytest.raises(StudyError, match=message):
        study(**options | change)


def test_a_changed_import_is_refused_but_comments_and_line_ends_are_not(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "bowl.py").write_text(HELPER_FILE)
    (tmp_path / "mine.py").write_text(TASK_FILE, "utf-8-sig", newline="\r\n")
    again = partial(study, f"{tmp_path}/mine.py:task", "adam,sgd", tmp_path / "out")
    first = again()
    (tmp_path / "mine.py").write_text("# A comment.\n" + TASK_FILE)
    assert str(again()) == str(first)
    (tmp_path / "parts" / "bowl.py").write_text(HELPER_FILE + "WIDTH = 2\n")
    with pytest.raises(StudyError, match=r"the task code changed: parts/bowl\.py\."):
        again()


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("WIDTH = 3", "WIDTH = 4", {"WIDTH"}),
        ("ones(2)", "zeros(2)", {"DATA"}),
        ("x * WIDTH", "x + WIDTH", {"Model"}),
        ("unused = 1", "unused = 2", set()),
    ],
)
def test_a_function_is_known_by_all_that_it_uses(old, new, changed):
    source = """
WIDTH = 3
DATA = np.ones(2)
unused = 1
class Model:
    def __call__(self, x): return x * WIDTH
def task(trial): return [Model()(row) for row in DATA]
"""

    def fingerprints(text):
        namespace = {"np": np, "__name__": "__main__"}
        exec(text, namespace)
        return code_fingerprints(namespace["task"])

    assert {
        name for name, _ in fingerprints(source).items() ^ fingerprints(source.replace(old, new)).items()
    } == changed


def test_a_second_writer_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(StudyError, match="Another process is writing"):
        study(noisy_bowl, "adam,sgd", tmp_path)


def test_files_that_are_not_a_studys_are_left_alone(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(StudyError, match="not as part of a study"):
        study(noisy_bowl, "adam,sgd", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("results.json", "mine")]


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is damaged"), ('{"format": 2, "run": 3}', "is damaged"), (json.dumps({"format": 3}), "has format 3")],
)
def test_an_unreadable_run_is_named(tmp_path, content, message):
    study(noisy_bowl, "adam,sgd", tmp_path)
    (tmp_path / "results.json").unlink()
    damaged = next(tmp_path.glob("runs/*"))
    damaged.write_text(content)
    with pytest.raises(StudyError, match=f"{damaged.name} {message}"):
        study(noisy_bowl, "adam,sgd", tmp_path)


def test_a_copied_run_file_counts_once_and_one_from_another_study_is_named(tmp_path):
    study(noisy_bowl, "adam,sgd", tmp_path / "a")
    study(noisy_bowl, "adam,sgd", tmp_path / "b", seed=1)
    before, original = saved_metrics(tmp_path / "a"), next(tmp_path.glob("a/runs/*-1-0.json"))
    shutil.copy(original, original.with_stem(f"{original.stem} copy"))
    shutil.copy(original, original.with_stem(original.stem[:-1] + "1"))
    (tmp_path / "a" / "results.json").unlink()
    study(noisy_bowl, "adam,sgd", tmp_path / "a")
    assert saved_metrics(tmp_path / "a") == before

    shutil.copy(original, tmp_path / "b" / "runs")
    (tmp_path / "b" / "results.json").unlink()
    with pytest.raises(StudyError, match=f"{original.name} is from another study"):
        study(noisy_bowl, "adam,sgd", tmp_path / "b", seed=1)


def test_a_deleted_report_is_drawn_again(tmp_path):
    study(noisy_bowl, "adam", tmp_path).report.unlink()
    assert study(noisy_bowl, "adam", tmp_path).report.exists()


@pytest.mark.parametrize(
    ("library", "model", "changed"),
    [
        ("torch", "torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())", ("3", "4")),
        ("torch", "torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())", ("ReLU", "Tanh")),
        ("torch", "torch.nn.Sequential(torch.nn.Dropout(0.1))", ("0.1", "0.2")),
        ("torch", "torch.nn.Linear(2, 3).apply(lambda layer: layer.bias.data.fill_(1))", ("(1)", "(2)")),
        ("torch", "Mine(torch.nn.Dropout(0.1))", ("0.1", "0.2")),
        ("torch", "torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4)), 2)", ("ones", "zeros")),
        ("keras", "keras.Sequential([keras.layers.Dense(3, 'relu')])", ("relu", "tanh")),
    ],
)
def test_a_global_model_is_known_by_what_it_holds(library, model, changed):
    torch = pytest.importorskip("torch")
    source = "class Mine(torch.nn.Module):\n  def __init__(self, part): super().__init__(); self.part = part\n"

    def fingerprints(text):
        namespace = {"torch": torch, library: pytest.importorskip(library), "__name__": "__main__"}
        torch.manual_seed(0)
        exec(f"{source}MODEL = {text}\ndef task(trial): return MODEL", namespace)
        return code_fingerprints(namespace["task"])

    assert fingerprints(model) == fingerprints(model)
    assert fingerprints(model)["MODEL (contents)"] != fingerprints(model.replace(*changed))["MODEL (contents)"]
