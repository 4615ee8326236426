"""Whether two tensors are the same but for rounding."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

import torch

from apir.verify.widening import wide

FLOAT64_TOLERANCE = 1e-9
_SAMPLE = 4099


class Comparison:
    """`tolerance` is relative to a tensor's largest finite magnitude. `context` tells what a usual magnitude is."""

    def __init__(self, context: Iterable[torch.Tensor], tolerance: float = 0.0, rounding: float = 0.0) -> None:
        typical = [size for tensor in context if _is_inexact(tensor) and (size := _typical(tensor))]
        self._usual = statistics.median_high(typical) if typical else 0.0
        self._rounding = min(64 * rounding, 0.1)
        self.tolerance = tolerance + self._rounding

    def difference(self, before: torch.Tensor, after: torch.Tensor) -> str | None:
        """None if they agree, and otherwise how they differ."""
        if before.shape != after.shape:
            return f"its shape was {list(before.shape)} and is {list(after.shape)}"
        if not _is_inexact(before):
            wrong = before != after
            if wrong.sum() <= self.tolerance * wrong.numel():
                return None
            error = wrong.double()
        else:
            before, after = before.to(wide(before.dtype)), after.to(wide(before.dtype))
            error = (before - after).abs().nan_to_num(torch.inf, torch.inf)
            is_same = (before == after) | (before.isnan() & after.isnan())
            wrong = ~is_same & (error.isinf() | (error > self._allowed(before)))
            if not wrong.any():
                return None
        worst = torch.unravel_index(torch.where(wrong, error, -1.0).argmax(), before.shape) if before.dim() else ()
        change = f"was {before[worst].item()!r} and is {after[worst].item()!r}"
        if before.numel() == 1:
            return f"it {change}"
        return f"{int(wrong.sum())} of {wrong.numel()} elements differ; {list(map(int, worst))} {change}"

    def _allowed(self, before: torch.Tensor) -> torch.Tensor:
        sizes = _sizes(before)
        largest = float(sizes.max()) if len(sizes) else 0.0
        # What is zero in exact arithmetic, as the gradient of a bias before a norm is, holds only the noise of others.
        is_noise = largest <= (FLOAT64_TOLERANCE + self._rounding) * self._usual
        on_purpose = self.tolerance * (self._usual if is_noise else largest)
        # Element by element, so that a few huge mask values do not hide the rest.
        return on_purpose + FLOAT64_TOLERANCE * (before.abs() + _typical(before) + self._usual / 10)


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _typical(tensor: torch.Tensor) -> float:
    """The median of the distinct magnitudes, so that a mask value counts once however much it covers."""
    sizes = _sizes(tensor)
    return float(sizes[:: len(sizes) // _SAMPLE + 1].unique().median()) if len(sizes) else 0.0


def _sizes(tensor: torch.Tensor) -> torch.Tensor:
    sizes = tensor.to(wide(tensor.dtype)).abs().flatten()
    return sizes[sizes.isfinite() & (sizes > 0)]
