"""An overlay in Python: functions that take a path write into a folder of their own, and read from there first.

`confine` also makes this file the `sitecustomize` of a job, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib.machinery
import importlib.util
import json
import os
import shutil
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urlsplit

_LOWER_LINK = ".apir-layer"
"""In an upper folder, a link to the user's folder that shows through it. Drafts have names that start so, too."""
_WHITEOUT = "/.apir-deleted"
"""Where a link points that hides a file of the user's."""
_MAX_LINKS = 40
_thread = threading.local()


class _Level(NamedTuple):
    path: str
    upper: str
    lower: str | None


class Overlay:
    """All of its state is in the folder `upper`, so processes can share it. Its methods never change another."""

    def __init__(self, upper: str, writable: Sequence[str]) -> None:
        self._upper, self._writable = upper, set(writable)

    def to_read(self, path: str, follow: bool = True) -> str:
        if not (levels := self._walk(path, follow)):
            return path
        _, upper, lower = levels[-1]
        if _link_target(upper) == _WHITEOUT:
            raise _error(errno.ENOENT, path)
        return path if lower and not any(os.path.lexists(each.upper) for each in levels[1:]) else lower or upper

    def to_write(self, path: str, follow: bool = True, keeps: bool = True) -> str:
        """Unless it `keeps` the contents, they are not copied."""
        if not (levels := self._walk(path, follow)):
            return path
        for level in levels[1:]:
            _, upper, lower = level
            if _link_target(upper) == _WHITEOUT and level is levels[-1]:
                os.unlink(upper)
            elif not os.path.lexists(upper) and lower and os.path.lexists(lower):
                if follow and not (os.path.isdir(lower) or os.path.isfile(lower)):
                    return lower
                _copy_up(lower, upper, keeps or level is not levels[-1])
        return levels[-1].upper

    def entries(self, path: str) -> list[os.DirEntry[str]] | None:
        """None for a folder that has not been written to."""
        if not (levels := self._walk(path, True)) or not os.path.isdir(levels[-1].upper):
            return None
        found = {each.name: each for folder in levels[-1][:0:-1] if folder for each in os.scandir(folder)}
        return [
            each for name, each in found.items() if not name.startswith(_LOWER_LINK) and _link_target(each) != _WHITEOUT
        ]

    def remove(self, path: str, real: Callable[[str], None]) -> None:
        """`real` gets an empty entry of the same kind, so that it fails as it would."""
        os.lstat(self.to_read(path, follow=False))
        upper = self.to_write(path, follow=False, keeps=False)
        self._unhook(upper)
        real(upper)
        self._hide(upper)

    def remove_tree(self, path: str, real: Callable[[str], None]) -> None:
        exists = os.path.lexists(self.to_read(path, follow=False))
        real(upper := self.to_write(path, follow=False, keeps=False) if exists else path)
        self._hide(upper)

    def rename(self, source: str, target: str) -> None:
        os.lstat(self.to_read(source, follow=False))
        old = self.to_write(source, follow=False)
        self._unhook(new := self.to_write(target, follow=False, keeps=False))
        try:
            os.replace(old, new)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.move(old, new)
        self._hide(old)

    def _unhook(self, upper: str) -> None:
        """A folder that looks empty becomes so."""
        if upper.startswith(self._upper) and not os.path.islink(upper) and self.entries(upper) == []:
            shutil.rmtree(upper)
            os.mkdir(upper)

    def _hide(self, upper: str) -> None:
        if upper.startswith(self._upper):
            with contextlib.suppress(FileExistsError):
                os.symlink(_WHITEOUT, upper)

    def _walk(self, path: str, follow: bool) -> list[_Level]:
        """Each folder on the way, with links resolved as the trial sees them. Nothing for a writable path."""
        levels, links = [_Level("/", self._upper, "/")], 0
        names = (path if os.path.isabs(path) else os.path.join(os.getcwd(), path)).split("/")
        while names:
            if (name := names.pop(0)) in ("", ".", ".."):
                levels = levels[:-1] if name == ".." and len(levels) > 1 else levels
                continue
            seen, upper, lower = (each and os.path.join(each, name) for each in levels[-1])
            assert seen and upper
            if seen == self._upper:
                levels = levels[:1]
                continue
            if seen in self._writable and ".." not in names:
                return []
            if is_upper := os.path.lexists(upper):
                lower = None if os.path.islink(upper) else _link_target(os.path.join(upper, _LOWER_LINK))
            target = _link_target(upper if is_upper or not lower else lower)
            if target in (None, _WHITEOUT) or not (follow or any(names)):
                levels.append(_Level(seen, upper, lower))
            elif (links := links + 1) > _MAX_LINKS:
                raise _error(errno.ELOOP, path)
            elif target:
                levels, names = levels[:1] if os.path.isabs(target) else levels, target.split("/") + names
        return levels


