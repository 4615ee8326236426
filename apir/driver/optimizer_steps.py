"""Dividing the matmuls of an optimizer's step among the ranks, whoever wrote the optimizer. See `tensor/chains.py`."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from apir.comm import World
from apir.dialect.torch_internals import TorchDispatchMode
from apir.driver.compiled import compiled_forward
from apir.frontend.torch_internals import ASKS_ABOUT_MEMORY
from apir.frontend.tracing.fake_tensors import READING_DATA
from apir.tensor import ShardedTensor
from apir.tensor.chains import Chains
from apir.tensor.parameters import is_pytorchs
from apir.tensor.shards import postponed_ops
from apir.tensor.torch_internals import profiled, without_torch_compile, wrap_step

WATCHED_STEPS = 3
"""An optimizer that has no long chain of matmuls in so many steps is left alone from then on."""
_DATA: Any = Tensor.data
_UNSEEN = {
    *ASKS_ABOUT_MEMORY, *READING_DATA, _DATA.__set__, Tensor.tolist, Tensor.__deepcopy__, Tensor.__reduce_ex__,
    Tensor.__dlpack__, Tensor.apply_, Tensor.backward, torch.autograd.backward, torch.autograd.grad,
    torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor,
}  # fmt: skip
"""They may read or replace memory with no op."""


@dataclass
class _Record:
    model: weakref.ref[nn.Module] | None
    """A compiled one that has some of the parameters."""
    steps_left: int = WATCHED_STEPS
    is_divided: bool = False
    """Whether all ranks have had the same long chains. An optimizer that divides its work by itself has not."""


_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_records: weakref.WeakKeyDictionary[Optimizer, _Record] = weakref.WeakKeyDictionary()


def divide_steps_for(model: nn.Module) -> None:
    _models.add(model)
    _register_hook()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_meet)


def _meet(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if is_pytorchs(optimizer) and not isinstance(optimizer, torch.optim.Muon):
        return  # No other optimizer of PyTorch's multiplies matrices.
    # `torch.compile` gives up at the sight of a sharded parameter, and the hook then runs as it is.
    if not any(type(each) is ShardedTensor for each in _parameters(optimizer)) and torch.compiler.is_compiling():
        return
    if optimizer not in _records:
        own = set(map(id, _parameters(optimizer)))
        model = next((each for each in _models if not own.isdisjoint(map(id, each.parameters()))), None)
        _records[optimizer] = _Record(None if model is None else weakref.ref(model))
    if _home_of(optimizer) is not None:
        wrap_step(type(optimizer), _step)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _step(step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or postponed_ops.get() is not None or (home := _home_of(optimizer)) is None:
        return step(optimizer, *args, **kwargs)
    record, (world, device) = _records[optimizer], home
    watcher = _Watcher(chains := Chains(world, device, record.is_divided and not world.is_embedded))
    with watcher.watching():
        given = {name: watcher.outside(value) for name, value in kwargs.items()}
        result = step(optimizer, *map(watcher.outside, args), **given)
    if not record.is_divided:
        seen = hash((chains.has_long_chain, chains.checksum))
        is_alike = not world.handshake("an optimizer's first steps", fingerprint=seen).differing
        record.is_divided = is_alike and chains.has_long_chain
        record.steps_left = record.steps_left - 1 if is_alike else 0
    return result


def _home_of(optimizer: Optimizer) -> tuple[World, torch.device] | None:
    """None if the step is to run as it is."""
    record = _records.get(optimizer)
    if record is None or not (record.is_divided or record.steps_left):
        return None
    if (sharded := next((x for x in _parameters(optimizer) if isinstance(x, ShardedTensor)), None)) is not None:
        return sharded.world, sharded.device
    model = None if record.model is None else record.model()
    forward = None if model is None else compiled_forward(model)
    return forward.home() if forward is not None and forward.mesh.size > 1 else None


class _Watcher(TorchFunctionMode):
    """It lets the optimizer's own ops be put off. Anything else first runs those that have been."""

    def __init__(self, chains: Chains) -> None:
        super().__init__()
        self.chains, self.admits = chains, False
        self._entered = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._enter()
        try:
            yield
        finally:
            self._leave(is_last=True)

    def outside(self, argument: Any) -> Any:
        """A closure is no part of the step."""

        def closure(*args: Any, **kwargs: Any) -> Any:
            try:
                self._leave()
                return argument(*args, **kwargs)
            finally:
                self._enter()

        return closure if isinstance(argument, FunctionType | MethodType | functools.partial) else argument

    def _enter(self) -> None:
        self._entered.callback(postponed_ops.reset, postponed_ops.set(self._catch_up))
        for context in (without_torch_compile(), _Ops(self), self):
            self._entered.enter_context(context)

    def _leave(self, is_last: bool = False) -> None:
        self._entered.close()
        self.chains.run(is_last)

    def _catch_up(self) -> None:
        if not self.admits:
            self.chains.run()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _UNSEEN or not (function == _DATA.__get__ or _is_called_by_the_optimizer()):
            self.chains.run()
            return function(*args, **kwargs or {})
        self.admits = True
        try:
            # A profile is to show an op where it runs, and not also where it is put off.
            with profiled(False):
                return function(*args, **kwargs or {})
        finally:
            self.admits = False


class _Ops(TorchDispatchMode):
    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._watcher.admits:
            with profiled(True):
                return self._watcher.chains.call(op, args, kwargs or {})
        self._watcher.chains.run()
        return op(*args, **kwargs or {})


def _is_called_by_the_optimizer() -> bool:
    """And not by apir, whose code sees shards. Generated code has no module name."""
    frame: Any = sys._getframe(2)
    while (package := str(frame.f_globals.get("__name__", "apir")).partition(".")[0]) == "torch":
        frame = frame.f_back
    return package != "apir" or frame.f_code is _step.__code__
