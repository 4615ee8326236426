"""The work of the fused and in-place calls that streamlining puts in the place of ops."""

from __future__ import annotations

from functools import lru_cache

from apir.cost.kernels import PRODUCT, Work, shard_of, work_of
from apir.ir.definition import Types
from apir.ir.graph import Op
from apir.ir.types import TensorType
from apir.passes.lowering.streamline.calls import ROWS_KEPT, PythonCall

_PRODUCT, _ROWS = "sums.Product", "sums.Rows"


def streamlined_work(op: Op) -> Work | None:
    if isinstance(op.definition, PythonCall):
        return _work(op.definition, op.operand_types, op.results[0].type)
    return work_of(op)


def is_added_straight(op: Op | None) -> bool:
    """Whether the op's result is never laid out, but goes straight into a sum over micro-batches."""
    return op is not None and isinstance(op.definition, PythonCall) and op.definition.function in (_PRODUCT, _ROWS)


def waits_for_the_last(op: Op, microbatches: int) -> bool:
    """Whether the rows of an embedding's gradient are so few that their table is made only at the end."""
    assert isinstance(op.definition, PythonCall)
    rows, table = shard_of(op.operands[0].type), shard_of(op.result.type)
    return op.definition.function == _ROWS and microbatches * rows.nbytes <= ROWS_KEPT * table.nbytes


@lru_cache(maxsize=2**12)
def _work(call: PythonCall, operands: Types, result: TensorType) -> Work:
    pieces, written = [shard_of(each) for each in operands], shard_of(result).nbytes
    # Writing over what was just read fetches no memory of its own.
    nbytes = sum(each.nbytes for each in pieces) + (written if call.target is None else written // 2)
    if call.function in (_PRODUCT, "sums.add_product"):
        left, right = pieces[-2:]
        return Work(PRODUCT, 2 * left.numel * right.shape[1], nbytes, result.dtype)
    if call.function in (_ROWS, "sums.add_rows"):
        return Work("aten.add", 0, 3 * pieces[call.function != _ROWS].nbytes, result.dtype)
    name = call.function.removeprefix("torch.").removeprefix("ops.aten.").partition(".")[0]
    return Work(f"aten.{name}", 0, nbytes * (2 if name == "sums" else 1), result.dtype)
