"""Each page's Python blocks run in order, in a process of their own."""

import os
import re
from pathlib import Path

import pytest
from processes import run_in_processes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL))


def run_embedded(page, folder):
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    os.chdir(folder)
    script = folder / "example.py"
    script.write_text(code_of(page), encoding="utf-8")
    exec(compile(code_of(page), script, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_in_processes(run_embedded, 1, page, tmp_path, init=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")] == []
