"""What the check of a rule tries: the splits, the strides, and how close two results must be."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from apir.errors import Error
from apir.ir.dims import Dim, Factor
from apir.ir.mesh import Axis

AXIS = "x"
_MAX_PIECES = 9
MAX_CANCELLED = 100.0


def ways_to_split(size: int) -> list[Dim]:
    """Evenly, unevenly, with an empty piece, by an inner factor, and in two segments."""
    factor = next((count for count in range(2, min(size, _MAX_PIECES) + 1) if size % count == 0), 1)
    uneven = next(count for count in range(2, size + 2) if size % count)
    two = (Axis(AXIS, 2),)
    ways = [Dim.split(size, Axis(AXIS, uneven))]
    if factor > 1:
        ways += [Dim.of([[Factor(factor, (Axis(AXIS, n),)), Factor(size // factor)]]) for n in (factor, factor + 1)]
    if 1 < factor < size:
        ways.append(Dim.of([[Factor(factor), Factor(size // factor, two)]]))
    if size > 3:
        ways.append(Dim.of([[Factor(2, two)], [Factor(size - 2, two)]]))
    return list(dict.fromkeys(ways))


def with_gaps(tensor: Tensor, unit_last: bool) -> Tensor:
    """The same items, with the dimensions in reverse order in memory and with gaps between them."""
    strides, step = [], 2 * (tensor.shape[-1] if unit_last and tensor.ndim else 1)
    for size in tensor.shape:
        strides.append(step)
        step *= size + 1
    if unit_last and strides:
        strides[-1] = 1
    return tensor.new_zeros(step + 2).as_strided(tensor.shape, strides, 2).copy_(tensor)


def _largest(tensors: Sequence[Tensor]) -> float:
    return max((tensor.abs().nan_to_num(0, 0).max().item() for tensor in tensors if tensor.numel()), default=0.0)


def compare(results: Sequence[Tensor], expected: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
    inputs = [tensor for tensor in operands if tensor.is_floating_point() or tensor.is_complex()]
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if result.dtype == wanted.dtype == torch.complex32:
            # PyTorch cannot compare this dtype on the CPU.
            result, wanted = torch.view_as_real(result), torch.view_as_real(wanted)
        if result.dtype == wanted.dtype and result.equal(wanted):
            continue
        relative = absolute = 0.0
        if wanted.is_floating_point() or wanted.is_complex():
            # Half the digits leave room for rounding, and none for a wrong term. Operands may also cancel.
            epsilon = max(torch.finfo(tensor.dtype).eps for tensor in (wanted, *inputs))
            relative = math.sqrt(epsilon)
            absolute = relative * _largest([wanted]) + 8 * epsilon * min(_largest(inputs), MAX_CANCELLED)
        try:
            torch.testing.assert_close(result, wanted, rtol=relative, atol=absolute, equal_nan=True)
        except AssertionError as error:
            raise Error(f"result {index} is wrong. {' '.join(str(error).split())}") from None
