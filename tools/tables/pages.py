"""The parts of a page of the manual that scripts write: from a marker to the next heading."""

import re
from collections.abc import Sequence
from pathlib import Path

MARKER = "<!-- A script writes the rest of this section. -->\n"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first cell of a row is a name in code."""
    lines = [f"| `{name}` | {' | '.join(cells)} |" for name, *cells in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])


def rewrite(page: Path, text: str, heading: str = "") -> None:
    before, _, after = _parts(page, heading)
    page.write_text(f"{before}\n{text}\n{after}", encoding="utf-8")


def rows_of(page: Path) -> list[list[str]]:
    """The cells of the first written table, without its header."""
    lines = _parts(page, "")[1].splitlines()
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]


def _parts(page: Path, heading: str) -> tuple[str, ...]:
    """Before, in and after the first written part that follows the heading."""
    pattern = rf"(.*?{re.escape(heading)}.*?{re.escape(MARKER)})(.*?)(\n## .*|)"
    found = re.fullmatch(pattern, page.read_text(encoding="utf-8"), re.DOTALL)
    assert found is not None
    return found.groups()
