"""The frontend's uses of PyTorch's private API."""

from __future__ import annotations

import contextlib
import logging
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import nn
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedOperatorException,
)
from torch.nn.modules import module as _modules
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "UnsupportedOperatorException",
    "tree_flatten",
    "tree_unflatten",
]

BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
"""The entries of a module's `__dict__` that are not plain attributes."""
members_of = operator.itemgetter("_parameters", "_buffers", "_modules")
hooks_of = operator.itemgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
PARAMETER_MARK = "_is_param"
CACHED_SIZES = {
    f"_{name}_capsule{end}" for name in ("sizes", "strides", "sym_sizes", "sym_strides") for end in ("", "_len")
}
"""Attributes that PyTorch's C++ sets on a tensor with symbolic sizes."""
COND, WHILE_LOOP = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
"""They take (predicate, if true, if false, operands) and (condition, body, carried values, other operands)."""
READS_A_NUMBER = torch.ops.aten._local_scalar_dense.default
CALLS_A_MODULE = ("forward", "_call_impl")
IN_CHECKPOINT: ContextVar[object] = ContextVar("in_checkpoint", default=None)
"""Stands for the outermost checkpoint, if PyTorch would run the current code a second time in backward."""
_unseen_writes: dict[int, int] = {}

_CHECKPOINT_GENERATORS = {"_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"}
"""torch 2.13 calls the first, and 2.14 the second."""


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def global_hooks() -> tuple[dict[int, Any], ...]:
    return (
        _modules._global_forward_pre_hooks,
        _modules._global_forward_hooks,
        _modules._global_backward_pre_hooks,
        _modules._global_backward_hooks,
    )


def derived_attributes(module: nn.Module) -> set[str]:
    """The attributes that PyTorch itself computes again from the parameters before it reads them."""
    names = {"_flat_weights", "_flat_weight_refs"} if isinstance(module, nn.RNNBase) else set()
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm | SpectralNorm):
            names.add(hook.name)
        elif isinstance(hook, BasePruningMethod):
            names.add(hook._tensor_name)
    return names


def ambient_modes() -> tuple[Any, ...]:
    """The global settings that change which ops a call runs."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        *[torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "xpu", "mps")],
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_math_sdp_allow_fp16_bf16_reduction(),
        *torch._C._get_sdp_priority_order(),
        torch.are_deterministic_algorithms_enabled(),
    )


def mark_as_parameter(tensor: Any) -> None:
    setattr(tensor, PARAMETER_MARK, True)


def newest_autograd_node() -> int:
    return torch.autograd._get_sequence_nr() - 1


def running_autograd_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled()


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


@contextlib.contextmanager
def tracing_settings() -> Iterator[None]:
    """Make PyTorch run plain ATen ops on this thread, none of which depends on strides or keeps hidden state."""
    grad_enabled = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    checkpoint = torch.utils.checkpoint
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(_disable_current_modes())
        enter(torch.inference_mode(False))
        enter(torch.set_grad_enabled(grad_enabled))
        enter(torch.autograd.set_multithreading_enabled(False))
        enter(torch.autograd.set_detect_anomaly(False))
        # Otherwise the backward of a write to a view uses `as_strided`.
        enter(torch.autograd._force_original_view_tracking(True))
        for name in _CHECKPOINT_GENERATORS & vars(checkpoint).keys():
            enter(mock.patch.object(checkpoint, name, _no_checkpoint))
        enter(mock.patch.object(checkpoint.CheckpointFunction, "apply", _no_reentrant_checkpoint))
        enter(mock.patch.object(nn.Module, "_apply", _apply_by_assignment))
        enter(mock.patch.object(logging.getLogger(FakeTensorMode.__module__), "disabled", True))
        # This one only chooses a kernel: without the hint, the mask itself is used.
        enter(mock.patch.object(nn.modules.transformer, "_detect_is_causal_mask", _trust_the_hint))
        # The caller's hooks, such as those of a checkpoint around the model, must not see the stand-ins.
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            enter(torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor))
        # Their recurrent and batch norm kernels pass opaque workspaces to backward.
        stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_mkldnn_enabled(False)
        torch._C._set_cudnn_enabled(False)
        enter(without_torch_compile())
        stack.callback(torch.clear_autocast_cache)
        yield


@contextlib.contextmanager
def one_profiler_event(name: str) -> Iterator[None]:
    """Ops on tensors without data do no work, and would count as work in the user's profile."""
    with torch.profiler.record_function(name):
        torch.autograd._enable_record_function(False)
        try:
            yield
        finally:
            torch.autograd._enable_record_function(True)


