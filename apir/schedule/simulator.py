"""The pipeline simulator: each rank runs its tasks in order, and waits for the messages that they need.

It finds the deadlocks of schedules and of compiled programs, and gives the times of the planner and the cost model.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from apir.errors import Error


class Deadlock(Error):
    pass


class Task(NamedTuple):
    """Wait for messages, compute, then send a message in the background. Any of the three may be missing."""

    needs: Sequence[Hashable] = ()
    sends: Hashable = None
    link: int = 0
    """Messages queue for their link. A rank has two: 0 inside its node, and 1 to the network."""


class Blocked(NamedTuple):
    position: int
    """Of the task, in its rank's row."""
    message: Hashable


class Simulator:
    """Tasks are numbered row after row. Their order is found once, so that `run` is cheap for any durations."""

    def __init__(self, rows: Sequence[Sequence[Task]]) -> None:
        self.offsets = list(itertools.accumulate(map(len, rows), initial=0))
        """The number of each rank's first task."""
        self.blocked: dict[int, Blocked] = {}
        """The ranks that would wait forever."""
        self._order: list[tuple[int, int, list[int], int]] = []
        senders: dict[Hashable, int] = {}
        waiting: dict[Hashable, list[int]] = {}
        ready = list(range(len(rows)))

        def follow(rank: int) -> Iterator[Blocked]:
            for number, (needs, sends, link) in enumerate(rows[rank], self.offsets[rank]):
                for message in needs:
                    if message not in senders:
                        yield Blocked(number - self.offsets[rank], message)
                self._order.append((number, rank, [senders[message] for message in needs], 2 * rank + link))
                if sends is not None:
                    senders[sends] = number
                    ready.extend(waiting.pop(sends, ()))

        ranks = list(map(follow, ready))
        while ready:
            self.blocked.pop(rank := ready.pop(), None)
            if (blocked := next(ranks[rank], None)) is not None:
                self.blocked[rank] = blocked
                waiting.setdefault(blocked.message, []).append(rank)

    def run(
        self, seconds: Sequence[float], transfers: Sequence[float] = (), starts: Sequence[float] = ()
    ) -> tuple[list[float], list[float]]:
        """When each task ends, and when its message arrives.

        `seconds` is how long each task computes, `transfers` how long its message takes, and `starts` when each rank
        can begin.
        """
        if self.blocked:
            raise Deadlock("the stages would wait for each other forever, so the step has no time")
        clocks = list(starts) or [0.0] * (len(self.offsets) - 1)
        links, transfers = [0.0] * (2 * len(clocks)), transfers or [0.0] * len(seconds)
        ends, arrivals = [0.0] * len(seconds), [0.0] * len(seconds)
        for number, rank, senders, link in self._order:
            now = clocks[rank]
            for sender in senders:
                if arrivals[sender] > now:
                    now = arrivals[sender]
            now = clocks[rank] = ends[number] = now + seconds[number]
            if transfer := transfers[number]:
                now = links[link] = max(links[link], now) + transfer
            arrivals[number] = now
        return ends, arrivals


def barrier(name: Hashable, rank: int, ranks: Sequence[int]) -> tuple[Task, Task]:
    """Tell the others that this rank has come, then wait for them all."""
    return Task(sends=(name, rank)), Task([(name, peer) for peer in ranks])
