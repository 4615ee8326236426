"""What apir keeps in torch.distributed's store: keys of its own for each restart, and notes on failures.

torchrun keeps one store across restarts. In it, a restarted rank would find the address that its peer had before, and
fail or hang. The restart count cannot tell attempts apart, since a node that restarts because another did counts none.

A rank that gives up closes its connections, so to its other peers it looks dead. It therefore leaves a note in the
store, and they follow the notes to the first cause.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from apir.comm.transport import Group

_IS_FRESH = "apir/is fresh"
# Gloo closes the sockets before the rank can write its note, so the note may be late.
_GRACE_SECONDS = 1.0


def fresh_store(store: dist.Store, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Each rank leaves a random question, which rank 0 answers with a prefix. Answers to old ones go unread."""
    store, token = dist.PrefixStore("apir/attempts", store), secrets.token_hex(8)
    if rank:
        store.set(f"question/{rank}", token)
        fresh = dist.PrefixStore(store.get(f"answer/{token}").decode(), store)
        fresh.set(f"joined/{rank}", "")
        return fresh
    fresh, deadline = dist.PrefixStore(token, store), time.monotonic() + timeout.total_seconds()
    waiting = list(range(1, size))
    while waiting := [peer for peer in waiting if not fresh.check([f"joined/{peer}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"rank {waiting[0]} did not join within {timeout.total_seconds():g} s")
        for peer in waiting:
            if store.check([f"question/{peer}"]):
                store.set(f"answer/{store.get(f'question/{peer}').decode()}", token)
        time.sleep(0.005)
    return fresh


def mark_fresh(group_store: dist.Store) -> None:
    group_store.set(_IS_FRESH, "")


def attempt_of(group_store: dist.Store) -> str:
    """For a process group that the user started, the restart count is the best there is."""
    return "fresh" if group_store.check([_IS_FRESH]) else os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")


def all_arrive(store: dist.Store, size: int, seconds: float) -> bool:
    """A barrier that a rank may give up. All who have come get the same answer, and the next one starts afresh."""
    number, deadline = store.add("number", 0), time.monotonic() + seconds
    outcome = f"outcome/{number}"
    is_last = store.add(f"arrived/{number}", 1) == size
    while not is_last and not store.check([outcome]) and time.monotonic() < deadline:
        time.sleep(0.01)
    # Each of these changes its key only if no other rank has.
    store.compare_set("number", str(number), str(number + 1))
    return store.compare_set(outcome, "", "all" if is_last else "some") == b"all"


class FailureNote(NamedTuple):
    text: str
    peers: Group
    """The ranks that it waited for; none if its own program raised."""


def leave_note(store: dist.Store, rank: int, note: FailureNote) -> None:
    try_briefly(lambda: store.set(f"note/{rank}", json.dumps(note)))


def follow_notes(store: dist.Store, rank: int, peers: Group) -> list[FailureNote]:
    """The note of a peer that `rank` waited for, then that of a peer which it waited for, and so on."""
    notes: list[FailureNote] = []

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

    try_briefly(follow)
    return notes.copy()


def _read(store: dist.Store, rank: int) -> FailureNote:
    text, peers = json.loads(store.get(f"note/{rank}"))
    return FailureNote(text, tuple(peers))


def try_briefly(use_store: Callable[[], object], seconds: float = 2 * _GRACE_SECONDS) -> None:
    """The store may live in the very process that died or froze."""

    def attempt() -> None:
        with contextlib.suppress(RuntimeError):
            use_store()

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
