"""The kernels' uses of PyTorch's private API."""

from __future__ import annotations

import torch
from torch import Tensor


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()
