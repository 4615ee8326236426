"""PyTorch's attention kernels behind one interface. Each gets its operands in the layouts that it reads rightly."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from apir.dialect.rules.helpers import aten, widened
from apir.dialect.torch_internals import kernel_of

Notes = tuple[Tensor, Tensor]
"""A forward kernel's record of where its random numbers began."""
_cpu_flash = kernel_of(aten._scaled_dot_product_flash_attention_for_cpu.default)


class Call(NamedTuple):
    """Tensors are `[rows, heads, tokens, width]`. Keys and values may have fewer heads, and the bias broadcasts."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    is_causal: bool
    scale: float | None
    dropout_p: float


class Result(NamedTuple):
    out: Tensor
    logsumexp: Tensor
    notes: Any = None


class Kernel:
    def forward(self, call: Call) -> Result:
        raise NotImplementedError

    def backward(self, call: Call, result: Result, grad: Tensor, bias_grad: bool = False) -> list[Tensor]:
        """`result` may be that of more keys than the call has."""
        raise NotImplementedError


class CpuFlash(Kernel):
    def forward(self, call: Call) -> Result:
        return Result(*_cpu_flash(*call[:3], 0.0, call.is_causal, attn_mask=call.bias, scale=call.scale))

    def backward(self, call: Call, result: Result, grad: Tensor, bias_grad: bool = False) -> list[Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        return list(kernel(grad, *call[:3], *result[:2], 0.0, call.is_causal, attn_mask=call.bias, scale=call.scale))


class Flash(Kernel):
    def forward(self, call: Call) -> Result:
        kernel = aten._scaled_dot_product_flash_attention.default
        out, logsumexp, *_, state, unused, _ = kernel(*call[:3], call.dropout_p, call.is_causal, scale=call.scale)
        return Result(out, logsumexp, (state, unused))

    def backward(self, call: Call, result: Result, grad: Tensor, bias_grad: bool = False) -> list[Tensor]:
        kernel = aten._scaled_dot_product_flash_attention_backward.default
        tensors = grad, *call[:3], result.out, result.logsumexp.contiguous()
        lengths = None, None, call.query.shape[2], call.key.shape[2]
        notes = result.notes or _blank_notes(grad.device, torch.uint64, 2)
        return list(kernel(*tensors, *lengths, call.dropout_p, call.is_causal, *notes, scale=call.scale))


class Efficient(Kernel):
    def forward(self, call: Call) -> Result:
        kernel = aten._scaled_dot_product_efficient_attention.default
        out, logsumexp, *notes = kernel(*self._operands(call), True, call.dropout_p, call.is_causal, scale=call.scale)
        return Result(out, logsumexp[..., : out.shape[2]], tuple(notes))

    def backward(self, call: Call, result: Result, grad: Tensor, bias_grad: bool = False) -> list[Tensor]:
        kernel = aten._scaled_dot_product_efficient_attention_backward.default
        saved = tokens_first(result.out), padded_for_efficient(result.logsumexp).contiguous()
        notes = result.notes or _blank_notes(torch.device("cpu"), torch.int64)
        options = call.dropout_p, [True, True, True, bias_grad], call.is_causal
        query, key, value, bias = kernel(grad, *self._operands(call), *saved, *notes, *options, scale=call.scale)
        return [query, _sum_heads(key, call.key), _sum_heads(value, call.value), *[bias] * bias_grad]

    def _operands(self, call: Call) -> tuple[Tensor | None, ...]:
        query, key, value, bias = call[:4]
        bias = None if bias is None else aligned(bias, key.shape[2]).expand(*query.shape[:3], -1)
        return query, _repeat_heads(key, query), _repeat_heads(value, query), bias


class Cudnn(Kernel):
    """It builds a graph for each shape and layout of the operands, and assumes those of the other tensors."""

    def forward(self, call: Call) -> Result:
        kernel = aten._scaled_dot_product_cudnn_attention.default
        operands = *self._operands(call), self._bias(call)
        out, logsumexp, *_, seed, offset, _ = kernel(*operands, True, call.dropout_p, call.is_causal, scale=call.scale)
        return Result(out, logsumexp.view(out.shape[:3]), (seed, offset))

    def backward(self, call: Call, result: Result, grad: Tensor, bias_grad: bool = False) -> list[Tensor]:
        kernel = aten._scaled_dot_product_cudnn_attention_backward.default
        query, key, value = self._operands(call)
        layout = torch.Tensor.contiguous if query.is_contiguous() else tokens_first
        tensors = layout(grad), query, key, value, layout(result.out), result.logsumexp.contiguous().unsqueeze(-1)
        notes = result.notes or _blank_notes(grad.device, torch.int64)
        rest = self._bias(call), None, None, query.shape[2], key.shape[2], call.dropout_p, call.is_causal
        return list(kernel(*tensors, *notes, *rest, scale=call.scale))

    def _operands(self, call: Call) -> list[Tensor]:
        query = call.query if call.query.is_contiguous() else tokens_first(call.query)
        return [query, *(each.contiguous() if 0 in each.stride() else each for each in call[1:3])]

    def _bias(self, call: Call) -> Tensor | None:
        if call.bias is None:
            return None
        return aligned(call.bias, call.key.shape[2]).expand(len(call.query), -1, call.query.shape[2], -1)


class Matmuls(Kernel):
    """For any dtype and device. It holds all the scores of its call, and for dropout multiplies them by `kept`."""

    def __init__(self, kept: Tensor | float = 1.0) -> None:
        self._kept = kept

    def forward(self, call: Call) -> Result:
        scores = self._scores(call)
        logsumexp = scores.logsumexp(-1).nan_to_num(math.nan, math.inf, 0.0)
        weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0) * self._kept
        out = weights @ widened(_repeat_heads(call.value, call.query))
        return Result(out.to(call.query.dtype), logsumexp)

    def backward(self, call: Call, result: Result, grad: Tensor, bias_grad: bool = False) -> list[Tensor]:
        query, key, value, grad = (widened(_repeat_heads(each, call.query)) for each in (*call[:3], grad))
        weights = (self._scores(call) - result.logsumexp.unsqueeze(-1)).exp()
        of_scores = weights * (grad @ value.mT * self._kept - (grad * result.out).sum(-1, keepdim=True))
        scaled, weights = of_scores * self._scale(call), weights * self._kept
        gradients = scaled @ key, _sum_heads(scaled.mT @ query, call.key), _sum_heads(weights.mT @ grad, call.value)
        return [each.to(call.query.dtype) for each in (*gradients, *[of_scores] * bias_grad)]

    def _scale(self, call: Call) -> float:
        return call.query.shape[-1] ** -0.5 if call.scale is None else call.scale

    def _scores(self, call: Call) -> Tensor:
        scores = widened(call.query) @ widened(_repeat_heads(call.key, call.query)).mT * self._scale(call)
        if call.is_causal:
            scores += scores.new_full(scores.shape[2:], -math.inf).triu(1)
        return scores if call.bias is None else scores + call.bias


class Varlen(Kernel):
    """Flash attention on segments of the tokens of all rows. A query without keys has the log-sum-exp +inf."""

    def __init__(self, queries: list[int], keys: list[int], window: int, device: torch.device) -> None:
        bounds = torch.tensor([queries, keys], dtype=torch.int32, device="cpu")
        # With at most one query in a segment, the kernel would assume that each has one.
        longest = bounds.diff().amax(1).clamp(min=2).tolist()
        bounds = bounds.pin_memory() if device.type == "cuda" else bounds
        self._segments = *bounds.to(device, non_blocking=True), *longest
        self._window = {"window_size_left": window - 1, "window_size_right": 0} if window else {}

    def forward(self, call: Call) -> Result:
        options = *self._segments, call.dropout_p, call.is_causal, False
        kernel, rows = aten._flash_attention_forward.default, len(call.query)
        out, logsumexp, *notes, _ = kernel(*map(_flat, call[:3]), *options, scale=call.scale, **self._window)
        return Result(_in_rows(out, rows), _in_rows(logsumexp.t(), rows), tuple(notes))

    def backward(self, call: Call, result: Result, grad: Tensor, bias_grad: bool = False) -> list[Tensor]:
        tensors = *map(_flat, (grad, *call[:3], result.out)), _flat(result.logsumexp).t().contiguous()
        notes = result.notes or _blank_notes(grad.device, torch.uint64, 2)
        options = *self._segments, call.dropout_p, call.is_causal, *notes
        gradients = aten._flash_attention_backward.default(*tensors, *options, scale=call.scale, **self._window)
        return [_in_rows(each, len(grad)) for each in gradients]


CPU_FLASH, FLASH, EFFICIENT, CUDNN, MATMULS = CpuFlash(), Flash(), Efficient(), Cudnn(), Matmuls()
KERNELS = {
    "flash_attention_for_cpu": CPU_FLASH, "flash_attention": FLASH, "efficient_attention": EFFICIENT,
    "cudnn_attention": CUDNN, "math": MATMULS,
}  # fmt: skip


def can_use_flash(query: Tensor, value: Tensor) -> bool:
    """The answer must be the same in backward, so it leaves aside what `sdpa_kernel` has enabled."""
    if not query.is_cuda or query.dtype not in (torch.float16, torch.bfloat16):
        return False
    width = query.shape[-1]
    return width == value.shape[-1] and width % 8 == 0 and width <= _widest_flash_head(query.device)


@cache
def _widest_flash_head(device: torch.device) -> int:
    capability = torch.cuda.get_device_capability(device)
    if torch.version.hip or not torch.backends.cuda.is_flash_attention_available() or capability < (8, 0):
        return 0
    return 256 if capability in ((8, 0), (9, 0)) else 192


@cache
def _blank_notes(device: torch.device, dtype: torch.dtype, *shape: int) -> Notes:
    """For a backward kernel without dropout, which takes them and does not read them."""
    with torch.inference_mode(False):
        return torch.zeros(shape, dtype=dtype, device=device), torch.zeros((), dtype=dtype, device=device)


def tokens_first(tensor: Tensor) -> Tensor:
    """With its memory in the order of rows, tokens and heads."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def padded_for_efficient(logsumexp: Tensor) -> Tensor:
    return F.pad(logsumexp, (0, 0 if torch.version.hip else -logsumexp.shape[2] % 32), value=math.inf)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _in_rows(tensor: Tensor, rows: int) -> Tensor:
    return tensor.unflatten(0, (rows, -1)).transpose(1, 2)


def aligned(bias: Tensor, keys: int) -> Tensor:
    """With strides and an offset that are multiples of 8."""
    is_whole = bias.shape[-1] == keys and bias.stride(-1) == 1
    if is_whole and not any(each % 8 for each in (*bias.stride()[:-1], bias.storage_offset())):
        return bias
    distinct = bias[tuple(slice(None) if stride else slice(1) for stride in bias.stride()[:-1])]
    copy = bias.new_empty(*distinct.shape[:-1], keys + -keys % 8)[..., :keys]
    return copy.copy_(distinct)


def _repeat_heads(tensor: Tensor, query: Tensor) -> Tensor:
    copies = query.shape[1] // tensor.shape[1]
    return tensor.repeat_interleave(copies, 1) if copies > 1 else tensor


def _sum_heads(gradient: Tensor, like: Tensor) -> Tensor:
    return gradient if gradient.shape == like.shape else gradient.unflatten(1, (like.shape[1], -1)).sum(2)
