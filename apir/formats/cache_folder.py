"""The disk cache's files. Any number of processes may read, write and evict at once, with no lock."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import uuid
import zlib
from collections.abc import Iterator

from apir.errors import warn

VARIABLE = "APIR_CACHE_DIR"
MAX_BYTES = 256 * 2**20
MAX_ENTRIES = 512
_OFF = ("off", "0", "false", "no", "none")
_OWN_FILE = re.compile(r"[0-9a-f]{64}\.program(\.[0-9a-f]{32})?")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def location() -> str | None:
    chosen = os.environ.get(VARIABLE, "").strip()
    if chosen.lower() in _OFF:
        return None
    if chosen:
        return os.path.expanduser(chosen)
    path = os.path.join(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "apir")
    return path if os.path.isabs(path) else None


@contextlib.contextmanager
def open_folder() -> Iterator[CacheFolder | None]:
    """None if the cache is off, or cannot be used."""
    path = location() if hasattr(os, "geteuid") else None
    descriptor = None if path is None else _open_private(path)
    try:
        yield None if descriptor is None else CacheFolder(descriptor)
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _open_private(path: str) -> int | None:
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        if os.environ.get(VARIABLE, "").strip():
            warn(f"compiled programs are not cached, because {VARIABLE} names no folder that apir can use: {error}")
        return None
    if _is_private(os.fstat(descriptor)):
        return descriptor
    os.close(descriptor)
    warn(
        f"compiled programs are not cached, because other users can write to {path}. Set {VARIABLE} to a folder that "
        "only you can write to, or to off"
    )
    return None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


class CacheFolder:
    """It works through the descriptor that was checked, so nobody can put another folder in its place."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def read(self, key: str) -> bytes | None:
        """None if the entry is missing or damaged."""
        try:
            with open(f"{key}.program", "rb", opener=self._open) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or not _is_private(status) or status.st_size > MAX_BYTES:
                    return None
                checksum, packed = file.read(_CHECKSUM_BYTES), file.read()
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
        except OSError:
            return None
        return zlib.decompress(packed) if checksum == _checksum(key, packed) else None

    def write(self, key: str, data: bytes) -> None:
        """An entry appears whole or not at all. A full or read-only disk only leaves it out."""
        name, packed = f"{key}.program", zlib.compress(data, 1)
        unfinished = f"{name}.{uuid.uuid4().hex}"
        try:
            with open(unfinished, "xb", opener=self._open) as file:
                file.write(_checksum(key, packed) + packed)
            os.replace(unfinished, name, src_dir_fd=self._descriptor, dst_dir_fd=self._descriptor)
        except OSError:
            self._remove(unfinished)
        with contextlib.suppress(OSError):
            self._evict()

    def _evict(self) -> None:
        """Keeps the entries that were used last. What a killed writer left behind goes the same way."""
        entries = []
        for name in filter(_OWN_FILE.fullmatch, os.listdir(self._descriptor)):
            with contextlib.suppress(OSError):
                status = os.stat(name, dir_fd=self._descriptor, follow_symlinks=False)
                entries.append((status.st_mtime_ns, status.st_size, name))
        total = 0
        for count, (_, size, name) in enumerate(sorted(entries, reverse=True), 1):
            total += size
            if total > MAX_BYTES or count > MAX_ENTRIES:
                self._remove(name)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self._descriptor)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(name, dir_fd=self._descriptor)


def _checksum(key: str, packed: bytes) -> bytes:
    return hashlib.sha256(key.encode() + packed).digest()
