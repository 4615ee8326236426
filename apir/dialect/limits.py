"""One short op can ask for a billion results, or a billion steps. PyTorch would set about it, even without data."""

from __future__ import annotations

from typing import Any

from apir.dialect.schema import Schema
from apir.dialect.torch_internals import OpOverload, TorchDispatchMode
from apir.dialect.torch_sizes import from_torch
from apir.errors import LimitError
from apir.ir.sizes import hint

MAX_PIECES = 2**14
MAX_STEPS = 2**10
_COUNTS = {
    **dict.fromkeys(("tensor_split", "hsplit", "vsplit", "dsplit"), "sections"),
    **dict.fromkeys(("chunk", "unsafe_chunk"), "chunks"),
    "combinations": "r",
}
_CUTS = ("split", "unsafe_split", "split_copy", "unbind", "unbind_copy")


def check_pieces(op: OpOverload, args: Any, kwargs: Any) -> None:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or (name not in _COUNTS and name not in _CUTS):
        return
    named = Schema(op).named(args, kwargs)
    if name in _COUNTS:
        count = named.get(_COUNTS[name])
    else:
        length, size = from_torch((named["self"].size(named.get("dim", 0)), named.get("split_size", 1)))
        count = -(-hint(length) // size) if type(size) is int and size > 0 else None
    if type(count) is int and count > MAX_PIECES:
        raise LimitError(f"it makes {count} pieces, and the limit is {MAX_PIECES}")


class StepLimit(TorchDispatchMode):
    """For an op that PyTorch writes in other ops."""

    def __init__(self) -> None:
        super().__init__()
        self._steps = 0

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._steps += op.namespace != "prim"
        if self._steps > MAX_STEPS:
            raise LimitError(f"it stands for more than {MAX_STEPS} ops, which is the limit")
        check_pieces(op, args, kwargs or {})
        return op(*args, **kwargs or {})
