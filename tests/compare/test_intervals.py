import numpy as np
import pytest
from scipy import stats

from steprule.compare.design.intervals import ALPHA, FIRST_LOOK, Evidence, lead, look_alpha

NOISE = np.array([0.3, -0.1, 0.2, -0.5, 0.1])
SHARED = np.array([5.0, -3.0, 8.0, 1.0, 0.0])


def evidence(losses, gain_left=0.0):
    return Evidence(dict(enumerate(losses, 1)), gain_left)


def lead_by(gaps, comparisons=1, gain_left=0.0):
    return lead(evidence(SHARED), evidence(SHARED + gaps, gain_left), 5, comparisons)


@pytest.mark.parametrize("comparisons", [1, 8])
def test_an_interval_is_scipys_paired_t_interval_at_the_corrected_level(comparisons):
    reference = stats.ttest_rel(SHARED + NOISE + 1, SHARED).confidence_interval(1 - 0.025 / comparisons)
    found = lead_by(NOISE + 1, comparisons)
    assert (found.low, found.high) == pytest.approx(reference)


@pytest.mark.parametrize("last", [2, 3, 4, 7, 30])
def test_all_looks_together_spend_the_stated_error(last):
    assert sum(look_alpha(number, last) for number in range(min(FIRST_LOOK, last), last + 1)) == pytest.approx(ALPHA)


@pytest.mark.parametrize(
    ("gaps", "margin", "verdict"),
    [
        (NOISE + 1, 0, "better"),
        (NOISE - 1, 0, "worse"),
        (NOISE + 0.1, 0, "undecided"),
        (NOISE + 1, 1.1, "undecided"),
        (NOISE, 0.6, "equivalent"),
        (NOISE + 1, 2, "equivalent"),
        (0 * NOISE, 0, "equivalent"),
    ],
)
def test_verdicts(gaps, margin, verdict):
    assert lead_by(gaps).verdict(margin) == verdict


def test_a_rival_that_tuning_may_yet_improve_is_not_beaten():
    assert lead_by(NOISE / 100 + 1, gain_left=1.1).verdict(0) == "undecided"


def test_only_shared_rounds_are_compared():
    assert lead(evidence(SHARED), evidence(SHARED[:3] + 1), 5, 1).mean == 1
    assert lead(evidence(SHARED), evidence(SHARED[:1]), 5, 1) is None


def test_scores_that_ignore_the_seed_prove_nothing():
    assert lead(evidence(np.zeros(5)), evidence(np.ones(5)), 5, 1).verdict(0) == "undecided"
