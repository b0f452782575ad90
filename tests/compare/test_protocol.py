"""Which runs a study makes, and when it stops."""

import math

import numpy as np
import pytest
from compare.toy_tasks import by_name, noise, noisy_bowl, read_script, runs, scripted, study, valley

from steprule.compare import Entrant

pytestmark = pytest.mark.usefixtures("no_charts")


def rates(result, name):
    return [run["settings"]["lr"] for run in result.results["runs"] if run["entrant"] == name]


def toward(best):
    def task(trial):
        trial.optimizer.numpy([np.ones(1)])
        trial.report(1, val_loss=1 + math.log10(trial.optimizer.lr / best) ** 2 + noise(trial) / 100)

    return task


def test_each_round_pairs_all_entrants_on_a_fresh_seed(tmp_path):
    result = study(noisy_bowl, " Adam , NADAM : Keras", tmp_path, trials=np.int64(5))
    first, second = (runs(result, name, "centre", "probe") for name in ("adam", "nadam:keras"))
    assert [run["seeds"] for run in first] == [run["seeds"] for run in second]
    assert [(run["round"], run["phase"]) for run in first[:4]] == [
        (1, "centre"),
        (1, "probe"),
        (1, "probe"),
        (2, "centre"),
    ]
    assert len({seed for run in result.results["runs"] for seed in run["seeds"].values()}) == 3 * 4
    assert result.results["pairing"] == {"weights": "held", "batches": "held"}
    assert np.diff(np.log10(rates(result, "adam")[:5])) == pytest.approx(0.8, abs=0.01)


def test_the_defaults_get_one_run_and_are_a_candidate(tmp_path):
    needle = scripted("needle", lambda lr, trial: 1 if lr == 1e-3 else 2 + noise(trial) / 100)
    result = study(read_script, [needle], tmp_path)
    assert [run["settings"] for run in runs(result, "needle", "defaults")] == [{"lr": 1e-3}]
    assert result.settings["lr"] == pytest.approx(1e-3, rel=0.5)


@pytest.mark.parametrize("best", [3e-7, 8.0])
def test_the_search_leaves_a_built_in_range(tmp_path, best):
    assert study(toward(best), "adam", tmp_path).settings["lr"] == pytest.approx(best, rel=0.2)


@pytest.mark.parametrize(("best", "end"), [(1e-4, 0.012345), (8.0, 0.5)])
def test_a_range_that_the_user_gave_is_never_left(tmp_path, best, end):
    result = study(toward(best), [Entrant("mine", "adam", space={"lr": (0.012345, 0.5)})], tmp_path, widen=1)
    assert 0.012345 <= min(rates(result, "mine")) <= max(rates(result, "mine")) <= 0.5
    assert result.settings["lr"] == pytest.approx(end, rel=0.01)
    assert "mine's best lr is at an end of its range" in str(result)


def test_widen_adds_first_trials_and_searches_multiply_the_rounds(tmp_path):
    result = study(toward(0.01), "adam", tmp_path, widen=2, searches=3, seeds=2)
    first = np.log10(rates(result, "adam")[:8])
    assert np.diff(first) == pytest.approx(1, abs=0.01)
    assert -7 <= first[0] <= -6
    assert result.results["plan"]["rounds"] == 6


def test_a_clear_loser_is_dropped_while_the_rest_go_on_with_equal_budgets(tmp_path):
    result = study(read_script, [valley("b", 1), valley("c", 1), valley("loser", 5)], tmp_path, seeds=7, margin=0)
    assert {name: len(own["rounds"]) for name, own in by_name(result).items()} == {"b": 7, "c": 7, "loser": 3}
    assert result.verdict("b", "c") == "undecided"


@pytest.mark.parametrize(("floor", "verdict"), [(3, "better"), (1, "equivalent")])
def test_a_study_stops_when_the_answer_is_known(tmp_path, floor, verdict):
    result = study(read_script, [valley("a", 1), valley("b", floor)], tmp_path, seeds=20, margin=0.2)
    assert result.verdict("a", "b") == verdict
    assert len(by_name(result)["a"]["rounds"]) <= 5


@pytest.mark.parametrize("beyond", [math.nan, 1e6], ids=["diverges", "blows up"])
@pytest.mark.parametrize("seed", range(4))
def test_the_best_rate_keeps_clear_of_a_cliff(tmp_path, beyond, seed):
    cliff = scripted("cliff", lambda lr, trial: beyond if lr > 0.02 else noise(trial) / 100 - math.log10(lr))
    result = study(read_script, [cliff], tmp_path, seeds=7, seed=seed)
    assert 0.008 < result.settings["lr"] < 0.018


def unlucky(name, *rounds):
    """The best of all, except that its centre run diverges in these rounds."""
    numbers = iter(range(1, 100))

    def loss(lr, trial):
        if trial.final and next(numbers) in rounds:
            trial.diverge("bad luck")
        return math.log10(lr / 0.01) ** 2 / 100 + noise(trial) / 100

    return scripted(name, loss)


def test_after_one_divergence_the_evidence_starts_afresh_at_a_lower_rate(tmp_path):
    result = study(read_script, [unlucky("once", 2), valley("steady", 1)], tmp_path, seeds=7)
    assert (result.best, by_name(result)["once"]["rounds"][0]) == ("once", 3)
    assert result.settings["lr"] < runs(result, "once", "centre")[1]["settings"]["lr"] / 1.3
    assert "once diverged at its best known settings in round 2, and is judged on the later rounds" in str(result)


def test_what_keeps_diverging_is_never_recommended(tmp_path):
    hopeless = scripted("hopeless", lambda lr, trial: math.inf)
    entrants = [unlucky("twice", 1, 2), hopeless, valley("steady", 1)]
    result = study(read_script, entrants, tmp_path, seeds=7)
    assert result.best == "steady"
    for name in ("twice", "hopeless"):
        assert [by_name(result)[name][key] for key in ("standing", "settings", "code")] == ["diverged", None, None]
        assert result.verdict(name, "steady") == "undecided"
    assert "twice diverged at its best known settings in rounds 1 and 2, and is not recommended" in str(result)
    assert "hopeless diverged in 5 of 5 runs" in str(result)


def test_a_divergence_too_late_to_recover_from_rules_an_entrant_out(tmp_path):
    result = study(read_script, [unlucky("late", 3)], tmp_path)
    assert (result.best, result.settings, result.code) == (None, None, None)


def test_an_entrant_that_was_dropped_comes_back_if_those_ahead_of_it_diverge(tmp_path):
    entrants = [unlucky("first", 5), unlucky("second", 5), valley("dropped", 5)]
    result = study(read_script, entrants, tmp_path, seeds=7, margin=0)
    assert result.best == "dropped"
    assert by_name(result)["dropped"]["rounds"][:5] == [1, 2, 3, 4, 5]
