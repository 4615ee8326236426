"""Writing several files into a folder, which keeps its old ones until all the new ones are complete."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator

from apir.errors import Error
from apir.formats.drafts import CANNOT_RENAME
from apir.launchers import launched
from apir.signals import signals_held
from apir.storage.paths import AnyPath, RemotePath, StoreError, durable, names_in


@contextlib.contextmanager
def staged(folder: AnyPath, move_in: Callable[[AnyPath, AnyPath], None], has_world: bool) -> Iterator[AnyPath]:
    """Where to write: a folder of the same name, from which `move_in` takes the files, or an empty `folder` itself."""
    rank, size = launched() or (0, 1)
    # Without a world, several ranks may save at once, and one may read a file that another still writes.
    if not names_in(folder) and (has_world or size == 1 or isinstance(folder, RemotePath)):
        yield folder
        return
    hidden = folder / f".apir-unfinished-{rank}"
    stage = hidden / (folder.name.strip(".") or "new")
    _remove(hidden)
    try:
        stage.mkdir(parents=True, exist_ok=True)
        yield stage
    except BaseException:
        with contextlib.suppress(OSError, StoreError):
            _remove(hidden)
        raise
    with signals_held():
        try:
            move_in(stage, folder)
        except (OSError, StoreError) as error:
            raise Error(f"cannot move all the new files into {folder}: {error}. The rest are in {stage}") from error
        _remove(hidden)


def move(source: AnyPath, target: AnyPath) -> None:
    """A file, or the files of a folder."""
    if source.is_dir():
        target.mkdir(parents=True, exist_ok=True)
        for name in names_in(source):
            move(source / name, target / name)
    elif isinstance(source, RemotePath):
        source.copy_to(str(target))
        source.unlink()
    else:
        try:
            os.replace(source, str(target))
        except OSError as error:
            if error.errno not in CANNOT_RENAME:
                raise
            with open(source, "rb") as old, durable(target) as new:
                shutil.copyfileobj(old, new)
            source.unlink()


def _remove(path: AnyPath) -> None:
    with contextlib.suppress(FileNotFoundError):
        if path.is_symlink() or path.is_file():
            path.unlink()
        else:
            for name in names_in(path):
                _remove(path / name)
            path.rmdir()
