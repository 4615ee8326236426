"""Remembering which calls cannot be captured, so that they are not tried again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from apir.errors import warn
from apir.frontend.refusal import CaptureWarning, Refusal
from apir.frontend.torch_internals import global_hooks, hooks_of

MAX_ATTEMPTS = 4
"""For calls that differ only in the numbers and strings that they pass."""


class Kind(NamedTuple):
    """Far coarser than the key of a capture, which a side effect or a growing cache changes at every call."""

    switches: Hashable
    values: Hashable


def kind_of(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kind:
    given = [*enumerate(args), *kwargs.items()]
    switches: list[Any] = [torch.is_grad_enabled(), torch.is_anomaly_enabled(), *map(len, global_hooks())]
    switches += [(name, _summary(value)) for name, value in given]
    for module in model.modules():
        switches += [item for item in vars(module).items() if type(item[1]) is bool]
        switches += map(len, hooks_of(vars(module)))
    return Kind(tuple(switches), tuple(value for _, value in given if type(value) in (int, float, str)))


def _summary(value: Any) -> object:
    return value if type(value) is bool else "tensor" if isinstance(value, torch.Tensor) else type(value)


class Refusals:
    def __init__(self) -> None:
        self.has_any = False
        self.last: str | None = None
        """Why the last op-by-op call was not captured."""
        self._reasons: dict[Hashable, dict[Hashable, str]] = {}
        self._compiled: set[Hashable] = set()
        self._said: set[str] = set()

    def add(self, kind: Kind, refusal: Refusal) -> str:
        self.has_any = True
        text = str(refusal)
        reason = text if text.startswith("cannot") else f"cannot capture the model: {text}"
        return self._reasons.setdefault(kind.switches, {}).setdefault(kind.values, reason)

    def reason_for(self, kind: Kind) -> str | None:
        known = self._reasons.get(kind.switches, {})
        return known.get(kind.values) or (next(iter(known.values())) if len(known) >= MAX_ATTEMPTS else None)

    def note_program(self, kind: Kind) -> None:
        self._compiled.add(kind.switches)

    def has_program(self, kind: Kind) -> bool:
        return kind.switches in self._compiled

    def warn(self, message: str) -> None:
        """Once for each line. If a filter makes it an error, every time."""
        if (cause := message.partition(": ")[0].partition(" at ")[2].partition(" (")[0] or message) not in self._said:
            warn(CaptureWarning(message))
            self._said.add(cause)
