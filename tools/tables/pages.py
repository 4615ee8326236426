"""The part of a page of the manual that a script writes: all that follows a marker."""

from collections.abc import Sequence
from pathlib import Path

MARKER = "<!-- A script writes the rest of this page. -->\n"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first cell of a row is a name in code."""
    lines = [f"| `{name}` | {' | '.join(cells)} |" for name, *cells in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines])


def rewrite(page: Path, text: str) -> None:
    page.write_text(f"{page.read_text(encoding='utf-8').partition(MARKER)[0]}{MARKER}\n{text}\n", encoding="utf-8")


def rows_of(page: Path) -> list[list[str]]:
    """The cells of the written table, without its header."""
    lines = page.read_text(encoding="utf-8").partition(MARKER)[2].splitlines()
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]
