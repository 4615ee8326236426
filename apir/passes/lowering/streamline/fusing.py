"""Make one kernel of several, among the ops that compute gradients.

%p = aten.mm %g, %w                                    %s = sums.add_product(%r, %g, %w)
%s = aten.add %r, %p                            =>
%d = aten.mm %h, %x                                    %d = sums.Product(%h, %x)
%t = dist.all_reduce %d {axis = mb}                    %t = dist.all_reduce %d {axis = mb}

Fused kernels round differently, so values of the forward pass are left alone: those must have the same bits on every
stage, and when they are computed again. So is half precision, where the difference would show.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from apir.dialect.aten import AtenOp
from apir.dialect.pipe import Share
from apir.ir.definition import Attrs, OpDef
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import MICROBATCH_AXIS
from apir.ir.types import TensorType
from apir.passes.lowering.streamline.calls import PythonCall, are_alike

_MUL, _DIV = PythonCall("torch.mul", (0, 1)), PythonCall("torch.div", (0,))
_ADDCMUL = PythonCall("torch.addcmul", (0, 1, 2))
_ADD_PRODUCT, _PRODUCT = PythonCall("sums.add_product", (0,)), PythonCall("sums.Product")
_ADD_ROWS, _ROWS = PythonCall("sums.add_rows", (0,)), PythonCall("sums.Rows", keeps_operands=True)
_PICKED_BACKWARD = PythonCall("sums.picked_log_softmax_backward")
_BY_SCALAR = {"aten.mul.Scalar": _MUL, "aten.div.Scalar": _DIV}


def fuse_gradient_ops(function: Function, is_special: Callable[[Op], bool]) -> None:
    def is_product(op: Op) -> bool:
        return op.definition.full_name == "aten.mm" and not is_special(op)

    fusions: dict[str, Callable[[Op], None]] = {
        **dict.fromkeys(_BY_SCALAR, _scale_before_expanding),
        "aten.mul.Tensor": _scale_the_smaller_factor,
        "aten.add.Tensor": partial(_add_term_straight, is_product),
        "dist.all_reduce": partial(_accumulate_straight, is_product),
        "aten._log_softmax_backward_data": _skip_the_zeros_of_a_loss,
    }
    gradients = {arg for arg in function.args if "tangents" in arg.attrs}
    chosen = []
    for op in function.ops:
        if "tangents" in op.attrs or not gradients.isdisjoint(op.operands):
            gradients.update(op.results)
            chosen.append(op)
    for op in chosen:
        fuse = fusions.get(op.definition.full_name)
        if fuse is not None and op.result.type.dtype in (torch.float32, torch.float64):
            fuse(op)


def _scale_before_expanding(op: Op) -> None:
    if (expand := _made_by(op.operands[0], "aten.expand")) and are_alike(op.result.type, expand.result.type):
        (small,) = expand.operands
        scaled = _insert(op, _BY_SCALAR[op.definition.full_name], [small], op.attrs, small.type)
        _replace(op, _insert(op, expand.definition, [scaled], expand.attrs))


def _scale_the_smaller_factor(op: Op) -> None:
    """The derivative of a square comes as `x ** 1 * 2`, and that of a mean as an expanded row."""
    if len(op.operands) != 2 or not _all_alike(op):
        return
    expand, scaling = _made_by(op.operands[0], "aten.expand"), _made_by(op.operands[1], "aten.mul.Scalar")
    if expand and scaling and _all_alike(scaling):
        (small,), (large,) = expand.operands, scaling.operands
        if (
            (power := _made_by(large, "aten.pow.Tensor_Scalar"))
            and _is_one(power.attrs["exponent"])
            and _all_alike(power)
        ):
            (large,) = power.operands
        scaled = _insert(op, _MUL, [small], scaling.attrs, small.type)
        _replace(op, _insert(op, _MUL, [scaled, large], {}))


def _add_term_straight(is_product: Callable[[Op], bool], op: Op) -> None:
    """Only the later term is fused, and where it stood, so that no value lives longer."""
    if op.attrs or len(op.operands) != 2 or not _all_alike(op):
        return
    total, last = sorted(op.operands, key=lambda value: value.producer.order if value.producer else ())
    while view := _made_by(last, "aten.view", "aten._unsafe_view", "pipe.share"):
        (last,) = view.operands
    if (term := last.producer) is None or len(last.uses) > 1 or (total.producer and total.producer.order > term.order):
        return
    attrs: Attrs = {}
    if is_product(term):
        fused = _ADD_PRODUCT
    elif (rows := _rows_attrs(term)) is not None:
        fused, attrs = _ADD_ROWS, rows
    elif _multiplies_tensors(term) and are_alike(last.type, total.type):
        fused = _ADDCMUL
    else:
        return
    _replace(op, _insert(term, fused, [total, *term.operands], attrs, total.type))


def _accumulate_straight(is_product: Callable[[Op], bool], op: Op) -> None:
    if op.attrs["axis"].name != MICROBATCH_AXIS or op.attrs.get("reduction", "sum") != "sum":
        return
    (value,) = op.operands
    if share := _made_by(value, "pipe.share"):
        (value,) = share.operands
    if (term := value.producer) is None or len(value.uses) > 1:
        return
    rows = _rows_attrs(term)
    if rows is not None or is_product(term):
        earlier = op.operands[0].producer
        op.set_operand(0, _insert(op, _PRODUCT if rows is None else _ROWS, term.operands, rows or {}))
        _erase_if_unused(earlier)


def _skip_the_zeros_of_a_loss(op: Op) -> None:
    place, log_softmax = _made_by(op.operands[0], "apir.place"), op.operands[1]
    if place is None or not _all_alike(op):
        return
    values, index, positions = place.operands
    rank = len(log_softmax.type.shape)
    dim, is_whole = op.attrs["dim"] % rank, positions.producer and positions.producer.name == "aten.arange"
    if is_whole and place.attrs["dim"] % rank == dim and _is_one(values.type.shape[dim]):
        _replace(op, _insert(op, _PICKED_BACKWARD, [values, index, log_softmax], {"dim": dim}))


def _multiplies_tensors(op: Op) -> bool:
    is_mul = op.definition is _MUL or op.definition.full_name == "aten.mul.Tensor"
    return is_mul and [operand.type.dtype for operand in op.operands] == [op.result.type.dtype] * 2


def _rows_attrs(op: Op) -> Attrs | None:
    """On CUDA, adding rows is not deterministic, so replicas would drift apart."""
    size = {"aten.embedding_dense_backward": "num_weights", "apir.lookup_backward": "size"}.get(op.definition.full_name)
    if size is None or op.attrs["scale_grad_by_freq"] or op.site.device != "cpu":
        return None
    return {"size": op.attrs[size], "padding": op.attrs["padding_idx"]}


def _made_by(value: Value, *names: str) -> Op | None:
    """The op that makes the value, if it is one of these and nothing else uses the value."""
    op = value.producer
    return op if op is not None and op.definition.full_name in names and len(value.uses) == 1 else None


def _is_one(number: object) -> bool:
    """A symbolic size is not asked."""
    return type(number) in (int, float) and number == 1


def _all_alike(op: Op) -> bool:
    return all(are_alike(operand.type, op.result.type) for operand in op.operands)


def _insert(
    before: Op, definition: OpDef, operands: Sequence[Value], attrs: Attrs, held: TensorType | None = None
) -> Value:
    assert before.function is not None
    op = Op(definition, operands, attrs, (held or before.result.type,), before.location, before.is_backward)
    before.function.insert(op, before)
    return op.result


def _replace(op: Op, value: Value) -> None:
    op.result.replace_uses_with(value)
    _erase_if_unused(op)


def _erase_if_unused(op: Op | None) -> None:
    if op and op.function and isinstance(op.definition, AtenOp | PythonCall | Share) and op.is_dead:
        op.erase()
        for operand in op.operands:
            _erase_if_unused(operand.producer)
