"""`apir.deferred_init`: a block in which new tensors are recorded ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apir.containers import tree_leaves
from apir.frontend.inner_tensors import inner_tensors
from apir.frontend.torch_internals import DispatchMode, restore_forgotten_arguments
from apir.materialize.op_log import Memory, plain_ops
from apir.materialize.recorded import MADE, RecordedCall, RecordedTensor, realize, with_data
from apir.materialize.torch_internals import subclasses_made_from
from apir.overrides import original_of, overridden


@contextlib.contextmanager
def deferred_init() -> Iterator[None]:
    """The parameters of modules that are built inside hold no data.

    Once the model is compiled, each rank gets its shards of what the constructor would have made, bit for bit.
    """
    if MADE.get() is not None:
        yield
        return
    token = MADE.set(made := WeakSet[Memory]())
    try:
        with _subclasses_with_data(), _Factories(), _DataAssignments():
            yield
    finally:
        MADE.reset(token)
    # Every rank holds the buffers anyway, and nothing could find the other tensors later.
    for memory in list(made):
        if not memory.is_in_weight and not any(isinstance(each, nn.Parameter) for each in memory.tensors.values()):
            realize(memory)


class _Factories(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" not in kwargs or any(isinstance(each, Tensor) for each in tree_leaves((args, kwargs))):
            return op(*args, **kwargs)
        with plain_ops():
            return RecordedCall(op, args, kwargs).result()


class _DataAssignments(TorchFunctionMode):
    """An ordinary tensor can take only real memory."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        restore_forgotten_arguments(function, kwargs := kwargs or {})
        if function == Tensor.data.__set__ and not isinstance(args[0], RecordedTensor):  # type: ignore[attr-defined]
            with_data(args[1])
        return function(*args, **kwargs)


@contextlib.contextmanager
def _subclasses_with_data() -> Iterator[None]:
    """A tensor has one class, so a parameter of the model's own class cannot be a recorded one."""
    new = original_of(nn.Parameter, "__new__")

    def new_parameter(kind: type, data: Any = None, requires_grad: bool = True) -> Any:
        for _, each in inner_tensors(data) if isinstance(data, Tensor) else ():
            if isinstance(each, RecordedTensor):
                each._view.memory.is_in_weight = True
        return new(kind, data if kind is nn.Parameter else with_data(data), requires_grad)

    with (
        subclasses_made_from(with_data),
        overridden(nn.Parameter, "__new__", staticmethod(new_parameter)),
    ):
        yield
