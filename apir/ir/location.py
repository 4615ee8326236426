"""Where an op came from."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    file: str = ""
    line: int = 0
    module: str = ""
    """The path of the submodule that was running."""
    op: str = ""
    """The captured op that this one is, or is a piece of."""
    origin: int | None = None
    """Numbers the autograd node, so that a backward op can be matched with its forward op."""

    def __str__(self) -> str:
        place = f"{os.path.basename(self.file)}:{self.line}" if self.file else "an unknown line"
        return f"{place} ({self.module})" if self.module else place


class TextLocation(Location):
    """The line of IR text that holds an op written without `loc`. It serves messages, and is not printed."""


UNKNOWN = Location()
