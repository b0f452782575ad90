"""Folders in format 1 still open and go on.

studies_v1.tar.xz holds bowl.py and five folders that steprule 0.1.0 wrote under Python 3.11, with the options in
STORED. `unfinished` and `function` lack their last four runs, their results and their report.
"""

import json
import runpy
import sys
import tarfile
from pathlib import Path

import pytest

import steprule
from steprule.compare import Entrant, StudyError

BOWL = {"task": "bowl.py:task", "optimizers": "adam,sgd", "steps": 20, "trials": 4, "seeds": 3}
STORED = {
    "finished": BOWL | {"margin": 0.05},
    "searches": BOWL | {"optimizers": "adam,adamw,nag", "searches": 2, "seeds": 2, "weight_decay": 0.1},
    "ptb": {"task": "ptb", "optimizers": "adam,nadam", "trials": 2, "seeds": 2, "data": "absent"},
    "unfinished": BOWL,
    "function": BOWL,
}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("studies_v1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def reopen(name, **changes):
    return steprule.compare(**STORED[name] | changes, out=name, workers=0, quiet=True)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*.*")}


@pytest.mark.parametrize(
    ("name", "margin", "pair", "verdict", "claim"),
    [
        ("finished", 0.05, ("adam", "sgd"), "undecided", "these tuned settings"),
        ("searches", 0.0, ("adam", "adamw"), "equivalent", "these optimizers at this budget"),
        ("ptb", 0.01, ("nadam", "adam"), "better", "these tuned settings"),
    ],
)
def test_a_finished_study_opens_whole_and_is_left_as_it_was(name, margin, pair, verdict, claim):
    before, saved = contents(name), json.loads(Path(name, "results.json").read_text())
    study = reopen(name)
    assert study.verdict(*pair) == verdict
    assert study.results["plan"]["margin"] == margin
    assert {key: study.results[key] for key in saved} == saved
    assert claim in str(study)
    assert study.report.is_file()
    assert contents(name) == before


@pytest.mark.parametrize("name", ["unfinished", "function"])
def test_an_unfinished_study_keeps_its_runs(name):
    if name == "function" and sys.version_info[:2] != (3, 11):
        pytest.skip("a function is known by its bytecode")
    task = runpy.run_path("bowl.py")["task"] if name == "function" else "bowl.py:task"
    before = contents(f"{name}/runs")
    study = reopen(name, task=task)
    assert study.verdict("sgd", "adam") in ("better", "undecided")
    assert before.items() <= contents(f"{name}/runs").items()
    saved = {json.loads(content)["run"]["metrics"]["val_loss"] for content in before.values()}
    assert saved < {run["metrics"].get("val_loss") for run in study.results["runs"]}


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_changed_code_is_refused(name):
    Path("bowl.py").write_text(Path("bowl.py").read_text().replace("0.03", "0.04"))
    before = contents(name)
    with pytest.raises(StudyError, match=r"the task code changed: bowl\.py"):
        reopen(name)
    assert contents(name) == before


def test_a_finished_study_warns_of_tuning_luck_and_can_be_drawn_again():
    Path("ptb/report.html").unlink()
    study = reopen("ptb")
    for shown in (str(study), study.report.read_text("utf-8")):
        assert "may be luck in tuning" in shown
        assert "-39.5% [-51.1%, -25.1%]" in shown
    assert study.best is None


def test_a_finished_study_keeps_its_margin_when_none_is_given():
    assert reopen("finished", margin=None).results["plan"]["margin"] == 0.05


def test_a_finished_study_grows_without_losing_its_results():
    before = contents("finished")
    study = reopen("finished", optimizers="adam,sgd,nag")
    assert len(study.results["entrants"]) == 3
    assert sum(run["phase"] == "earlier" for run in study.results["runs"]) == 20
    for old, new in {"results.json": "results.format1.json", "report.html": "report.format1.html"}.items():
        assert Path("finished", new).read_bytes() == before[Path("finished", old)]
    assert reopen("finished", optimizers="adam,sgd,nag").results == study.results


def test_earlier_runs_shape_the_tuning_but_are_no_evidence():
    resumed = reopen("unfinished").results
    fresh = steprule.compare(**BOWL, out="fresh", workers=0, quiet=True).results
    assert [own["settings"] for own in resumed["entrants"]] != [own["settings"] for own in fresh["entrants"]]
    assert [own["rounds"] for own in resumed["entrants"]] == [[1, 2, 3]] * 2
    seeds = [
        {run["seeds"]["weights"] for run in resumed["runs"] if run["phase"] == kind} for kind in ("earlier", "centre")
    ]
    assert set.isdisjoint(*seeds)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("finished", {"trials": 5}, "trials was 4 and is now 5"),
        ("ptb", {"steps": 600}, "steps was 500 and is now 600"),
        ("finished", {"optimizers": [Entrant("adam", "adam", settings={"eps": 0.1})]}, "an optimizer changed: adam"),
        ("finished", {"metric": "error"}, "lack val_error"),
    ],
)
def test_another_plan_is_refused(name, changes, message):
    before = contents(name)
    with pytest.raises(StudyError, match=message):
        reopen(name, **changes)
    assert contents(name) == before
