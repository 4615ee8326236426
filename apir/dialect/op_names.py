"""The ways in which a user may name a PyTorch op."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from apir.dialect.torch_internals import OpOverload, OpOverloadPacket, overload_of, schema_of
from apir.errors import Error


def overloads(op: Any) -> Iterable[OpOverload]:
    """The overloads that a user means by an op, a name, a `torch.library.custom_op` or a list of them."""
    if isinstance(op, list | tuple):
        return [overload for item in op for overload in overloads(item)]
    if isinstance(op, torch.library.CustomOpDef):
        op = overload_of(op)
    if isinstance(op, str):
        op = find_op(op.replace("::", ".")) or op
    if isinstance(op, OpOverload):
        return [op]
    if isinstance(op, OpOverloadPacket):
        return [overload for name in op.overloads() if _is_tensor_op(overload := getattr(op, name))]
    raise Error(f"{op!r} is not a PyTorch op; give one such as torch.ops.aten.mm or a torch.library.custom_op")


def find_op(name: str) -> OpOverload | OpOverloadPacket | None:
    """`aten.add` or `aten.add.Tensor`."""
    namespace, *path = name.split(".")
    if not 1 <= len(path) <= 2 or not namespace.isidentifier() or namespace.startswith("_"):
        return None
    packet = getattr(getattr(torch.ops, namespace), path[0], None)
    if not isinstance(packet, OpOverloadPacket):
        return None
    return packet if len(path) == 1 else getattr(packet, path[1]) if path[1] in packet.overloads() else None


def _is_tensor_op(op: OpOverload) -> bool:
    schema = schema_of(op)
    has_out = any(argument.is_out for argument in schema.arguments)
    return not has_out and any("Tensor" in str(result.type) for result in schema.returns)
