"""Shared memory in which the members' pieces of one weight lie end to end, so that a gather need not copy them."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor, UntypedStorage

from apir.runtime.comm.recycling import shadow_of
from apir.runtime.comm.tensors import SMALL_BYTES
from apir.runtime.comm.torch_internals import swap_memory

_FAILED = ctypes.c_void_p(-1).value
_homes: weakref.WeakKeyDictionary[UntypedStorage, Home] = weakref.WeakKeyDictionary()


class Home:
    """One member's mapping of the file. It lasts while a tensor lies in it. Python's `mmap` would hold a descriptor."""

    def __init__(self, path: str, name: int, sizes: Sequence[int], place: int) -> None:
        """`name` is the same in every member, and `sizes` are their pieces' bytes. Raises `OSError`."""
        self.name, self.sizes, self.place = name, tuple(sizes), place
        self._start, self._end, self._size = sum(sizes[:place]), sum(sizes[: place + 1]), sum(sizes)
        with open(path, "r+b", buffering=0) as file:
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self._address = _libc().mmap(None, self._size, access, mmap.MAP_SHARED, file.fileno(), 0)
        if self._address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc().munmap, self._address, self._size).atexit = False
        self._array = ctypes.c_ubyte * self._size

    def fill(self, piece: Tensor) -> None:
        self._own(0).copy_(piece.untyped_storage())

    def move_in(self, piece: Tensor) -> None:
        """Every view of the piece moves with it."""
        swap_memory(piece.untyped_storage(), self._own(piece.nbytes))
        _homes[piece.untyped_storage()] = self

    def holds(self, piece: Tensor) -> bool:
        return not piece.numel() or piece.data_ptr() == self._address + self._start

    def whole(self, dtype: torch.dtype) -> Tensor:
        """All the pieces. The others' pages are this process's resident memory only while the result lives."""
        array = self._bytes(self._size)
        if self._size >= SMALL_BYTES:
            weakref.finalize(array, self._unmap_the_others).atexit = False
        return torch.frombuffer(array, dtype=dtype)

    def _own(self, counted: int) -> UntypedStorage:
        whole = torch.frombuffer(self._bytes(counted), dtype=torch.uint8)
        return whole.untyped_storage()[self._start : self._end]

    def _bytes(self, counted: int) -> ctypes.Array[ctypes.c_ubyte]:
        array = self._array.from_address(self._address)
        vars(array).update(home=self, shadow=shadow_of(counted))
        return array

    def _unmap_the_others(self) -> None:
        """The file keeps their contents."""
        before, after = self._start - self._start % mmap.PAGESIZE, self._end + -self._end % mmap.PAGESIZE
        for start, size in ((0, before), (after, self._size - after)):
            if size > 0:
                _libc().madvise(self._address + start, size, mmap.MADV_DONTNEED)


def home_of(piece: Tensor) -> Home | None:
    home = _homes.get(piece.untyped_storage())
    return home if home is not None and home.holds(piece) else None


@cache
def _libc() -> ctypes.CDLL:
    libc, pointer, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.restype, libc.mmap.argtypes = pointer, (pointer, size, number, number, number, ctypes.c_long)
    libc.munmap.argtypes, libc.madvise.argtypes = (pointer, size), (pointer, size, number)
    return libc
