"""Tensors that the model makes on memory that is not PyTorch's, as `torch.from_numpy` does. A graph copies them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, fx

from apir.frontend import torch_internals as internals
from apir.frontend.recorder import Recorder
from apir.frontend.refusal import Refusal
from apir.frontend.sources import running_line
from apir.ir.location import Location


class _Borrowed(NamedTuple):
    real: Tensor
    fake: Tensor
    contents: bytes
    line: Location


class LiteralRecorder(Recorder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._borrowed: list[_Borrowed] = []

    def _record(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = super()._record(op, args, kwargs)
        if op is torch.ops.aten.lift_fresh.default and internals.is_real(args[0]):
            with internals.untraced():
                if not args[0].untyped_storage().resizable():
                    self._borrowed.append(_Borrowed(args[0], result, _bytes_of(args[0]), running_line()))
        return result

    def check_borrowed_memory(self, lasting: Iterable[Any], roots: Iterable[fx.Node]) -> None:
        """`lasting` are the objects that outlive the call, and `roots` own the memory of the results."""
        arrays = [each for each in lasting if isinstance(each, numpy.ndarray)] if self._borrowed else []
        roots = set(roots)
        for real, fake, contents, line in self._borrowed:
            is_returned = self.scope.nodes.get(id(fake), (None, None))[1] in roots
            with internals.untraced():
                is_written = internals.is_written(fake) or _bytes_of(real) != contents
                is_shared = is_returned and any(numpy.may_share_memory(real.numpy(), each) for each in arrays)
            if is_written or is_shared:
                raise Refusal(
                    f"cannot capture the model at {line}: it makes a tensor that shares memory with an array, and "
                    f"{'writes to one of them' if is_written else 'returns it'}. Use torch.tensor(array), or a buffer"
                )


def _bytes_of(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()
