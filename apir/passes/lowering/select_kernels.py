"""Use a faster CPU kernel where PyTorch's or Inductor's default is slow.

%y = aten.mm %x, %w : f32[512, 512]      =>      %y = kernel.onednn_mm %x, %w : f32[512, 512]

MKL leaves AVX-512 unused on AMD processors, and oneDNN does not. The choice follows from the processor and the sizes
and never from a timing, so that replicas round alike and runs repeat.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from apir.dialect.kernels import Fused
from apir.ir.builder import Builder
from apir.ir.graph import Op, Value
from apir.ir.module import Module
from apir.ir.patterns import apply_patterns, pattern
from apir.ir.sizes import hint
from apir.kernels import matmul
from apir.passes.lowering import late

# Below these, oneDNN spends more on setting up than it gains.
SHORTEST_SIDE = 32
LEAST_WORK = 2**24


@pattern("aten.mm.default(left, right)", "aten.addmm.default(bias, left, right)")
def large_matmul(builder: Builder, op: Op, left: Value, right: Value, bias: Value | None = None) -> Value | None:
    sizes = [hint(size) for size in (*left.type.shape, right.type.shape[1])]
    is_large = min(sizes) >= SHORTEST_SIDE and math.prod(sizes) >= LEAST_WORK
    if not is_large or not _is_float32_on_cpu(op) or (bias is not None and bias.type.shape != right.type.shape[1:]):
        return None
    return builder.create("kernel.onednn_mm" if bias is None else "kernel.onednn_addmm", op.operands).result


@pattern("aten.tanh(x)")
def tanh_in_fused_kernel(builder: Builder, op: Op, x: Value) -> Value | None:
    owner = builder.function.owner
    if owner is None or not isinstance(owner.definition, Fused) or not _is_float32_on_cpu(op):
        return None
    return builder.create("kernel.series_tanh", [x]).result


def _is_float32_on_cpu(op: Op) -> bool:
    return op.operands[0].type.dtype == torch.float32 and op.site.device == "cpu"


@dataclass
class SelectKernels(late.LatePass):
    """Use a faster CPU kernel where the default is slow: oneDNN for large matmuls, a series for Inductor's tanh."""

    name = "select-kernels"
    guarantees = (late.KERNELS_SELECTED,)

    onednn: bool | None = None
    """By default, whether oneDNN is faster on this processor."""

    def rewrite(self, module: Module) -> None:
        onednn = matmul.onednn_is_faster() if self.onednn is None else self.onednn
        apply_patterns(module, [large_matmul, tanh_in_fused_kernel] if onednn else [tanh_in_fused_kernel])
