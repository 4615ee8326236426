"""Finding the rank at fault.

A rank that gives up closes its connections, so to its other peers it looks dead. It therefore leaves a note in the
store, and they follow the notes to the first cause.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from apir.comm.transport import Group

# Gloo closes the sockets before the rank can write its note, so the note may be late.
_GRACE_SECONDS = 1.0


class Note(NamedTuple):
    text: str
    peers: Group
    """The ranks that it waited for; none if its own program raised."""


def leave_note(store: dist.Store, rank: int, note: Note) -> None:
    _try_briefly(lambda: store.set(f"note/{rank}", json.dumps(note)))


def follow_notes(store: dist.Store, rank: int, peers: Group) -> list[Note]:
    """The note of a peer that `rank` waited for, then that of a peer which it waited for, and so on."""
    notes: list[Note] = []

    def follow() -> None:
        seen, suspects, deadline = {rank}, peers, time.monotonic() + _GRACE_SECONDS
        while (suspects := tuple(peer for peer in suspects if peer not in seen)) and time.monotonic() < deadline:
            found = {peer: _read(store, peer) for peer in suspects if store.check([f"note/{peer}"])}
            if not found:
                time.sleep(0.02)
                continue
            peer = min(found, key=lambda peer: len(found[peer].peers))
            seen.add(peer)
            notes.append(found[peer])
            suspects = found[peer].peers

    _try_briefly(follow)
    return notes.copy()


def _read(store: dist.Store, rank: int) -> Note:
    text, peers = json.loads(store.get(f"note/{rank}"))
    return Note(text, tuple(peers))


def _try_briefly(use_store: Callable[[], None]) -> None:
    """The store may live in the very process that died or froze."""

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            use_store()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(2 * _GRACE_SECONDS)
