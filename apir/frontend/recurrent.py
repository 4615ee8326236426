"""`torch.lstm` in plain ops. On the CPU PyTorch would call oneDNN, whose kernel hands backward an opaque workspace."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def lstm(
    x: Tensor,
    initial: Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    directions = 1 + is_bidirectional
    each = len(weights) // (layers * directions)
    x, finals = x.transpose(0, 1) if is_batch_first else x, []
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            own = weights[number * each : (number + 1) * each]
            output, *final = _one_way(x, initial[0][number], initial[1][number], own, has_biases, number % directions)
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        if dropout and is_training and layer < layers - 1:
            x = torch.dropout(x, dropout, True)
    hidden, cells = map(torch.stack, zip(*finals))
    return x.transpose(0, 1) if is_batch_first else x, hidden, cells


def _one_way(
    x: Tensor, hidden: Tensor, cell: Tensor, weights: Sequence[Tensor], has_biases: bool, is_reversed: int
) -> tuple[Tensor, Tensor, Tensor]:
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias, *projection = rest if has_biases else (None, None, *rest)
    order, outputs = slice(None, None, -1 if is_reversed else 1), []
    for step in F.linear(x, input_weight, input_bias).unbind()[order]:
        admit, keep, new, emit = (F.linear(hidden, hidden_weight, hidden_bias) + step).chunk(4, 1)
        cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
        hidden = emit.sigmoid() * cell.tanh()
        hidden = F.linear(hidden, projection[0]) if projection else hidden  # type: ignore[arg-type]
        outputs.append(hidden)
    return torch.stack(outputs[order]), hidden, cell