def _error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)


def _link_target(path: str | os.DirEntry[str]) -> str | None:
    return os.readlink(path) if os.path.islink(path) else None


def _copy_up(lower: str, upper: str, keeps: bool) -> None:
    """It appears at once, and not if another process was quicker."""
    draft = os.path.join(os.path.dirname(upper), _LOWER_LINK + uuid.uuid4().hex)
    if os.path.isdir(lower) and not os.path.islink(lower):
        os.mkdir(draft)
        os.symlink(lower, os.path.join(draft, _LOWER_LINK))
        with contextlib.suppress(OSError):
            os.rename(draft, upper)
        return
    shutil.copy2(lower, draft, follow_symlinks=False) if keeps else open(draft, "x").close()
    with contextlib.suppress(FileExistsError):
        os.link(draft, upper, follow_symlinks=False)
    os.unlink(draft)


class _ScandirIterator(contextlib.AbstractContextManager):
    """As `os.scandir` returns them."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *_: object) -> None:
        pass

    close = __exit__


Handler = Callable[..., Any]
"""It takes an overlay, the real function and its arguments, and stands for the call."""


def _full_path(path: Any, folder: int | None = None) -> str:
    name = os.fsdecode(path)
    return name if folder is None or os.path.isabs(name) else os.path.join(os.readlink(f"/proc/self/fd/{folder}"), name)


def _path_argument(index: int, keyword: str, how: str | Callable[..., str], follow: bool = True) -> Handler:
    """For a function with a path that it will `read`, `change` or `replace`."""

    def handler(overlay: Overlay, real: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = args[index] if index < len(args) else kwargs.get(keyword)
        does = how if isinstance(how, str) else how(*args[index + 1 :], **kwargs)
        if isinstance(given, str | bytes | os.PathLike) and given != "" and does:
            path, follows = _full_path(given, kwargs.get("dir_fd")), kwargs.get("follow_symlinks", follow)
            moved = (
                overlay.to_read(path, follows) if does == "read" else overlay.to_write(path, follows, does == "change")
            )
            if moved != path and index < len(args):
                args = (*args[:index], moved, *args[index + 1 :])
            elif moved != path:
                kwargs[keyword] = moved
        # It may call back, as an `opener` or a `__reduce__` does.
        _thread.is_inside = False
        return real(*args, **kwargs)

    return handler


def replacing(index: int, keyword: str) -> Handler:
    return _path_argument(index, keyword, "replace")


def _by_mode(mode: str = "r", *rest: Any, opener: Any = None, **_: Any) -> str:
    """An opener opens the file itself."""
    return "" if opener else "replace" if "w" in mode else "change" if set(mode) & set("ax+") else "read"


def _by_flags(flags: int, *rest: Any, **_: Any) -> str:
    return "replace" if flags & os.O_TRUNC else "change" if flags & (os.O_ACCMODE | os.O_CREAT) else "read"


def _listing(wrap: Callable[[list[Any]], Any]) -> Handler:
    def handler(overlay: Overlay, real: Any, path: Any = ".") -> Any:
        if isinstance(path, int | bytes):
            return real(path)
        name = _full_path(path or ".")
        return real(overlay.to_read(name)) if (entries := overlay.entries(name)) is None else wrap(entries)

    return handler


def _remove(overlay: Overlay, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
    overlay.remove(_full_path(path, dir_fd), real)


def _remove_tree(
    overlay: Overlay, real: Any, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any
) -> None:
    with contextlib.suppress(*[OSError] * bool(ignore_errors)):
        overlay.remove_tree(
            _full_path(path, kwargs.get("dir_fd")), lambda each: real(each, ignore_errors, *args, **kwargs)
        )


def _rename(overlay: Overlay, real: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
    overlay.rename(_full_path(src, src_dir_fd), _full_path(dst, dst_dir_fd))


def _link(
    overlay: Overlay, real: Any, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None, **kw: Any
) -> None:
    source, target = _full_path(src, src_dir_fd), _full_path(dst, dst_dir_fd)
    real(overlay.to_write(source), overlay.to_write(target, follow=False), **kw)


def _connect(overlay: Overlay, real: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
    name, options = _full_path(database), ""
    if kwargs.get("uri") and name.startswith("file:"):
        name, options = unquote(urlsplit(name).path), urlsplit(name).query
    if name in ("", ":memory:") or "mode=memory" in options:
        return real(database, *args, **kwargs)
    moved = overlay.to_read(name) if "mode=ro" in options else overlay.to_write(name)
    return real(f"file:{quote(moved)}?{options}" if options else moved, *args, **kwargs)


HANDLERS: dict[str, dict[str, Handler]] = {
    "builtins": {"open": _path_argument(0, "file", _by_mode)},
    "os": {
        "open": _path_argument(0, "path", _by_flags),
        **dict.fromkeys(
            ("stat", "access", "chdir", "statvfs", "listxattr", "getxattr"), _path_argument(0, "path", "read")
        ),
        **dict.fromkeys(("lstat", "readlink"), _path_argument(0, "path", "read", follow=False)),
        **dict.fromkeys(("truncate", "chmod", "chown", "utime", "setxattr"), _path_argument(0, "path", "change")),
        **dict.fromkeys(("mkdir", "mkfifo"), _path_argument(0, "path", "change", follow=False)),
        "remove": _remove,
        "unlink": _remove,
        "rmdir": _remove,
        "rename": _rename,
        "replace": _rename,
        "link": _link,
        "symlink": _path_argument(1, "dst", "change", follow=False),
        "listdir": _listing(lambda entries: [each.name for each in entries]),
        "scandir": _listing(_ScandirIterator),
    },
    "shutil": {"rmtree": _remove_tree},
    # These open their files in native code.
    "sqlite3": {"connect": _connect},
    "safetensors": {"serialize_file": replacing(1, "filename"), "safe_open": _path_argument(0, "filename", "read")},
    "torch": {"save": replacing(1, "f"), "load": _path_argument(0, "f", "read")},
    "torch.jit": {"save": replacing(1, "f"), "load": _path_argument(0, "f", "read")},
    "torch.export": {"save": replacing(1, "f"), "load": _path_argument(0, "f", "read")},
}


def redirected(real: Any, handler: Handler, current_overlay: Callable[[], Overlay | None]) -> Any:
    """Where there is no overlay, it is the real function."""

    @functools.wraps(real, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "is_inside", False) or (overlay := current_overlay()) is None:
            return real(*args, **kwargs)
        _thread.is_inside = True
        try:
            return handler(overlay, real, *args, **kwargs)
        finally:
            _thread.is_inside = False

    return function


def redirections(module: Any, handlers: dict[str, Handler], current_overlay: Any) -> list[tuple[Any, Any]]:
    """Each function that the module has of these, with its replacement."""
    found = [(getattr(module, name), handler) for name, handler in handlers.items() if hasattr(module, name)]
    return [(real, redirected(real, handler, current_overlay)) for real, handler in found]


def rebind(replacements: dict[int, Any]) -> None:
    """Each object of such an `id`, under every name that a module has for it: `from os import remove` makes one."""
    for name, module in list(sys.modules.items()):
        # Python's own imports go through these two.
        if name not in ("posix", "_io") and isinstance(module, type(sys)):
            names = object.__getattribute__(module, "__dict__")
            names.update({key: replacements[id(each)] for key, each in list(names.items()) if id(each) in replacements})


class _ProcessOverlay:
    """One overlay for the whole process. As a finder, it redirects each library once that is imported."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        for name in HANDLERS.keys() & sys.modules.keys():
            self._redirect(sys.modules[name])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name in HANDLERS else None
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec

    def _run(self, real: Callable[[Any], None], module: Any) -> None:
        real(module)
        self._redirect(module)

    def _redirect(self, module: Any) -> None:
        pairs = redirections(module, HANDLERS[module.__name__], lambda: self._overlay)
        rebind({id(real): new for real, new in pairs})


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _ProcessOverlay(Overlay(*json.loads(os.environ["APIR_LAYER"]))))
    _elsewhere = [each for each in sys.path if each != os.path.dirname(__file__)]
    if (_theirs := importlib.machinery.PathFinder.find_spec(__name__, _elsewhere)) and _theirs.loader:
        _theirs.loader.exec_module(importlib.util.module_from_spec(_theirs))
