"""Large matrix products on the CPU: into recycled memory, or on oneDNN where PyTorch's default kernel is slower.

MKL leaves AVX-512 unused on AMD processors, and oneDNN does not. The choice follows from the processor and the sizes
and never from a timing, so that replicas round alike and runs repeat.
"""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from apir.ir.graph import Op
from apir.ir.sizes import hint
from apir.kernels.heap import LARGEST_KEPT
from apir.kernels.recycling import empty
from apir.runtime.torch_internals import onednn_linear

# Below these, oneDNN spends more on setting up than it gains.
SHORTEST_SIDE = 32
LEAST_WORK = 2**24


@cache
def onednn_is_faster() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = str(torch.cpu.get_capabilities().get("cpu_name", "")).startswith("AMD")
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(op: Op) -> bool:
    if op.definition.full_name not in ("aten.mm", "aten.addmm") or op.attrs or op.site.device != "cpu":
        return False
    *bias, left, right = op.operand_types
    sizes = list(map(hint, (*left.shape, right.shape[1])))
    is_large = min(sizes) >= SHORTEST_SIDE and math.prod(sizes) >= LEAST_WORK
    fits = left.dtype == torch.float32 and all(each.shape == right.shape[1:] for each in bias)
    return is_large and fits and onednn_is_faster()


def is_too_large_to_keep(op: Op) -> bool:
    """Whether the op is a product whose result the C allocator would fault in at every step."""
    is_product = op.definition.full_name in ("aten.mm", "aten.addmm") and not op.attrs
    return is_product and op.site.device == "cpu" and hint(op.result.type.nbytes) >= LARGEST_KEPT


def recycled_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out=empty(left, (len(left), right.shape[1])))


def recycled_addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(bias, left, right, out=empty(left, (len(left), right.shape[1])))


def mm(left: Tensor, right: Tensor) -> Tensor:
    return onednn_linear(left, _dense(right.t()), None) if torch.backends.mkldnn.enabled else torch.mm(left, right)


def addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if not torch.backends.mkldnn.enabled:
        return torch.addmm(bias, left, right)
    return onednn_linear(left, _dense(right.t()), bias.contiguous())


def _dense(matrix: Tensor) -> Tensor:
    """With gaps in its weight, oneDNN falls back on a kernel that is hundreds of times slower."""
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()
