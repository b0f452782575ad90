import base64
import math
import shutil
from xml.etree import ElementTree

import pytest
from compare.toy_tasks import noise, read_script, scripted, study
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
        yield page


def test_it_opens_with_the_verdicts_and_ends_with_how_to_repeat_it(page):
    sections = page.locator("section").evaluate_all("sections => sections.map(section => section.id)")
    assert sections == ["verdicts", "differences", "curves", "sensitivity", "budget", "defaults", "diverged", "repeat"]
    assert "is better than" in page.inner_text("#verdicts")
    assert page.locator("#differences tbody tr").count() == 36
    for needed in ("Weight decay", "Seed", "Budget", "numpy 2.", "lr="):
        assert needed in page.inner_text("#repeat")


def test_every_chart_loads_offline(page):
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == 8 + 2 + 9 + 1
    assert all(widths)


@pytest.mark.parametrize("width", [360, 1400])
def test_nothing_spills_out_of_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_names_and_messages_stay_text(page):
    assert ODD_NAME in page.inner_text("#verdicts")
    assert ODD_REASON in page.inner_text("#diverged")
    assert page.locator("script, [onerror]").count() == 0
    svg = base64.b64decode(page.locator("#differences img").first.get_attribute("src").partition(",")[2])
    assert "$\\frac$" in "".join(ElementTree.fromstring(svg).itertext())
