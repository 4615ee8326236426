"""The handshake: a small exchange that shows whether all processes are at the same point of the script."""

from __future__ import annotations

import hashlib
import itertools
import os
import struct
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

import torch

from apir.comm.transport import COLLECTIVES, Steps, Transport, wait_for
from apir.errors import Error

MAX_PAYLOAD_BYTES = 16
_RECORD = struct.Struct(f"<16s8sQ?{MAX_PAYLOAD_BYTES + 1}p")
_NOT_THE_USER = frozenset(("apir", "apir_tools", "torch", "contextlib", "functools", "copy", "threading"))


class Handshake(NamedTuple):
    payload: bytes
    """Rank 0's payload."""
    differing: tuple[int, ...]
    """The ranks whose fingerprint is not that of rank 0."""
    is_balanced: bool = True


class HandshakeRecord(NamedTuple):
    """What one process brings to a handshake."""

    topic: bytes
    fingerprint: bytes
    balance: int
    interrupted: bool
    payload: bytes

    def pack(self) -> bytes:
        return _RECORD.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> HandshakeRecord:
        return cls(*_RECORD.unpack(packed))


class CallSite(NamedTuple):
    """The words behind a topic, sent only when topics differ."""

    what: str
    line: str
    mesh: str
    identity: str


def check_payload(payload: bytes, what: str) -> None:
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise Error(f"{what}: a payload of {len(payload)} bytes; the limit is {MAX_PAYLOAD_BYTES}")


def digest(value: object, size: int) -> bytes:
    return hashlib.blake2b(ascii(value).encode(), digest_size=size).digest()


def user_line() -> str:
    """The innermost line outside PyTorch and apir. Autograd's device threads have none, so the main thread's counts."""
    return (
        _first_user_line(sys._getframe())
        or _first_user_line(sys._current_frames().get(threading.main_thread().ident or 0))
        or "an unknown line"
    )


def _first_user_line(frame: FrameType | None) -> str | None:
    while frame is not None:
        # Generated code has no module name.
        if str(frame.f_globals.get("__name__", "apir")).partition(".")[0] not in _NOT_THE_USER:
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        frame = frame.f_back
    return None


def gather_records(transport: Transport, size: int, record: bytes, what: str) -> Steps[list[bytes]]:
    """Every process's record, all of one length, in log2(size) rounds of one send and one receive (Bruck's way)."""
    rank, width = transport.rank, len(record)
    held = bytearray(record * size)  # Slot i is for rank + i.
    known = 1
    while known < size:
        count = min(known, size - known) * width
        outgoing = torch.frombuffer(held, dtype=torch.uint8, count=count)
        incoming = torch.frombuffer(held, dtype=torch.uint8, count=count, offset=known * width)
        receive = transport.recv(incoming, (rank + known) % size, COLLECTIVES, what)
        yield from wait_for([receive, transport.send(outgoing, (rank - known) % size, COLLECTIVES, what)])
        known *= 2
    starts = ((peer - rank) % size * width for peer in range(size))
    return [bytes(held[start : start + width]) for start in starts]


def gather_bytes(gather: Callable[[bytes], list[bytes]], own: bytes) -> list[bytes]:
    """Every process's bytes, of any lengths, given a way to gather equal lengths."""
    lengths = [int.from_bytes(length) for length in gather(len(own).to_bytes(8))]
    return [padded[:length] for padded, length in zip(gather(own.ljust(max(1, *lengths))), lengths)]


def describe_mismatch(first: CallSite, other: CallSite, other_rank: int) -> str:
    message = (
        f"the ranks are not in the same call: rank 0 is in {first.what} at {first.line}, "
        f"and rank {other_rank} is in {other.what} at {other.line}"
    )
    if first.mesh != other.mesh:
        message += f". Their meshes differ: {first.mesh} against {other.mesh}"
    elif first.what == other.what and first.identity != other.identity:
        pairs = itertools.zip_longest(first.identity, other.identity)
        start = max(0, next(index for index, (a, b) in enumerate(pairs) if a != b) - 40)
        ours, theirs = (identity[start : start + 120] for identity in (first.identity, other.identity))
        message += f". What they pass differs: {ours!r} against {theirs!r}"
    return (
        f"{message}. Every rank must make the same calls in the same order, with the same shapes and modes; "
        "move the call out of any `if` on the rank"
    )
