"""What the collectives are built on: sends and receives that do not wait."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

T = TypeVar("T")
Group = tuple[int, ...]

# Messages between two ranks keep their order within a channel, and channels do not hold each other up.
COLLECTIVES, PIPELINE, BUCKETS, FIRST_FREE_CHANNEL = range(4)


@dataclass(eq=False)
class Request:
    """Something under way, for which a program can wait by yielding it."""

    what: str
    peers: Group
    done: bool = False


Steps = Generator[Request, None, T]


def wait_for(requests: Iterable[Request]) -> Steps[None]:
    for request in requests:
        if not request.done:
            yield request


def when_done(requests: Iterable[Request], result: T) -> Steps[T]:
    yield from wait_for(requests)
    return result


class Pending(Generic[T]):
    """A result on its way. `yield from pending.wait()` gives it, any number of times."""

    _result: T

    def __init__(self, rest: Steps[T]) -> None:
        self._rest: Steps[T] | None = rest

    def wait(self) -> Steps[T]:
        if self._rest is not None:
            self._result = yield from self._rest
            self._rest = None
        return self._result


class Transport(ABC):
    """One rank's messages. Tensors are contiguous, and are left alone until the request is done."""

    rank: int

    @abstractmethod
    def send(self, x: Tensor, peer: int, channel: int, what: str) -> Request: ...

    @abstractmethod
    def recv(self, out: Tensor, peer: int, channel: int, what: str) -> Request: ...
