from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from steprule.compare.statistics import compare_pairs, expected_best, observations_needed

NOISE = np.array([0.3, -0.1, 0.2, -0.5, 0.1])
SHARED = np.array([5.0, -3.0, 8.0, 1.0, 0.0])


def one_pair(gaps, margin=0.0):
    (pair,) = compare_pairs({"a": SHARED + gaps, "b": SHARED}, margin)
    return pair


def test_one_pair_matches_scipys_paired_t_test():
    pair, reference = one_pair(NOISE + 1), stats.ttest_rel(SHARED + NOISE + 1, SHARED)
    assert pair.p_value == pytest.approx(reference.pvalue)
    assert (pair.low, pair.high) == pytest.approx(reference.confidence_interval())


@pytest.mark.parametrize(
    ("gaps", "margin", "verdict"),
    [
        (NOISE + 1, 0, "better"),
        (NOISE - 1, 0, "worse"),
        (NOISE + 0.1, 0, "undecided"),
        (NOISE, 0.5, "equivalent"),
        (NOISE + 1, 2, "equivalent"),
        (0 * NOISE, 0, "equivalent"),
    ],
)
def test_verdicts(gaps, margin, verdict):
    assert one_pair(gaps, margin).verdict == verdict


def test_verdicts_and_intervals_follow_holms_adjusted_p_values():
    rng = np.random.default_rng(0)
    for _ in range(30):
        scores = {name: rng.normal(shift, 1, 6) for shift, name in enumerate("abcde")}
        pairs = sorted(compare_pairs(scores, 0), key=lambda pair: pair.p_value)
        adjusted = np.maximum.accumulate([pair.p_value * (10 - rank) for rank, pair in enumerate(pairs)])
        assert [pair.verdict != "undecided" for pair in pairs] == list(adjusted < 0.05)
        assert [pair.low * pair.high > 0 for pair in pairs] == list(adjusted < 0.05)


def test_a_diverged_entrant_gets_no_interval_and_still_counts_in_the_correction():
    measured, *others = compare_pairs({"a": SHARED + NOISE, "b": SHARED, "c": None}, 0)
    assert measured.confidence == pytest.approx(1 - 0.05 / 3)
    assert {(pair.verdict, pair.mean, pair.reason) for pair in others} == {("undecided", None, "a run diverged")}


def test_scores_that_ignore_the_seed_prove_nothing():
    (pair,) = compare_pairs({"a": np.ones(5), "b": np.zeros(5)}, 0)
    assert pair.verdict == "undecided"
    assert "seeds changed nothing" in pair.reason


@pytest.mark.parametrize(("effect", "needed"), [(0.2, 199), (0.5, 34), (0.8, 15), (0.01, None), (0.0, None), (50, 2)])
def test_observations_needed_match_the_power_tables(effect, needed):
    assert observations_needed(effect, 0.05, 2) == needed


def test_an_undecided_pair_says_how_many_seeds_would_decide_it():
    assert one_pair(NOISE + 0.5 * NOISE.std(ddof=1)).needed == 34


def test_expected_best_matches_every_subset():
    values = np.array([np.nan, np.nan, 1.0, 2.5, 2.5, 7.0])
    subsets = [[max(np.nan_to_num(draw, nan=-1)) for draw in combinations(values, k)] for k in range(1, 7)]
    assert expected_best(values) == pytest.approx([np.mean([best for best in draws if best > 0]) for draws in subsets])


def test_expected_best_of_thousands_of_trials():
    k = np.arange(1, 3001)
    assert expected_best(k.astype(float)) == pytest.approx(k * 3001 / (k + 1))
