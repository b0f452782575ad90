"""A quick, seeded run of benchmarks/compare_calibration.py. Each limit is the target, plus sampling error."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
from scipy import stats

BENCHMARK = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "compare_calibration.py")))
STUDIES = 40


def at_most(share, studies=STUDIES):
    return stats.binom.ppf(0.99, studies, share) / studies


@pytest.mark.parametrize("landscape", BENCHMARK.LANDSCAPES, ids=str)
def test_two_entrants_meet_the_targets(landscape):
    twins, lead = (BENCHMARK.average(landscape, behind, STUDIES) for behind in ([0, 0], [0, 1]))
    assert twins.any_winner <= at_most(0.05)
    assert 1 - lead.found <= at_most(0.1)
    assert max(twins.broke_bound, lead.broke_bound) <= at_most(0.1)
    assert twins.excess <= BENCHMARK.single_search_excess(landscape, 200) / 3
    assert (twins.runs + lead.runs) / 2 <= 30


def test_nine_entrants_meet_the_targets():
    landscape = BENCHMARK.Landscape(cliff=True, noise="high", settings=1)
    assert 1 - BENCHMARK.average(landscape, BENCHMARK.ONE_AHEAD, 20).found <= at_most(0.2, 20)
    assert BENCHMARK.average(landscape, BENCHMARK.MOSTLY_WORSE, 10).runs <= 24
