"""Writing a file under another name and renaming it, so that a reader finds the old file or the new one whole."""

from __future__ import annotations

import contextlib
import errno
import multiprocessing
import os
import shutil
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path

from apir.launchers import launched

CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EMFILE)
"""How mounts of object stores refuse a rename."""


def draft_for(file: Path) -> Path | None:
    """An empty file beside it, or None where none could take its place.

    Ranks, their workers and threads may write one file at once. A later save overwrites what a killed one has left.
    """
    names = f"{file.name}/{multiprocessing.current_process().name}/{threading.current_thread().name}"
    stem = f".{zlib.crc32(os.fsencode(names)):08x}.{(launched() or (0, 1))[0]}.apir"
    probe, draft = file.with_name(f"{stem}-probe"), file.with_name(f"{stem}-unfinished")
    probe.touch()
    try:
        os.rename(probe, draft)
    except OSError as error:
        probe.unlink()
        if error.errno not in CANNOT_RENAME:
            raise
        return None
    return draft


@contextlib.contextmanager
def replacing(file: Path, draft: Path) -> Iterator[None]:
    """Unless the body raises, the draft then becomes the file."""
    try:
        with contextlib.suppress(OSError):
            shutil.copymode(file, draft)
        yield
        try:
            os.replace(draft, file)
        except OSError as error:
            # A file that is mounted by itself, or another user's in a folder such as /tmp.
            if error.errno not in (errno.EBUSY, errno.EPERM):
                raise
            shutil.copyfile(draft, file)
    finally:
        draft.unlink(missing_ok=True)
