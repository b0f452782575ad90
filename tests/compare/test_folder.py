"""Nothing is lost, and nothing is mixed up."""

import errno
import json
import os
from functools import partial

import numpy as np
import pytest
from compare.toy_tasks import noisy_bowl, saved_metrics, study
from filelock import FileLock

from steprule.compare import StudyError
from steprule.compare.fingerprint import code_fingerprints
from steprule.compare.worker import Job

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
    assert (len(executed), len(set(executed))) == (21, 20)
    assert saved_metrics(tmp_path / "full") == saved_metrics(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 21}, "steps was 20 and is now 21"),
        ({"margin": 0.5}, "margin was 0.0 and is now 0.5"),
        ({"optimizers": "adam,nag"}, "the optimizers were adam, sgd and are now adam, nag"),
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


@pytest.mark.parametrize(("content", "message"), [("{", "is damaged"), (json.dumps({"format": 2}), "has format 2")])
def test_an_unreadable_run_is_named(tmp_path, content, message):
    study(noisy_bowl, "adam,sgd", tmp_path)
    (tmp_path / "report.html").unlink()
    (tmp_path / "runs" / "0-tuning-0-1.json").write_text(content)
    with pytest.raises(StudyError, match=f"0-tuning-0-1.json {message}"):
        study(noisy_bowl, "adam,sgd", tmp_path)
