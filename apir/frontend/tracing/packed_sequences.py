"""Recurrent layers and packed sequences in ordinary ops, with masks. PyTorch's kernels read the lengths from memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from apir.frontend.torch_internals import PACK, UNPACK

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""From the projections of the input and of the hidden state, and the state, to the next state."""


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    if lengths.shape != x.shape[1:2] or not x.numel():
        raise RuntimeError("pack_padded_sequence takes a tensor that is not empty, and a length for each sample")
    if not (lengths > 0).all() & (lengths[:-1] >= lengths[1:]).all():
        raise RuntimeError("pack_padded_sequence takes lengths that are greater than 0, sorted in decreasing order")
    steps = int(lengths[0])
    is_used = torch.arange(steps, device=lengths.device)[:, None] < lengths
    return x.narrow(0, 0, steps)[is_used], is_used.sum(1).cpu()


def _used(batch_sizes: Tensor, like: Tensor) -> Tensor:
    """By step and sample."""
    return torch.arange(int(batch_sizes[0]), device=like.device) < batch_sizes.to(like.device)[:, None]


def _padded(data: Tensor, is_used: Tensor) -> Tensor:
    """The padding repeats other rows."""
    return data[is_used.flatten().cumsum(0).view(is_used.shape) - 1]


def _unpack(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, total: int) -> tuple[Tensor, Tensor]:
    is_used = _used(F.pad(batch_sizes, (0, max(total - len(batch_sizes), 0))), data)
    padded = _padded(data, is_used).masked_fill(~is_used.view(*is_used.shape, *[1] * (data.dim() - 1)), padding)
    return padded.transpose(0, 1) if batch_first else padded, is_used.sum(0).cpu()


def lstm(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """`torch.lstm` with no packing. On the CPU PyTorch would call oneDNN, which hands backward an opaque workspace."""
    *rest, is_batch_first = args
    output, *finals = _recurrent(_lstm_cell, x.transpose(0, 1) if is_batch_first else x, None, *rest)
    return output.transpose(0, 1) if is_batch_first else output, *finals


def _recurrent(
    cell: Cell,
    data: Tensor,
    batch_sizes: Tensor | None,
    initial: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Without `batch_sizes`, the data is by step and sample."""
    is_used, directions = None if batch_sizes is None else _used(batch_sizes, data), 1 + is_bidirectional
    each, finals = len(weights) // (layers * directions), []
    for layer in range(layers):
        outputs = []
        for number in range(layer * directions, (layer + 1) * directions):
            input_weight, hidden_weight, *rest = weights[number * each : (number + 1) * each]
            input_bias, hidden_bias, *projection = rest if has_biases else (None, None, *rest)
            state = tuple(part[number] for part in ([initial] if isinstance(initial, Tensor) else initial))
            order, hiddens = slice(None, None, -1 if number % directions else 1), []
            projected = F.linear(data, input_weight, input_bias)
            steps = (projected if is_used is None else _padded(projected, is_used)).unbind()
            masks = () if is_used is None else is_used[..., None].unbind()
            for step, goes_on in list(zip_longest(steps, masks))[order]:
                hidden, *others = cell(step, F.linear(state[0], hidden_weight, hidden_bias), state)
                hidden = F.linear(hidden, projection[0]) if projection else hidden  # type: ignore[arg-type]
                pairs = zip((hidden, *others), state)
                state = tuple(new if goes_on is None else torch.where(goes_on, new, old) for new, old in pairs)
                hiddens.append(hidden)
            outputs.append(torch.stack(hiddens[order]))
            finals.append(state)
        data = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
        data = data if is_used is None else data[is_used]
        if dropout and is_training and layer < layers - 1:
            data = torch.dropout(data, dropout, True)
    return data, *map(torch.stack, zip(*finals))


def _lstm_cell(x: Tensor, hidden: Tensor, state: State) -> State:
    admit, keep, new, emit = (x + hidden).chunk(4, 1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_cell(x: Tensor, hidden: Tensor, state: State) -> State:
    (x_reset, x_keep, x_new), (reset, keep, new) = x.chunk(3, 1), hidden.chunk(3, 1)
    new = (x_new + (x_reset + reset).sigmoid() * new).tanh()
    return (new + (x_keep + keep).sigmoid() * (state[0] - new),)


_CELLS: dict[Any, Cell] = {
    torch.lstm: _lstm_cell,
    torch.gru: _gru_cell,
    torch.rnn_tanh: lambda x, hidden, _: ((x + hidden).tanh(),),
    torch.rnn_relu: lambda x, hidden, _: ((x + hidden).relu(),),
}


def with_masks(function: Any, args: Sequence[Any]) -> Any:
    """What to trace in the place of the function."""
    if function in _CELLS and isinstance(args[1], Tensor) and args[1].dtype == torch.int64:
        return partial(_recurrent, _CELLS[function])
    return _pack if function is PACK else _unpack if function is UNPACK else function
