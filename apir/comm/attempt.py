"""Keys of its own in the store for each attempt of a job.

torchrun keeps one store across restarts. In it, a restarted rank would find the address that its peer had before, and
fail or hang. The restart count cannot tell attempts apart, since a node that restarts because another did counts none.
"""

from __future__ import annotations

import os
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

_IS_FRESH = "apir/is fresh"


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
