"""CTC loss, with lengths that stay operands. PyTorch's own op sizes a result by the longest target."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from apir.dialect.decompose import decomposition
from apir.dialect.rule import RuleCall, rule
from apir.dialect.rules.helpers import aten, define, ops

_OPERANDS = "Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths"


def _width(log_probs: Tensor, targets: Tensor) -> int:
    """Of the targets, as rows. No path gives one that is longer than its input, so the rest need not be read."""
    return targets.shape[1] if targets.dim() == 2 else log_probs.shape[0] + 1


def _shapes(log_probs: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    time, batch = log_probs.shape[:2]
    return log_probs.new_empty(batch), log_probs.new_empty(batch, time, 2 * _width(log_probs, targets) + 1)


@define(f"ctc_loss({_OPERANDS}, int blank=0, bool zero_infinity=False) -> (Tensor, Tensor)", _shapes)
def _ctc_loss(log_probs: Tensor, targets: Tensor, inputs: Tensor, lengths: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    if not log_probs.shape[1]:
        return _shapes(log_probs, targets)
    losses, log_alpha = aten._ctc_loss.Tensor(log_probs, targets, inputs, lengths, *rest)
    log_alpha = F.pad(log_alpha, (0, 2 * _width(log_probs, targets) + 1 - log_alpha.shape[2]))
    # The kernel leaves what is past a sample's ends unwritten.
    time, state = (torch.arange(size, device=losses.device) for size in log_alpha.shape[1:])
    is_past = (time[:, None] >= inputs[:, None, None]) | (state > 2 * lengths[:, None, None])
    return losses, log_alpha.masked_fill(is_past, -torch.inf)


@define(
    f"ctc_loss_backward(Tensor grad, {_OPERANDS}, Tensor losses, Tensor log_alpha, int blank, bool zero_infinity=False)"
    " -> Tensor",
    lambda grad, log_probs, *_: log_probs.new_empty(log_probs.shape),
)
def _ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    inputs: Tensor,
    lengths: Tensor,
    losses: Tensor,
    log_alpha: Tensor,
    *rest: Any,
) -> Tensor:
    if not log_probs.shape[1]:
        return log_probs.new_empty(log_probs.shape)
    # The kernel reads the lengths on the host too.
    numbers = inputs.tolist(), lengths.tolist()
    log_alpha = F.pad(log_alpha, (0, 2 * max(numbers[1]) + 1 - log_alpha.shape[2]), value=-torch.inf).contiguous()
    return aten._ctc_loss_backward.default(grad, log_probs, targets, *numbers, losses, log_alpha, *rest).contiguous()


def _in_rows(log_probs: Tensor, targets: Tensor, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    """Targets that are joined end to end get a row each, so that the batch can be split."""
    width, lengths = _width(log_probs, targets), lengths.long()
    places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(width)
    rows = aten.index.Tensor(F.pad(targets, (0, 1)), [places.clamp(0, targets.shape[0])])
    return log_probs, rows, inputs, lengths.clamp(max=width)


@decomposition(ops.ctc_loss.default)
def _of_joined_targets(*args: Any, **options: Any) -> Any:
    return ops.ctc_loss(*_in_rows(*args[:4]), *args[4:], **options) if args[1].dim() == 1 else NotImplemented


@decomposition(ops.ctc_loss_backward.default)
def _backward_of_joined_targets(grad: Tensor, *args: Any, **options: Any) -> Any:
    if args[1].dim() != 1:
        return NotImplemented
    return ops.ctc_loss_backward(grad, *_in_rows(*args[:4]), *args[4:], **options)


def _for_rows(spec: str) -> Callable[[RuleCall], str | None]:
    return lambda call: spec if len(call["targets"].shape) == 2 else None


rule(ops.ctc_loss.default, _for_rows("_ b _, b _, b, b -> b, b _ _"))
rule(ops.ctc_loss_backward.default, _for_rows("b, _ b _, b _, b, b, b, b _ _ -> _ b _"))

WITH_STATIC_SHAPES = {
    aten._ctc_loss.Tensor: ops.ctc_loss.default,
    aten._ctc_loss_backward.Tensor: ops.ctc_loss_backward.default,
}
"""What a trace records in the place of PyTorch's ops."""
