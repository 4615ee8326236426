"""How far training has come."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any

from apir.formats.values import check_version

VERSION = 1


@dataclass
class Progress:
    seed: int
    epoch: int = 0
    step: int = 0
    """Both count what is complete."""
    history: dict[str, list[float]] = field(default_factory=dict)
    this_epoch: list[tuple[dict[str, float], int]] = field(default_factory=list)
    """The numbers and the rows of each of its steps."""
    data: dict[str, Any] | None = None
    """The state of the loader."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    unrecorded: dict[str, float] | None = None
    """The last numbers, while callbacks may still add to them. One of those may save."""

    def record(self) -> None:
        for name, value in (self.unrecorded or {}).items():
            self.history.setdefault(name, []).append(value)
        self.unrecorded = None

    def state_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **vars(self)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state.get("version"), VERSION, "the Engine's state")
        state = {"unrecorded": None} | state
        vars(self).update({each.name: state[each.name] for each in fields(self)})
