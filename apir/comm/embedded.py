"""Every rank in this process, stepped in turn on one thread."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from apir.comm.collectives import Communicator, finish_bucket
from apir.comm.handshake import Handshake, check_payload
from apir.comm.transport import FIRST_FREE_CHANNEL, Bucket, Group, Steps, Transport, Work, wait_for
from apir.comm.world import World
from apir.errors import Error
from apir.ir.mesh import Mesh

_MOST_WAITS_SHOWN = 16


@dataclass(eq=False)
class _Task:
    """A rank's program, or a bucket that it reduces in the background."""

    rank: int
    steps: Steps[Any]
    end: Work
    waits_for: Work | None = None
    result: Any = None

    def step(self) -> None:
        try:
            self.waits_for = next(self.steps)
        except StopIteration as stop:
            self.result, self.end.done = stop.value, True

    def outcome(self) -> Steps[Any]:
        yield from wait_for([self.end])
        return self.result


@dataclass
class _Post:
    rank: int
    tensor: Tensor
    is_send: bool
    request: Work


class _MessageMatcher(threading.local):
    """Matches sends with receives. Nothing is buffered, so a program that needs buffering deadlocks here too."""

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type[_MessageMatcher], tuple[()]]:
        return _MessageMatcher, ()

    def clear(self) -> None:
        self.tasks: list[_Task] = []
        self._unmatched: defaultdict[tuple[int, int, int], deque[_Post]] = defaultdict(deque)
        self._buckets_started: Counter[tuple[int, Group]] = Counter()
        self._bucket_channels: dict[tuple[Group, int], int] = {}

    def post(self, source: int, target: int, channel: int, post: _Post) -> Work:
        queue = self._unmatched[source, target, channel]
        if queue and queue[0].is_send != post.is_send:
            _deliver(*((post, queue.popleft()) if post.is_send else (queue.popleft(), post)))
        else:
            queue.append(post)
        return post.request

    def next_bucket_channel(self, rank: int, group: Group) -> int:
        """A channel that the group's n-th bucket has to itself."""
        self._buckets_started[rank, group] += 1
        bucket = group, self._buckets_started[rank, group]
        return self._bucket_channels.setdefault(bucket, FIRST_FREE_CHANNEL + len(self._bucket_channels))

    def spawn(self, rank: int, steps: Steps[Any], what: str) -> _Task:
        self.tasks.append(_Task(rank, steps, Work(what, ())))
        return self.tasks[-1]

    def drive(self) -> None:
        while movable := [task for task in self.tasks if task.waits_for is None or task.waits_for.done]:
            for task in movable:
                task.step()
            self.tasks = [task for task in self.tasks if not task.end.done]
        if self.tasks or any(self._unmatched.values()):
            raise Error(self._describe_deadlock())

    def _describe_deadlock(self) -> str:
        posts = sorted((post for queue in self._unmatched.values() for post in queue), key=lambda post: post.rank)
        waits = dict.fromkeys(
            f"rank {post.rank} waits to {'send to' if post.is_send else 'receive from'} "
            f"rank {post.request.peers[0]} in {post.request.what}"
            for post in posts
        )
        lines = list(waits)[:_MOST_WAITS_SHOWN]
        if len(waits) > len(lines):
            lines.append(f"and {len(waits) - len(lines)} more")
        return "\n  ".join(["deadlock: no rank can move", *lines])


def _deliver(sent: _Post, received: _Post) -> None:
    if (sent.tensor.shape, sent.tensor.dtype) != (received.tensor.shape, received.tensor.dtype):
        raise Error(
            f"rank {sent.rank} sends {sent.tensor.dtype} {tuple(sent.tensor.shape)} in {sent.request.what}, but rank "
            f"{received.rank} expects {received.tensor.dtype} {tuple(received.tensor.shape)} in {received.request.what}"
        )
    received.tensor.copy_(sent.tensor)
    sent.request.done = received.request.done = True


class _EmbeddedTransport(Transport):
    def __init__(self, rank: int, matcher: _MessageMatcher) -> None:
        self.rank, self._matcher = rank, matcher

    def send(self, x: Tensor, peer: int, channel: int, what: str) -> Work:
        return self._matcher.post(self.rank, peer, channel, _Post(self.rank, x, True, Work(what, (peer,))))

    def recv(self, out: Tensor, peer: int, channel: int, what: str) -> Work:
        return self._matcher.post(peer, self.rank, channel, _Post(self.rank, out, False, Work(what, (peer,))))


class _EmbeddedCommunicator(Communicator):
    def __init__(self, rank: int, matcher: _MessageMatcher) -> None:
        super().__init__(_EmbeddedTransport(rank, matcher))
        self._matcher = matcher

    def _start_bucket(
        self, tensors: Sequence[Tensor], group: Group, reduction: str, what: str, spare: Sequence[int]
    ) -> Steps[list[Tensor]]:
        bucket, channel = Bucket(tensors, what), self._matcher.next_bucket_channel(self.rank, group)
        reductions = [self._all_reduce_on(channel, x, group, reduction, what) for x in bucket.pack(tensors)]
        return self._matcher.spawn(self.rank, finish_bucket(bucket, reductions), what).outcome()


class EmbeddedWorld(World):
    is_embedded = True

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.ranks = mesh, tuple(range(mesh.size))
        self._matcher = _MessageMatcher()

    def communicator(self, rank: int) -> Communicator:
        if not 0 <= rank < self.mesh.size:
            raise Error(f"{self.mesh!r} has no rank {rank}")
        return _EmbeddedCommunicator(rank, self._matcher)

    def run(self, programs: Mapping[int, Steps[Any]]) -> dict[int, Any]:
        tasks = [self._matcher.spawn(rank, program, "its program") for rank, program in programs.items()]
        try:
            self._matcher.drive()
        finally:
            self._matcher.clear()
            for task in reversed(tasks):
                task.steps.close()
        return {task.rank: task.result for task in tasks}

    def handshake(
        self,
        what: str,
        identity: str = "",
        fingerprint: int | None = None,
        payload: bytes = b"",
        by_line: bool = False,
        balance: int = 0,
    ) -> Handshake:
        check_payload(payload, what)
        return Handshake(payload, ())

    def roll_call(self) -> None:
        """All ranks are here."""

    def check_later(
        self, terms: Tensor, passes: Callable[[list[Any]], bool], on_failure: Callable[[], None], what: str
    ) -> None:
        """One process cannot differ from itself."""

    def finish_checks(self) -> None:
        """None is open."""

    def broadcast(self, tensors: Sequence[Tensor], what: str) -> None:
        """There is one copy of each tensor, so nothing is to do."""

    def gather_objects(self, obj: Any, what: str) -> list[Any]:
        return [obj]
