"""Gathering weights with no copy: each member's piece moves into a shared `Home`, where the others read it.

A member says that its pieces are ready when it starts a gather, and hears the others when it waits, so one that is
late holds up nobody. Nothing that is borrowed outlives the program: after that, its owner may write to it.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor, UntypedStorage

from apir.errors import Error
from apir.runtime.comm.homes import Home, home_of
from apir.runtime.comm.session import current_session
from apir.runtime.comm.shared_memory import SharedMemory, new_file, path_of
from apir.runtime.comm.torch_internals import swap_memory
from apir.runtime.comm.transport import Group, Request

_STAYS, _MAY_MOVE, _DONE = range(3)

Tell = Callable[[Sequence[int]], list[list[int]]]
"""Gives every member's numbers."""

_movable: weakref.WeakKeyDictionary[UntypedStorage, bool] = weakref.WeakKeyDictionary()
"""A piece moves when it comes for the second time, so that one made for a single gather never does."""


@dataclass
class Offer:
    pieces: Sequence[Tensor]
    sizes: Sequence[tuple[int, ...]]
    """For each piece, every member's bytes."""
    states: tuple[int, ...]
    """For each piece, the name of its home, or else whether it may move."""
    what: str
    requests: list[Request] = field(default_factory=list)
    is_agreed: bool | None = None


class Lender:
    """One member's end. It needs the lines of `memory` to itself, and leaves the buffers untouched."""

    def __init__(self, memory: SharedMemory, group: Group, place: int) -> None:
        self._memory, self._lines, self._group, self._place = memory, memory.lines, group, place
        self._unheard: deque[Offer] = deque()
        self._borrowed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._last: Offer | None = None

    def offer(self, pieces: Sequence[Tensor], sizes: Sequence[tuple[int, ...]], what: str, timeout: float) -> Offer:
        offer = Offer(pieces, sizes, tuple(map(self._state, pieces, sizes)), what)
        self._say(offer, timeout)
        self._last = Offer((), (), (_DONE,), what)
        return offer

    def borrow(self, offer: Offer, timeout: float, tell: Tell) -> list[Tensor] | None:
        """For each piece, all the members' as one flat tensor. If this gives None, it does so in every member."""
        if not self._is_agreed(offer, timeout) or _STAYS in offer.states:
            return None
        wholes = []
        for piece, sizes in zip(offer.pieces, offer.sizes):
            if (home := home_of(piece) or self._move(piece, sizes, tell)) is None:
                return None
            wholes.append(home.whole(piece.dtype))
            self._borrowed.add(wholes[-1].untyped_storage())
        return wholes

    def settle(self, timeout: float) -> None:
        """At the end of a program, wait until no member reads this one's pieces."""
        if (last := self._last) is not None:
            self._copy_borrowed()
            self._say(last, timeout)
            if not self._is_agreed(last, timeout):
                raise Error(f"{last.what}: the ranks {self._group} did not all gather the same weights")

    def close(self) -> None:
        self._copy_borrowed()
        self._memory.close()

    def _copy_borrowed(self) -> None:
        """What is still in use, such as a weight that the model returns, gets memory of its own."""
        for storage in list(self._borrowed):
            swap_memory(storage, storage.clone())
        self._borrowed.clear()
        self._last = None

    def _state(self, piece: Tensor, sizes: tuple[int, ...]) -> int:
        storage = piece.untyped_storage()
        if not any(sizes) or not piece.is_contiguous() or piece.nbytes != storage.nbytes():
            return _STAYS
        if (home := home_of(piece)) is not None:
            return home.name if (home.sizes, home.place) == (sizes, self._place) else _STAYS
        # NumPy's arrays would not follow, and PyTorch marks the memory that it has handed to them as fixed.
        may_move = _movable.get(storage, False) and storage.resizable() and not storage.is_shared()
        _movable.setdefault(storage, True)
        return _MAY_MOVE if may_move else _STAYS

    def _move(self, piece: Tensor, sizes: tuple[int, ...], tell: Tell) -> Home | None:
        home, address = None, [0, 0, 0]
        with contextlib.ExitStack() as cleanup:
            if self._place == 0:
                with contextlib.suppress(OSError):
                    cleanup.callback(os.close, file := new_file(name := secrets.randbits(60) + _DONE + 1, sum(sizes)))
                    address = [os.getpid(), name, file]
            process, name, file = tell(address)[0]
            with contextlib.suppress(OSError):
                home = Home(path_of(process, name, file), name, sizes, self._place)
                home.fill(piece)
            is_everywhere = all(map(all, tell([home is not None])))
        if home is None or not is_everywhere:
            _movable[piece.untyped_storage()] = False
            return None
        home.move_in(piece)
        return home

    def _say(self, offer: Offer, timeout: float) -> None:
        session = current_session()
        for place, line in self._lines.items():
            session.start(request := Request(offer.what, (self._group[place],)), timeout, line.signal, _label(offer))
            offer.requests.append(request)
        self._unheard.append(offer)

    def _is_agreed(self, offer: Offer, timeout: float) -> bool:
        """Signals come in the order of the offers."""
        while offer.is_agreed is None:
            oldest = self._unheard.popleft()
            for request in oldest.requests:
                current_session().wait(request, timeout)
            oldest.is_agreed = all(line.heard == _label(oldest) for line in self._lines.values())
        return offer.is_agreed


def _label(offer: Offer) -> int:
    """Python hashes integers alike in every process."""
    return hash((offer.states, *offer.sizes))