def without_torch_compile() -> Any:
    """Code under `torch.compile` runs as plain Python, and `torch.cond` hands its branches to modes as they are."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def _trust_the_hint(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    return bool(is_causal)


def _apply_by_assignment(module: nn.Module, convert: Callable[..., Any], recurse: bool = True) -> nn.Module:
    """For `module.to()` inside `forward`, which mostly changes nothing. PyTorch's own way would swap the stand-ins."""
    for owner in module.modules() if recurse else [module]:
        for members in members_of(vars(owner))[:2]:
            for name, old in members.items():
                if old is not None and (new := convert(old)) is not old:
                    is_parameter = isinstance(old, nn.Parameter)
                    members[name] = nn.Parameter(new.detach(), old.requires_grad) if is_parameter else new
    return module


def _no_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
    token = IN_CHECKPOINT.set(IN_CHECKPOINT.get() or (object() if torch.is_grad_enabled() else None))
    try:
        yield
    finally:
        IN_CHECKPOINT.reset(token)


def _no_reentrant_checkpoint(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    # As in PyTorch, no gradient reaches the region unless one of its arguments needs one.
    needs_grad = any(isinstance(arg, torch.Tensor) and arg.requires_grad for arg in args)
    with torch.set_grad_enabled(needs_grad and torch.is_grad_enabled()), contextlib.contextmanager(_no_checkpoint)():
        return function(*args)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction(), temporarily_clear_interpreter_stack():
        yield


def swapped_in_functions(swap: Callable[[Any], Any]) -> Any:
    """No mode sees the arguments of an `autograd.Function`, so this passes them through `swap`."""

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return original.__func__(cls, *swap(args), **swap(kwargs))

    original = vars(torch.autograd.Function)["apply"]
    return mock.patch.object(torch.autograd.Function, "apply", classmethod(apply))


def restore_forgotten_arguments(function: Any, kwargs: dict[str, Any]) -> None:
    """PyTorch forgets one argument when it hands a call to a mode. Call this from `__torch_function__`."""
    if function is nn.functional.l1_loss and "weight" not in kwargs:
        frame: Any = sys._getframe(1)
        while frame.f_code is not function.__code__:
            frame = frame.f_back
        kwargs["weight"] = frame.f_locals.get("weight")


def write_unseen(target: torch.Tensor, value: torch.Tensor) -> None:
    """As batch norm updates its statistics: autograd notices nothing. `unseen_writes` counts it all the same."""
    target.data.copy_(value)
    _unseen_writes[id(target)] = unseen_writes(target) + 1
    if _unseen_writes[id(target)] == 1:
        weakref.finalize(target, _unseen_writes.pop, id(target), None)


def unseen_writes(tensor: torch.Tensor) -> int:
    return _unseen_writes.get(id(tensor), 0)


def base_of(value: Any) -> torch.Tensor | None:
    return value._base if isinstance(value, torch.Tensor) else None


def is_real(tensor: torch.Tensor) -> bool:
    """Whether it is neither fake nor the wrapper that `torch.vmap` and its like put around a tensor."""
    return not isinstance(tensor, FakeTensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def overrides_ops(kind: Any) -> bool:
    """Whether a subclass of `Tensor` has its own idea of what ops do."""
    defaults = (torch._C._disabled_torch_function_impl, torch._C._disabled_torch_dispatch_impl)
    own = [vars(each) for each in kind.__mro__ if each not in torch.Tensor.__mro__]
    return any(
        each.get(name, defaults[0]) not in defaults
        for each in own
        for name in ("__torch_function__", "__torch_dispatch__")
    )


def memory_range(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses that a tensor spans. One that has no memory of its own overlaps only itself."""
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_meta:
        return -id(tensor), 1 - id(tensor)
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
