"""Which ops may join a fused kernel.

Matrix products, convolutions and attention keep their own kernels, which a generated loop does not beat. So do random
ops, whose numbers must not change, and ops that index or divide integers, whose errors must not.
"""

from __future__ import annotations

import torch

from apir.dialect.aten import TRUE_DTYPES, AtenOp
from apir.ir.graph import Op, Value
from apir.ir.printer import print_attr

BACKENDS = ("eager", "inductor")

_FLOATS = frozenset([torch.float64, torch.float32, torch.float16, torch.bfloat16])
_DTYPES = _FLOATS | {torch.int64, torch.int32, torch.bool}
_ITEMWISE = frozenset(
    f"aten.{name}"
    for name in (
        "_to_copy", "clone", "masked_fill", "rsub", "hardswish", "hardswish_backward", "hardsigmoid_backward",
        "hardtanh_backward", "elu_backward", "leaky_relu_backward", "softplus_backward", "mish_backward",
        "mse_loss", "mse_loss_backward",
    )
)  # fmt: skip
_LOOPS = frozenset(
    f"aten.{name}"
    for name in (
        "sum", "mean", "amax", "amin", "var", "var_mean", "linalg_vector_norm", "logsumexp",
        "_softmax", "_log_softmax", "_safe_softmax", "_softmax_backward_data", "_log_softmax_backward_data",
        "native_layer_norm", "native_layer_norm_backward", "native_group_norm", "native_group_norm_backward",
        "_native_batch_norm_legit_functional", "native_batch_norm_backward",
        "cat", "stack", "constant_pad_nd", "slice_backward", "select_backward", "slice_scatter", "select_scatter",
        "tril", "triu", "full", "zeros", "ones", "scalar_tensor", "full_like", "zeros_like", "ones_like",
        "new_full", "new_zeros", "new_ones",
    )
)  # fmt: skip


def is_view(op: Op) -> bool:
    """Whether the op only shows its operand's items in another shape."""
    if not isinstance(op.definition, AtenOp) or not op.definition.may_alias or op.name == "aten._neg_view":
        return False
    dtypes = _dtypes(op)
    return len(dtypes) == 1 and dtypes <= _DTYPES


def is_itemwise(op: Op) -> bool:
    definition = op.definition
    if not isinstance(definition, AtenOp) or definition.op.namespace != "aten" or not _computes_floats(op):
        return False
    return op.name in _ITEMWISE or (torch.Tag.pointwise in definition.op.tags and definition.rule is not None)


def is_fusable(op: Op) -> bool:
    """Whether the op computes something that Inductor writes a loop for."""
    if op.name not in _LOOPS:
        return is_itemwise(op) and not _adds_a_product(op)
    # Given mixed dtypes, Inductor would keep a norm's statistics in a coarser one than the CPU kernel does.
    is_mixed = isinstance(op.definition, AtenOp) and op.definition.op in TRUE_DTYPES and len(_dtypes(op)) > 1
    return _computes_floats(op) and not is_mixed


def viewed(value: Value) -> Value:
    """The value that this one is a view of, or else itself."""
    while value.producer is not None and is_view(value.producer):
        value = value.producer.operands[0]
    return value


def _adds_a_product(op: Op) -> bool:
    """In backward, the product's own kernel adds it to the total, so that it is never in memory."""
    if not op.is_backward or op.definition.full_name != "aten.add.Tensor" or op.attrs or len(op.operands) != 2:
        return False
    if op.result.type.dtype not in (torch.float32, torch.float64):
        return False
    last = max(op.operands, key=lambda value: value.producer.order if value.producer else ())
    while (maker := last.producer) and len(last.uses) == 1 and maker.name in ("aten.view", "aten._unsafe_view"):
        (last,) = maker.operands
    return maker is not None and maker.name == "aten.mm" and len(last.uses) == 1


def _dtypes(op: Op) -> set[torch.dtype]:
    return {value.type.dtype for value in (*op.operands, *op.results)}


def _computes_floats(op: Op) -> bool:
    dtypes = _dtypes(op)
    # Inductor's C++ has one spelling for NaNs of either sign.
    has_signed_nan = any(type(each) is float and print_attr(each) == "-nan" for each in op.attrs.values())
    return dtypes <= _DTYPES and not dtypes.isdisjoint(_FLOATS) and not has_signed_nan
