"""Large matmuls on the CPU: into recycled memory, or on oneDNN where PyTorch's default kernel is slower."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from apir.kernels.memory import empty
from apir.kernels.torch_internals import onednn_linear


@cache
def onednn_is_faster() -> bool:
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    is_amd = str(torch.cpu.get_capabilities().get("cpu_name", "")).startswith("AMD")
    return has_both and is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512"


def recycled_mm(left: Tensor, right: Tensor) -> Tensor:
    return torch.mm(left, right, out=empty(left, (len(left), right.shape[1])))


def recycled_addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(bias, left, right, out=empty(left, (len(left), right.shape[1])))


def onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    return onednn_linear(left, _dense(right.t()), None) if _can_use_onednn(left) else torch.mm(left, right)


def onednn_addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if not _can_use_onednn(left) or bias.shape != right.shape[1:]:
        return torch.addmm(bias, left, right)
    return onednn_linear(left, _dense(right.t()), bias.contiguous())


def _can_use_onednn(x: Tensor) -> bool:
    """The IR may come from another machine, and `check=True` runs it in float64."""
    mkldnn = torch.backends.mkldnn
    return x.dtype == torch.float32 and x.is_cpu and mkldnn.is_available() and bool(mkldnn.enabled)


def _dense(matrix: Tensor) -> Tensor:
    """With gaps in its weight, oneDNN falls back on a kernel that is hundreds of times slower."""
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()
