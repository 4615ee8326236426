"""Files on a file system or behind an fsspec URL, with the same few methods of `pathlib.Path`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple

from apir.errors import Error

ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError)
"""Any other error may pass, as a mount's do, and must not be taken for an answer."""
_READ_AHEAD_BYTES = 4 * 2**20
_MANGLED_URL = re.compile(r"[a-z][a-z0-9]+:/[^/]")


class StoreError(Error):
    """The store failed or refused, which says nothing of what it holds. So it is no `OSError`."""


class RemoteStatus(NamedTuple):
    st_size: int
    is_folder: bool


@dataclass(frozen=True, order=True)
class RemotePath:
    """It has no `__fspath__`, so that `open` cannot take it for a local path. Nothing about a file is cached."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> RemotePath:
        return self if name in ("", ".") else RemotePath(f"{self.url.removesuffix('/')}/{name}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> RemotePath:
        head = self.url.rpartition("/")[0]
        return self if head.endswith(":/") else RemotePath(head)

    def with_name(self, name: str) -> RemotePath:
        return self.parent / name

    def stat(self) -> RemoteStatus:
        with self._store() as (store, path):
            info = store.info(path)
        return RemoteStatus(info.get("size") or 0, info["type"] == "directory")

    def version(self) -> str:
        """It changes when the file does."""
        with self._store() as (store, path):
            return store.ukey(path)

    def exists(self) -> bool:
        return self._status() is not None

    def is_dir(self) -> bool:
        return (status := self._status()) is not None and status.is_folder

    def is_file(self) -> bool:
        return (status := self._status()) is not None and not status.is_folder

    def is_symlink(self) -> bool:
        return False

    def sizes(self) -> dict[str, int]:
        """Of all that a folder holds, by name."""
        with contextlib.suppress(FileNotFoundError), self._store() as (store, path):
            found = {each["name"].strip("/"): each.get("size") or 0 for each in store.ls(path, detail=True)}
            return {name.rpartition("/")[2]: size for name, size in found.items() if name != path.strip("/")}
        return {}

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        with self._store() as (store, path):
            return store.cat_file(path, start=start, end=end)

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[BinaryIO]:
        from fsspec.spec import AbstractBufferedFile  # type: ignore[import-untyped]

        with self._store() as (store, path):
            options = {"block_size": _READ_AHEAD_BYTES} if mode == "rb" else {}
            with store.open(path, mode, **options) as stream:
                try:
                    yield stream
                except BaseException:
                    # Closing would make what has been written the file.
                    if mode != "rb" and isinstance(stream, AbstractBufferedFile):
                        stream.closed = True
                        stream.discard()
                    raise

    def touch(self, exist_ok: bool = True) -> None:
        with self._store() as (store, path):
            store.pipe_file(path, b"")

    def unlink(self) -> None:
        with self._store() as (store, path):
            store.rm_file(path)

    def copy_to(self, url: str) -> None:
        """Within one store, which does the copying."""
        with self._store() as (store, path), RemotePath(url)._store() as (_, target):
            store.cp_file(path, target)

    def mkdir(self, parents: bool = True, exist_ok: bool = True) -> None:
        """For stores that have real folders. It never makes a bucket."""
        if not self.exists():
            with self._store() as (store, path):
                if store.exists(store.root_marker + path.strip("/").partition("/")[0]):
                    store.makedirs(path, exist_ok=True)

    def rmdir(self) -> None:
        with contextlib.suppress(StoreError), self._store() as (store, path):
            if "/" in path.strip("/") and not self.sizes():
                store.rmdir(path)

    def _status(self) -> RemoteStatus | None:
        try:
            return self.stat()
        except FileNotFoundError:
            return None

    @contextlib.contextmanager
    def _store(self) -> Iterator[tuple[Any, str]]:
        import fsspec  # type: ignore[import-untyped]
        from fsspec.implementations.cached import CachingFileSystem  # type: ignore[import-untyped]

        try:
            store, path = fsspec.url_to_fs(self.url)
            # A cache would go on showing an index that has been overwritten.
            while isinstance(store, CachingFileSystem):
                store = store.fs
            store.invalidate_cache(path)
            yield store, path
        except (FileNotFoundError, Error):
            raise
        except Exception as error:
            raise StoreError(f"{self.url} failed with {type(error).__name__}: {error}") from error


AnyPath = Path | RemotePath
PathLike = str | os.PathLike[str] | RemotePath


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike | RemotePath)


def path_of(given: PathLike) -> AnyPath:
    text = str(given) if isinstance(given, RemotePath) else os.fspath(given).removeprefix("file://")
    if "://" in text:
        return RemotePath(text.rstrip("/"))
    if _MANGLED_URL.match(text):
        raise Error(f"{text} looks like a URL that pathlib has shortened; pass the URL as a string")
    return Path(os.path.expanduser(text)).absolute()


def names_in(folder: AnyPath) -> list[str]:
    if isinstance(folder, RemotePath):
        return list(folder.sizes())
    try:
        return os.listdir(folder)
    except ABSENT:
        return []
    except OSError as error:
        raise StoreError(f"cannot list {folder}: {error.strerror}") from error


def read_range(file: AnyPath, start: int, length: int) -> bytes:
    if isinstance(file, RemotePath):
        return file.read_bytes(start, start + length) if length else b""
    with open(file, "rb") as stream:
        stream.seek(start)
        return stream.read(length)


def size_of(file: AnyPath) -> int:
    """Opening the file makes a network file system look again."""
    if isinstance(file, RemotePath):
        return file.stat().st_size
    with open(file, "rb") as stream:
        return os.fstat(stream.fileno()).st_size


@contextlib.contextmanager
def durable(file: AnyPath, mode: str = "wb") -> Iterator[BinaryIO]:
    with file.open(mode) as stream:
        yield stream  # type: ignore[misc]
        if isinstance(file, Path):
            stream.flush()
            os.fsync(stream.fileno())
