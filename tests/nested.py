"""Some tests need a process of their own, in which pytest runs again. Each of its cases is reported as a subtest."""

from xml.etree import ElementTree

import pytest


def report_cases(subtests, run, reports):
    """`run` has ended, and has left a JUnit report for each of its processes."""
    outcomes = {}
    for report in filter(lambda path: path.exists(), reports):
        for case in ElementTree.parse(report).iter("testcase"):
            outcomes.setdefault(f"{case.get('classname').rpartition('.')[2]}::{case.get('name')}", []).extend(case)
    for name, found in outcomes.items():
        with subtests.test(name):
            if failures := [each.text for each in found if each.tag in ("failure", "error")]:
                pytest.fail(failures[0], pytrace=False)
            if skips := [each.get("message") for each in found if each.tag == "skipped"]:
                pytest.skip(skips[0])
    assert run.returncode == 0, run.stdout + run.stderr
    assert outcomes and run.stdout.count(" passed") == len(reports), run.stdout
