"""The dialect's uses of PyTorch's private API."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch._decomp import decomposition_table, meta_table
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_impls import register_op_impl
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from apir.dialect.torch_sizes import Bridge, assuming, kernels_for

__all__ = ["OpOverload", "OpOverloadPacket", "TorchDispatchMode"]

ASSERTS = torch._assert.__code__
MODES: Any = threading.RLock()
"""Held while a dispatch mode is entered. PyTorch saves and restores flags for that, which all threads share."""
os.register_at_fork(after_in_child=MODES._at_fork_reinit)
WITH_BINDINGS = frozenset(
    f"aten.{name}" if "." in name else f"aten.{name}.default"
    for names in (
        "reshape t transpose.int permute unsqueeze select.int cat mm addmm bmm embedding index_copy",
        "add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar neg rsqrt exp tanh sigmoid cos sin where.self",
        "mean.dim sum.dim_IntList _scaled_dot_product_flash_attention_for_cpu",
    )
    for name in names.split()
)
"""The commonest ops. For each, the function of its name in `torch` takes the same arguments and calls just that op."""


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def dispatcher_op_names() -> list[str]:
    return torch._C._dispatch_get_all_op_names()


def overload_of(op: torch.library.CustomOpDef) -> OpOverload:
    return op._opoverload


@cache
def kernel_of(op: OpOverload) -> Callable[..., Any]:
    """The op without its Python wrapper. A binding of its own parses arguments faster than the generic one does."""
    return getattr(torch._C._VariableFunctions, op._opname) if str(op) in WITH_BINDINGS else op._op


def assert_all(valid: torch.Tensor, message: str) -> None:
    """It waits for no device, and works under `torch.vmap` too."""
    torch._assert_async(torch._is_all_true(valid), message)


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether `torch.vmap` maps over it."""
    functorch = torch._C._functorch
    while functorch.is_functorch_wrapped_tensor(tensor) and not functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return functorch.is_batchedtensor(tensor)


def saved_tensors_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pack and unpack hooks that are in force on this thread."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


@contextlib.contextmanager
def on_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """As `with mode`, without the flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def lifted(mode: TorchDispatchMode) -> Iterator[None]:
    """Without the mode, if it is this thread's innermost."""
    if is_innermost := _get_current_dispatch_mode() is mode:
        torch._C._pop_torch_dispatch_stack(None)
    try:
        yield
    finally:
        if is_innermost:
            torch._C._push_on_torch_dispatch_stack(mode)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run ops apart from whatever modes the caller is in."""
    with MODES, _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        yield


@cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode(allow_non_fake_inputs=True)


_IS_INFERRING = ContextVar("is_inferring", default=False)
# It logs the errors that it raises.
logging.getLogger(FakeTensorMode.__module__).addFilter(lambda record: not _IS_INFERRING.get())


@contextlib.contextmanager
def shapes_only(bridge: Bridge | None = None) -> Iterator[None]:
    """Tensors made here have shapes and dtypes, and no data. With a bridge, their sizes may be dynamic."""
    mode = bridge.fake_mode if bridge else _fake_mode()
    token = _IS_INFERRING.set(True)
    try:
        with isolated(), mode, kernels_for(mode), assuming(bridge):
            yield
    finally:
        _IS_INFERRING.reset(token)


def is_composite(op: OpOverload) -> bool:
    return op._can_decompose()


def library_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """PyTorch's own definition of an op in terms of others."""
    if op in decomposition_table:
        return decomposition_table[op]
    return op.decompose if is_composite(op) else None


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


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Inside a kernel, where it is off."""
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluded(keys.AutogradFunctionality, False), excluded(keys.ADInplaceOrView, False), torch.enable_grad():
        yield
