"""A study takes a new entrant, margin or metric, and keeps its runs."""

import math
from functools import partial

import pytest
from compare.toy_tasks import by_name, noise, read_script, run_files, saved_metrics, scripted, study, valley

from steprule.compare import StudyError

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def again(tmp_path):
    return partial(study, read_script, out=tmp_path / "out", seeds=7)


def test_a_new_entrant_costs_its_own_runs_and_gives_the_study_that_had_it_from_the_start(again, tmp_path):
    old, new = [valley("b", 1), valley("c", 1)], valley("a", 3)
    again(old, margin=0)
    before = run_files(tmp_path / "out")
    grown = again([*old, new], margin=0)
    after = run_files(tmp_path / "out")
    assert before.items() <= after.items()
    assert len(after) - len(before) == by_name(grown)["a"]["runs"]
    again([new, *old[::-1]], margin=0, out=tmp_path / "fresh")
    assert saved_metrics(tmp_path / "out") == saved_metrics(tmp_path / "fresh")


def test_a_close_newcomer_calls_its_rival_back_but_not_the_loser(again):
    old = [valley("good", 1), valley("bad", 5)]
    assert {own["runs"] for own in again(old, margin=0.001).results["entrants"]} == {16}
    grown = by_name(again([*old, valley("close", 1)], margin=0.001))
    assert {name: own["runs"] for name, own in grown.items()} == {"good": 28, "close": 28, "bad": 16}


def test_an_entrant_can_be_left_out_and_come_back_but_not_change(again, tmp_path):
    both = [valley("a", 1), valley("b", 1)]
    first = again(both, margin=0)
    before = run_files(tmp_path / "out")
    assert list(by_name(again(both[:1], margin=0))) == ["a"]
    with pytest.raises(StudyError, match="an optimizer changed: b"):
        again([valley("b", 2)], margin=0)
    assert again(both, margin=0).results == first.results
    assert run_files(tmp_path / "out") == before


def test_a_new_margin_is_judged_from_the_saved_runs(again, tmp_path):
    entrants = [valley("a", 1, 0.001), valley("b", 1.1, 0.001)]
    assert again(entrants, margin=0.5).verdict("a", "b") == "equivalent"
    before = run_files(tmp_path / "out")
    assert again(entrants, margin=0.01).verdict("a", "b") == "better"
    assert again(entrants, margin=0.5).verdict("a", "b") == "equivalent"
    assert run_files(tmp_path / "out") == before


def test_a_new_metric_is_judged_from_the_saved_runs(again, tmp_path):
    def entrant(name, loss, accuracy):
        def metrics(lr, trial):
            off = math.log10(lr / 0.01) ** 2 / 10 + noise(trial, loss) / 1000
            return {"val_loss": loss + off} | ({"val_accuracy": accuracy - off} if trial.final else {})

        return scripted(name, metrics)

    entrants = [entrant("a", 1, 10), entrant("b", 2, 90)]
    assert again(entrants).best == "a"
    before = run_files(tmp_path / "out")
    by_accuracy = again(entrants, metric="accuracy")
    assert by_accuracy.best == "b"
    assert "tuned for loss, not for accuracy" in str(by_accuracy)
    with pytest.raises(StudyError, match=r"lack val_error\. They have val_loss, val_accuracy"):
        again(entrants, metric="error")
    assert again(entrants).best == "a"
    assert run_files(tmp_path / "out") == before
