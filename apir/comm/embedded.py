"""Every rank in this process, stepped in turn on one thread."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from apir.comm.link import Link, finish_bucket
from apir.comm.meeting import Meeting, check_payload
from apir.comm.tensors import Bucket
from apir.comm.transport import FIRST_FREE_CHANNEL, Group, Request, Steps, Transport, wait_for
from apir.comm.world import World
from apir.errors import Error
from apir.ir.mesh import Mesh

_MOST_WAITS_SHOWN = 16


@dataclass(eq=False)
class _Task:
    """A rank's program, or a bucket that it reduces in the background."""

    rank: int
    steps: Steps[Any]
    end: Request
    waits_for: Request | None = None
    result: Any = None

    def can_move(self) -> bool:
        return self.waits_for is None or self.waits_for.done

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
    request: Request


class _Switchboard(threading.local):
    """Matches sends with receives. Nothing is buffered, so a program that needs buffering deadlocks here too."""

    def __init__(self) -> None:
        self.clear()

    def __reduce__(self) -> tuple[type[_Switchboard], tuple[()]]:
        return _Switchboard, ()

    def clear(self) -> None:
        self.tasks: list[_Task] = []
        self._unmatched: defaultdict[tuple[int, int, int], deque[_Post]] = defaultdict(deque)
        self._buckets_started: Counter[tuple[int, Group]] = Counter()
        self._bucket_channels: dict[tuple[Group, int], int] = {}

    def post(self, source: int, target: int, channel: int, post: _Post) -> Request:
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
        self.tasks.append(_Task(rank, steps, Request(what, ())))
        return self.tasks[-1]

    def drive(self) -> None:
        while movable := [task for task in self.tasks if task.can_move()]:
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
    def __init__(self, rank: int, board: _Switchboard) -> None:
        self.rank, self._board = rank, board

    def send(self, x: Tensor, peer: int, channel: int, what: str) -> Request:
        return self._board.post(self.rank, peer, channel, _Post(self.rank, x, True, Request(what, (peer,))))

    def recv(self, out: Tensor, peer: int, channel: int, what: str) -> Request:
        return self._board.post(peer, self.rank, channel, _Post(self.rank, out, False, Request(what, (peer,))))


class _EmbeddedLink(Link):
    def __init__(self, rank: int, board: _Switchboard) -> None:
        super().__init__(_EmbeddedTransport(rank, board))
        self._board = board

    def _start_bucket(
        self, tensors: Sequence[Tensor], group: Group, reduction: str, what: str, spare: Sequence[int]
    ) -> Steps[list[Tensor]]:
        bucket, channel = Bucket(tensors, what), self._board.next_bucket_channel(self.rank, group)
        reductions = [self._all_reduce_on(channel, x, group, reduction, what) for x in bucket.pack(tensors)]
        return self._board.spawn(self.rank, finish_bucket(bucket, reductions), what).outcome()


class EmbeddedWorld(World):
    is_embedded = True

    def __init__(self, mesh: Mesh) -> None:
        self.mesh, self.ranks = mesh, tuple(range(mesh.size))
        self._board = _Switchboard()

    def link(self, rank: int) -> Link:
        if not 0 <= rank < self.mesh.size:
            raise Error(f"{self.mesh!r} has no rank {rank}")
        return _EmbeddedLink(rank, self._board)

    def run(self, programs: Mapping[int, Steps[Any]]) -> dict[int, Any]:
        tasks = [self._board.spawn(rank, program, "its program") for rank, program in programs.items()]
        try:
            self._board.drive()
        finally:
            self._board.clear()
            for task in reversed(tasks):
                task.steps.close()
        return {task.rank: task.result for task in tasks}

    def meet(
        self,
        what: str,
        identity: str = "",
        fingerprint: int | None = None,
        payload: bytes = b"",
        by_line: bool = False,
        balance: int = 0,
    ) -> Meeting:
        check_payload(payload, what)
        return Meeting(payload, ())

    def broadcast(self, tensors: Sequence[Tensor], what: str) -> None:
        """There is one copy of each tensor, so nothing is to do."""

    def gather_objects(self, obj: Any, what: str) -> list[Any]:
        return [obj]
