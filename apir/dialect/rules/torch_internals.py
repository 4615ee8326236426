"""The rules' uses of PyTorch's private API."""

from __future__ import annotations

import torch

from apir.dialect.rule import find_op
from apir.dialect.torch_internals import OpOverload


def aten_ops() -> list[OpOverload]:
    """Every ATen op that has a kernel. `dir(torch.ops.aten)` lists only those that have been used."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    found = [find_op((name if "." in name else f"{name}.default").replace("::", ".")) for name in names]
    return [op for op in found if isinstance(op, OpOverload)]
