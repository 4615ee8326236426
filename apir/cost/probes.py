"""Sample calls of the common kernels. None comes from a model, and each is made in a large size and a small one."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from apir.cost.ops import ATTENTION, ATTENTION_BACKWARD, BATCH_NORM, COPY, attention_flops
from apir.kernels.matmul import onednn_is_faster, onednn_mm

aten = torch.ops.aten
HEAD_SIZE = 64


class Probe(NamedTuple):
    call: Callable[[], object]
    nbytes: int
    flops: float = 0.0
    kernels: int = 1


class Operands:
    """`fresh` was just used, as a result of the op before is. `stale()` has left the caches, as a weight has."""

    def __init__(self, rows: int, width: int, count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows, self.width = rows, width
        self.generator = torch.Generator(device).manual_seed(0)
        self.fresh = torch.rand(rows, width, dtype=dtype, device=device, generator=self.generator) + 0.5
        self.stale = itertools.cycle([self.fresh.clone() for _ in range(count)]).__next__

    def filled(self, *shape: int) -> Tensor:
        return self.fresh.new_empty(shape).uniform_(-1, 1, generator=self.generator)


def streaming(operands: Operands) -> dict[str, Probe]:
    """Kernels that are bound by memory, or by the work for each element."""
    x, y, rows, width = operands.fresh, operands.stale, operands.rows, operands.width
    scale, mask, scores = x[0].clone(), x > 1, x.log_softmax(1)
    ids = torch.randint(rows, (rows,), device=x.device, generator=operands.generator)
    _, mean, deviation = aten.native_layer_norm(x, [width], scale, scale, 1e-5)
    images, channels = (rows // 8, 16, 8, width // 16), x.new_ones(16)
    _, *statistics = aten.native_batch_norm(x.view(images), channels, channels, None, None, True, 0.1, 1e-5)
    pooled, places = F.max_pool2d(x.view(images), 2, return_indices=True)
    batch_norm: Any = (channels, None, None, *statistics, True, 1e-5, [True] * 3)
    # With each call, how many tensors of the size of `x` it reads and writes.
    calls: dict[str, tuple[Callable[[], object], float]] = {
        "aten.add": (lambda: x + y(), 3),
        "aten.mul": (lambda: x * y(), 3),
        "aten.div": (lambda: x / y(), 3),
        "aten.where": (lambda: torch.where(mask, x, y()), 3.25),
        COPY: (lambda: x.view(2, rows // 2, 4, width // 4).transpose(1, 2).contiguous(), 2),
        "aten.cat": (lambda: torch.cat([x[:, : width // 2], y()[:, width // 2 :]], 1), 2),
        "aten.sum": (lambda: x.sum(0), 1),
        "aten.mean": (lambda: x.mean(1), 1),
        "aten.pow": (lambda: x**2, 2),
        **{f"aten.{name}": (getattr(x, name), 2) for name in ("exp", "log", "tanh", "sigmoid", "erf", "sin", "cos")},
        "aten.gelu": (lambda: F.gelu(x), 2),
        "aten.gelu_backward": (lambda: aten.gelu_backward(x, y()), 3),
        "aten.silu": (lambda: F.silu(x), 2),
        "aten.silu_backward": (lambda: aten.silu_backward(x, y()), 3),
        "aten._softmax": (lambda: x.softmax(1), 2),
        "aten._log_softmax": (lambda: x.log_softmax(1), 2),
        "aten._log_softmax_backward_data": (lambda: aten._log_softmax_backward_data(y(), scores, 1, x.dtype), 3),
        "aten.native_layer_norm": (lambda: aten.native_layer_norm(x, [width], scale, scale, 1e-5), 2),
        "aten.native_layer_norm_backward": (
            lambda: aten.native_layer_norm_backward(x, y(), [width], mean, deviation, scale, scale, [True] * 3),
            3,
        ),
        BATCH_NORM: (lambda: F.batch_norm(x.view(images), None, None, channels, channels, True), 2),
        "aten.native_batch_norm_backward": (
            lambda: aten.native_batch_norm_backward(x.view(images), y().view(images), *batch_norm),
            3,
        ),
        "aten.max_pool2d_with_indices": (
            lambda: F.max_pool2d(x.view(images), 2, return_indices=True),
            (x.nbytes + pooled.nbytes + places.nbytes) / x.nbytes,
        ),
        "aten.embedding_dense_backward": (lambda: aten.embedding_dense_backward(x, ids, rows, -1, False), 2),
        "rng.fill": (lambda: torch.empty_like(x).bernoulli_(0.9, generator=operands.generator), 1),
    }
    return {name: Probe(call, int(count * x.nbytes)) for name, (call, count) in calls.items()}


def linear_layer(operands: Operands, count: int, is_large: bool = True) -> Probe:
    """The three matmuls of a layer's step on `count` rows, by the kernel that generated code would take."""
    x, gradient = operands.filled(count, operands.width), operands.filled(count, operands.rows)
    work = count * operands.fresh.numel()
    mm: Any = onednn_mm if is_large and x.is_cpu and onednn_is_faster() else torch.mm

    def call() -> None:
        mm(x, operands.stale().t())
        mm(gradient, operands.stale())
        mm(gradient.t(), x)

    return Probe(call, 3 * (x.nbytes + gradient.nbytes + operands.fresh.nbytes), 6 * work, 3)


def square_matmul(operands: Operands, size: int, dtype: torch.dtype) -> Probe:
    x = operands.filled(size, size).to(dtype)
    return Probe(lambda: F.linear(x, x), 3 * x.nbytes, 2 * size**3)


def attention(operands: Operands, heads: int, length: int) -> dict[str, Probe]:
    inputs = [operands.filled(1, length, heads, HEAD_SIZE).transpose(1, 2).requires_grad_() for _ in range(3)]
    with torch.enable_grad():
        query, key, value = inputs
        out = F.scaled_dot_product_attention(query, key, value)
    scores, gradient = heads * length**2, out.detach()
    return {
        ATTENTION: Probe(
            lambda: F.scaled_dot_product_attention(query, key, value),
            4 * out.nbytes,
            attention_flops(scores, HEAD_SIZE, is_backward=False),
        ),
        ATTENTION_BACKWARD: Probe(
            lambda: torch.autograd.grad(out, inputs, gradient, retain_graph=True),
            8 * out.nbytes,
            attention_flops(scores, HEAD_SIZE, is_backward=True),
        ),
    }


def convolution(operands: Operands, count: int, channels: int, side: int) -> dict[str, Probe]:
    x, weight = operands.filled(count, channels, side, side), operands.filled(channels, channels, 3, 3)
    nbytes, flops = 2 * x.nbytes + weight.nbytes, 2 * weight.numel() * count * side**2
    geometry = [1, 1], [1, 1], [1, 1], False, [0, 0], 1

    def backward() -> None:
        for wanted in ([True, False, False], [False, True, False]):
            aten.convolution_backward(x, x, weight, None, *geometry, wanted)

    return {
        "aten.convolution": Probe(lambda: aten.convolution(x, weight, None, *geometry), nbytes, flops),
        "aten.convolution_backward": Probe(backward, 2 * (nbytes + x.nbytes), 2 * flops, 2),
    }


def update(operands: Operands, count: int) -> Probe:
    weights = [operands.fresh.clone() for _ in range(count)]
    for weight in weights:
        weight.grad = operands.stale()
    return Probe(torch.optim.AdamW(weights, fused=True).step, 7 * count * operands.fresh.nbytes)
