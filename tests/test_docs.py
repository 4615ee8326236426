"""Each page's Python blocks run in order, in a process of their own."""

import os
import re
from pathlib import Path

import pytest
import torch
from processes import run_in_processes

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL))


def anchors_of(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)]


def run(script):
    os.chdir(script.parent)
    exec(compile(script.read_text(encoding="utf-8"), script, "exec"), {"__name__": "__main__"})


def run_embedded(page, folder):
    del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"]
    (script := folder / "example.py").write_text(code_of(page), encoding="utf-8")
    run(script)


def run_as_a_rank(script):
    # Under torchrun each process starts with a seed of its own, and forked ones with the same.
    torch.manual_seed(100 + int(os.environ["RANK"]))
    run(script)


@pytest.mark.filterwarnings("default::apir.CaptureWarning")
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    run_in_processes(run_embedded, 1, page, tmp_path, init=False)


@pytest.mark.parametrize("name", ["quick-start.md", "launching.md", "checkpoints.md"])
def test_examples_for_torchrun_run_on_two_ranks(name, tmp_path):
    first = re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs" / name).read_text(encoding="utf-8"))[1]
    (script := tmp_path / "train.py").write_text(first.replace("dp=2, tp=2, pp=2", "pp=2"), encoding="utf-8")
    run_in_processes(run_as_a_rank, 2, script, init=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text(encoding="utf-8")] == []
