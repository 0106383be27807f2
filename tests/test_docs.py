"""Each page's Python runs, top to bottom, and its links lead somewhere."""

import os
import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SNIPPETS = {name: re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL) for name, page in PAGES.items()}
SNIPPETS["dpex.md"] = re.findall(r"(?s)```py\n(.*?)```", PAGES["dpex.md"].read_text()) * (sys.version_info < (3, 12))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if SNIPPETS[name]])
def test_the_snippets_run(name, monkeypatch, tmp_path):
    (tmp_path / "kernels").symlink_to(Path(os.environ["XETILE_HOME"], "kernels"))
    monkeypatch.setenv("XETILE_HOME", str(tmp_path))  # a page may autotune
    monkeypatch.syspath_prepend(ROOT / "examples")
    (script := tmp_path / "snippets.py").write_text("\n".join(SNIPPETS[name]))  # a kernel needs its source
    runpy.run_path(str(script))


def anchors(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", PAGES)
def test_the_links_lead_somewhere(name):
    prose = re.sub(r"(?s)(`+).*?\1", "", PAGES[name].read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose):
        page = PAGES[name].parent / path if path else PAGES[name]
        assert page.exists(), path
        assert not anchor or anchor in anchors(page), f"{path}#{anchor}"
