"""The numbered checkpoints in a folder, in the order in which they were saved.

A run that goes back to an earlier step leaves checkpoints with higher numbers behind. Those are abandoned.
"""

from __future__ import annotations

import re
import time
from pathlib import Path
from typing import NamedTuple

from apir.checkpoint.folder import delete, delete_unfinished, is_checkpoint, names_in
from apir.checkpoint.index import read_serial

_NUMBERED = re.compile(r"step-(\d+)")


class Numbered(NamedTuple):
    serial: int
    number: int
    path: Path


def next_serial(path: Path) -> int:
    """The time, unless a machine whose clock is ahead has saved beside this path."""
    others = _numbered_in(path.parent) if _NUMBERED.fullmatch(path.name) else []
    return max([time.time_ns(), *(each.serial + 1 for each in others)])


def lineage(folder: Path) -> list[Numbered]:
    """The one that was saved last and those that led to it, newest first."""
    return _not_abandoned(_numbered_in(folder))


def prune(newest: Path, keep: int | None) -> None:
    """An abandoned checkpoint stays until the run has passed its number, in case going back was a mistake."""
    delete_unfinished(newest.parent, _NUMBERED.fullmatch)
    found = _numbered_in(newest.parent)
    if keep is not None and (own := next((each for each in found if each.path == newest), None)):
        earlier = [each for each in found if each <= own]
        kept = _not_abandoned(earlier)[:keep]
        for each in earlier:
            if each.number < own.number and each not in kept:
                delete(each.path)


def _not_abandoned(found: list[Numbered]) -> list[Numbered]:
    chain: list[Numbered] = []
    for each in sorted(found, reverse=True):
        if not chain or each.number < chain[-1].number:
            chain.append(each)
    return chain


def _numbered_in(folder: Path) -> list[Numbered]:
    listed, found = None, list[Numbered]()
    # Another job may add one and prune the rest while they are looked at.
    while listed != (listed := sorted((int(m[1]), m[0]) for m in map(_NUMBERED.fullmatch, names_in(folder)) if m)):
        found, latest = [], 0
        for number, name in listed:
            if is_checkpoint(path := folder / name):
                # One whose index is damaged is taken to follow those with lower numbers.
                serial = latest if (stored := read_serial(path)) is None else stored
                found.append(Numbered(serial, number, path))
                latest = max(latest, serial)
    return found
