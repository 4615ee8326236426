"""The rules' uses of PyTorch's private API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import meta_table
from torch._subclasses.fake_impls import register_op_impl

from apir.dialect.op_names import find_op
from apir.dialect.torch_internals import OpOverload


def aten_ops() -> list[OpOverload]:
    """Every ATen op that has a kernel. `dir(torch.ops.aten)` lists only those that have been used."""
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    found = [find_op((name if "." in name else f"{name}.default").replace("::", ".")) for name in names]
    return [op for op in found if isinstance(op, OpOverload)]


def relax_fake_kernel(op: OpOverload, otherwise: Callable[..., Any]) -> None:
    """Ask `otherwise` for the result of a call that PyTorch's fake kernel rejects. Other calls stay as they are."""

    @register_op_impl(op)
    def kernel(mode: Any, _: OpOverload, *args: Any, **kwargs: Any) -> Any:
        with mode:
            try:
                meta_table[op](*args, **kwargs)
            except RuntimeError:
                return otherwise(*args, **kwargs)
        return NotImplemented
