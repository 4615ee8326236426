"""One choice of launch settings."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from apir.formats.values import text_of
from apir.ir.mesh import Mesh
from apir.passes.memory.recompute import LEVELS
from apir.strategy import Strategy

AXES = ("dp", "fsdp", "tp", "pp", "sp", "ep")
OPTIONS = ("virtual_stages", "zero_stage", "micro_batch_size", "recompute", "sequence_parallel")
BUILT_IN = (*AXES, *OPTIONS)
STRATEGY_FIELDS = frozenset(field.name for field in dataclasses.fields(Strategy))


class Candidate:
    def __init__(self, settings: Mapping[str, Any], batch_size: int | None = None) -> None:
        """`settings` has only what is searched. For the rest, the attributes are apir's defaults."""
        self.settings, self.batch_size = dict(settings), batch_size
        self.dp, self.fsdp, self.tp, self.pp, self.sp, self.ep = (int(settings.get(name, 1)) for name in AXES)
        self.virtual_stages: int = settings.get("virtual_stages", 1)
        self.zero_stage: int = settings.get("zero_stage", 3)
        self.micro_batch_size: int | None = settings.get("micro_batch_size")
        self.recompute: str | None = settings.get("recompute")
        self.sequence_parallel: bool = settings.get("sequence_parallel", False)
        self.level = (None, *LEVELS).index(self.recompute)
        self.data_size = self.dp * self.fsdp * self.ep
        self.ranks = self.data_size * self.tp * self.pp * self.sp
        # As JSON, so that True is not 1.
        self.key = json.dumps(self.settings, sort_keys=True)
        self.extras = json.dumps({name: settings[name] for name in settings if name not in BUILT_IN}, sort_keys=True)

    @property
    def microbatches(self) -> int | None:
        if self.batch_size is None or self.micro_batch_size is None:
            return None
        return -(-self.batch_size // (self.data_size * self.micro_batch_size))

    @property
    def mesh(self) -> Mesh:
        return Mesh(**{name: size for name in AXES if (size := getattr(self, name)) > 1} or {"dp": 1})

    @property
    def options(self) -> dict[str, Any]:
        """For `apir.compile`."""
        options: dict[str, Any] = {"schedule": "interleaved"} if self.virtual_stages > 1 else {}
        if self.microbatches is not None:
            options["microbatches"] = self.microbatches
        return options | {name: value for name, value in self.settings.items() if name in STRATEGY_FIELDS}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        """Without what is switched off or has no effect."""
        is_idle = {
            **dict.fromkeys(AXES, True),
            "virtual_stages": self.virtual_stages == 1,
            "zero_stage": self.settings.get("fsdp") == 1,
            "recompute": not self.recompute,
            "sequence_parallel": not self.sequence_parallel,
        }
        others = [f"{name}={text_of(value)}" for name, value in self.settings.items() if not is_idle.get(name)]
        axes = [f"{name}={size}" for name in AXES if (size := getattr(self, name)) > 1] or ["dp=1"]
        return " ".join(axes + others)

    def __repr__(self) -> str:
        return f"Candidate({self})"
