"""The manual's code runs, and its links lead somewhere."""

import re
import textwrap
from pathlib import Path

import pytest
from support import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_in(page):
    blocks = re.findall(r"^ *```python\n(.*?)^ *```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return "\n".join(map(textwrap.dedent, blocks))


def as_case(page):
    """Each page starts a process, and some import several frameworks."""
    return pytest.param(page, id=page.name, marks=() if page.name == "README.md" else pytest.mark.exhaustive)


@pytest.mark.parametrize("page", [as_case(page) for page in PAGES if code_in(page)])
def test_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(f"{code_in(page)}\nprint('reached the end')\n", encoding="utf-8")
    assert "reached the end" in python("import runpy; runpy.run_path('page.py', run_name='__main__')", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_shows_the_comparison_example_that_is_run():
    assert (ROOT / "examples" / "compare_my_model.py").read_text(encoding="utf-8") in code_in(ROOT / "README.md")
