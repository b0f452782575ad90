import base64
import csv
import math
import shutil
from xml.etree import ElementTree

import pytest
from compare.toy_tasks import noise, read_script, scripted, study, valley
from playwright.sync_api import sync_playwright

ODD_NAME = "<script>alert(1)</script> $\\frac$ & 最適化"
ODD_REASON = '<img src="x" onerror="alert(2)">'


def entrant(name, rank):
    def loss(lr, trial):
        if lr > 0.1 and rank % 2:
            trial.diverge(ODD_REASON)
        trial.report(1, val_loss=9.0)
        return 1 + rank / 10 + (math.log10(lr) + 2) ** 2 + noise(trial, rank) / 50

    return scripted(name, loss)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on the PATH")
    names = [*"abcdefg", "w" * 60, ODD_NAME]
    result = study(read_script, map(entrant, names, range(9)), tmp_path_factory.mktemp("study"), margin=0.05)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_context(offline=True).new_page()
        complaints = []
        for event in ("console", "pageerror", "requestfailed"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(result.report.as_uri())
        assert not complaints
        page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
        yield page


def test_it_opens_with_the_answer_and_leaves_the_pairs_to_the_appendix(page):
    sections = page.locator("section").evaluate_all("sections => sections.map(section => section.id)")
    assert sections == ["answer", "ranking", "curves", "sensitivity", "optimizers", "appendix"]
    assert page.inner_text("#answer").startswith("Use a")
    assert "optimizer = " in page.inner_text("#answer pre")
    assert (page.locator("#ranking tbody tr").count(), page.locator("#pairs tbody tr").count()) == (9, 36)
    for needed in ("Weight decay", "Seed", "Budget", "numpy 2."):
        assert needed in page.inner_text("#repeat")


def test_every_chart_loads_offline(page):
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == 1 + 2 + 9
    assert all(widths)


@pytest.mark.parametrize("width", [360, 1400])
def test_nothing_spills_out_of_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_and_messages_stay_text(page):
    assert ODD_NAME in page.inner_text("#answer")
    assert ODD_REASON in page.inner_text("#diverged")
    assert page.locator("script, [onerror]").count() == 0
    svg = base64.b64decode(page.locator("#ranking img").first.get_attribute("src").partition(",")[2])
    assert "$\\frac$" in "".join(ElementTree.fromstring(svg).itertext())


@pytest.mark.parametrize("loss", [1.0, math.inf], ids=["level", "diverged"])
def test_a_lone_entrant_with_nothing_to_show_still_gets_a_report(tmp_path, loss):
    result = study(read_script, [scripted("only", lambda lr, trial: loss)], tmp_path)
    assert ("Use only." if loss == 1 else "Every optimizer diverged") in result.report.read_text("utf-8")


def test_the_csv_files_hold_numbers_as_numbers_and_names_as_text(tmp_path, no_charts):
    names = ["=1+1", "1e-3", 'a, "b" é', "@x"]
    result = study(read_script, [valley(name, rank - 1) for rank, name in enumerate(names)], tmp_path)
    entrants, runs = (
        list(csv.DictReader((tmp_path / name).read_text("utf-8-sig").splitlines()))
        for name in ("results.csv", "runs.csv")
    )
    assert [row["optimizer"] for row in entrants] == ["'=1+1", "'1e-3", 'a, "b" é', "'@x"]
    assert float(entrants[0]["mean"]) == pytest.approx(-1, abs=0.05)
    assert float(entrants[0]["setting_lr"]) == result.settings["lr"]
    assert [float(row["metric_val_loss"]) for row in runs] == [
        run["metrics"]["val_loss"] for run in result.results["runs"]
    ]
