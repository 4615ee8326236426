"""Telling whether a tensor has been initialized, by a mark that must be gone afterwards.

Counting writes would miss those through `.data`, and would take one row for the whole.
"""

from __future__ import annotations

import torch
from torch import Tensor

from apir.weights.slots import own_shards, written

_MARK_BYTE = 0xA5


class Mark:
    """It covers all of a blank tensor. Of one with values, it covers one element per piece, and can put that back."""

    def __init__(self, tensor: Tensor, is_blank: bool) -> None:
        self._tensor, self._is_blank = tensor, is_blank
        self._saved = [] if is_blank else [part.clone() for part in self._parts()]
        for part in self._parts():
            if _has_nan(part):
                part.fill_(torch.nan)
            else:
                _bits(part).copy_(_pattern(part))
        written(tensor)

    def remains(self) -> bool:
        return any(map(_is_marked, self._parts()))

    def erase(self) -> None:
        for part, saved in zip(self._parts(), self._saved):
            if _is_marked(part):
                part.copy_(saved)
        written(self._tensor)

    def _parts(self) -> list[Tensor]:
        pieces = [piece for _, piece in own_shards(self._tensor) if piece.numel()]
        return pieces if self._is_blank else [piece[(-1,) * piece.dim()] for piece in pieces]


def _is_marked(part: Tensor) -> bool:
    if _has_nan(part):
        return bool(part.isnan().any())
    same = _bits(part) == _pattern(part)
    # In a narrow integer, the pattern is a likely value too.
    return bool(same.all() if part.dtype.itemsize < 4 and part.dtype != torch.bool else same.any())


def _has_nan(part: Tensor) -> bool:
    return part.is_floating_point() or part.is_complex()


def _bits(part: Tensor) -> Tensor:
    return part.view(torch.uint8) if part.dtype == torch.bool else part


def _pattern(part: Tensor) -> Tensor:
    return torch.full([part.dtype.itemsize], _MARK_BYTE, dtype=torch.uint8, device=part.device).view(_bits(part).dtype)[
        0
    ]
