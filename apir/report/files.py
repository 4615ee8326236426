"""Writing a file all at once."""

import os
import shutil
from pathlib import Path

from apir.errors import Error


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """A file keeps its old contents until all of the new ones are written."""
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}") if target.name else target
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_text(text, "utf-8", "backslashreplace")
            return
        try:
            draft.write_text(text, "utf-8", "backslashreplace")
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from error
