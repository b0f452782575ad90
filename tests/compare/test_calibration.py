"""A quick, seeded run of benchmarks/compare_calibration.py."""

import runpy
from pathlib import Path

import pytest
from scipy import stats

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "compare_calibration.py"))
STUDIES = 120


@pytest.mark.parametrize(("entrants", "lead"), [(5, 0.0), (2, 1.5)], ids=["false alarms", "planted difference"])
def test_winners_are_declared_as_often_as_theory_says(entrants, lead):
    low, high = stats.binom.interval(0.99, STUDIES, SIMULATION["expected_rate"]("quick", lead))
    assert low <= SIMULATION["observed_rate"]("quick", entrants, lead, STUDIES) * STUDIES <= high
