"""A folder of numbered checkpoints, from which a job resumes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from apir.checkpoint.folder import prune
from apir.checkpoint.loading import Loaded, load_newest
from apir.checkpoint.parts import checked_path, parts_of
from apir.checkpoint.saving import Saving, save_parts
from apir.errors import Error
from apir.storage.paths import PathLike


class Series:
    def __init__(self, folder: PathLike, keep: int | None = None) -> None:
        """It keeps the newest `keep` checkpoints, or all."""
        if keep is not None and (type(keep) is not int or keep < 1):
            raise Error(f"keep={keep!r}: the number of checkpoints to keep is a positive integer, or None for all")
        self.folder, self.keep = checked_path(folder, "a folder of checkpoints"), keep

    def save(
        self, number: int, state: Mapping[str, Any], *, background: bool = False, weights_only: bool = False
    ) -> Saving:
        """Older checkpoints are deleted only once this one is complete."""
        if type(number) is not int or number < 0:
            raise Error(f"a checkpoint's number is an integer from 0, not {number!r}")
        path, parts = self.folder / f"step-{number:08}", parts_of(state, {}, "apir.save", weights_only)
        return save_parts(path, parts, background, weights_only, partial(prune, path, self.keep))

    def load(self, state: Mapping[str, Any], *, strict: bool = True, weights_only: bool = False) -> Loaded | None:
        """The newest intact checkpoint, or None if there is none yet. If all are damaged, that is an error."""
        return load_newest(self.folder, parts_of(state, {}, "apir.load", weights_only), strict, weights_only)
