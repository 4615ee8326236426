"""What a load will do, worked out and checked before anything changes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from apir.checkpoint.ranks import Ranks
from apir.checkpoint.reader import Reader
from apir.errors import Error
from apir.weights.slots import NAMES_SHOWN, listed


class Change(NamedTuple):
    name: str
    make: Callable[[], None]
    undo: Callable[[], None]


@dataclass
class Plan:
    """Weights are overwritten in place and are slow to put back, so whatever might refuse goes before them."""

    reader: Reader
    ranks: Ranks
    before_weights: list[Change] = field(default_factory=list)
    weights: list[Callable[[], AbstractContextManager[None]]] = field(default_factory=list)
    overwritten: list[Tensor] = field(default_factory=list)
    after_weights: list[Change] = field(default_factory=list)
    """Optimizers whose parameters are on the meta device until then."""
    weight_keys: set[str] = field(default_factory=set)
    missing: dict[str, str | None] = field(default_factory=dict)
    """What will keep its state. Each has the reason, unless the checkpoint simply lacks it."""
    unexpected: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def lacks(self, key: str, problem: str | None = None) -> None:
        self.missing[key] = problem

    def refuse_or_warn(self, strict: bool) -> None:
        problems = [problem for problem in self.missing.values() if problem]
        problems[NAMES_SHOWN:] = [f"{rest} more differ"] if (rest := len(problems[NAMES_SHOWN:])) else []
        if not strict:
            self.warnings += [f"not all of {self.reader.folder} was loaded: {'; '.join(problems)}"] if problems else []
            return
        if absent := [key for key, problem in self.missing.items() if not problem]:
            problems.append(f"it lacks {listed(absent)}")
        if self.unexpected:
            problems.append(f"there is no place for its {listed(self.unexpected)}")
        if problems:
            raise Error(
                f"the checkpoint {self.reader.folder} does not fit: {'; '.join(problems)}. "
                "With strict=False, what fits is loaded"
            )
