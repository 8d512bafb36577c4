"""Every Python snippet in the docs runs, each page's in order, in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
#: These pages start from a run that is there already. `test_reading_page.py` and `test_format.py` run them.
ELSEWHERE = {"reading.md", "format.md"}


def snippets(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUNNABLE = [page for page in PAGES if snippets(page) and page.name not in ELSEWHERE]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * ("capture.launch(" in snippets(page)))
        for page in RUNNABLE
    ],
    ids=lambda page: page.name,
)
def test_the_snippets_run(page, tmp_path, monkeypatch, request):
    code = snippets(page)
    monkeypatch.chdir(tmp_path)
    if "capture.launch(" in code:
        environment = request.getfixturevalue("ray_cluster").environment
        result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-4000:]
    else:
        (tmp_path / "page.py").write_text(code)  # AutoGraph reads the source
        exec(compile(code, tmp_path / "page.py", "exec"), {"__name__": "page"})
    assert list(tmp_path.rglob("zarr.json")), "the page recorded nothing"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (
                target,
                anchor,
            )
