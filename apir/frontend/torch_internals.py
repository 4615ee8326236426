"""The frontend's uses of PyTorch's private API."""

from __future__ import annotations

import contextlib
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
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
from torch.nn.attention import flex_attention as flex_module
from torch.nn.modules import module as _modules
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from apir.overrides import original_of, overridden

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "UnsupportedOperatorException",
    "flex_module",
]

BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
"""The entries of a module's `__dict__` that are not plain attributes."""
members_of = operator.itemgetter("_parameters", "_buffers", "_modules")
hooks_of = operator.itemgetter("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
CALL_HOOKS = frozenset(name for name in BOOKKEEPING if "forward" in name or "backward" in name)
"""The entries that say which hooks a call runs, and how."""
FLAT_WEIGHTS = frozenset({"_flat_weights", "_flat_weight_refs"})
"""A recurrent layer lists its parameters in these, and brings them up to date before it reads them."""
PARAMETER_MARK = "_is_param"
"""The attribute that makes `isinstance(x, nn.Parameter)` true of a subclass."""
CACHED_SIZES = {
    f"_{name}_capsule{end}" for name in ("sizes", "strides", "sym_sizes", "sym_strides") for end in ("", "_len")
}
"""Attributes that PyTorch's C++ sets on a tensor with symbolic sizes."""
COND, WHILE_LOOP = torch.ops.higher_order.cond, torch.ops.higher_order.while_loop
"""They take (predicate, if true, if false, operands) and (condition, body, carried values, other operands)."""
PACK, UNPACK = torch._pack_padded_sequence, torch._pad_packed_sequence
READS_A_NUMBER = torch.ops.aten._local_scalar_dense.default
CALLS_A_MODULE = ("forward", "_call_impl")
IN_CHECKPOINT: ContextVar[object] = ContextVar("in_checkpoint", default=None)
"""Stands for the outermost checkpoint, if PyTorch would run the current code a second time in backward."""
ASKS_ABOUT_MEMORY = (torch.Tensor.data_ptr, torch.Tensor.untyped_storage, vars(torch._C.TensorBase)["_version"].__get__)
without_function_modes, without_autocast = torch._C.DisableTorchFunction, torch._C._DisableAutocast
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
subclasses_see_functions = torch._C._is_torch_function_enabled
"""False while a subclass's `__torch_function__` passes a call on."""
dict_version: Callable[[Any], int] = torch._C._dynamo.guards.dict_version
"""A number that changes with every write to the dict, and that no dict with other contents has."""
ALL_IN_ONE_BLOCK = flex_module._LARGE_SPARSE_BLOCK_SIZE
"""The size of the blocks in a call of `flex_attention` without a block mask."""
_unseen_writes: dict[int, int] = {}
_CPU = torch.device("cpu")
ORDINARY_TENSORS = (torch.Tensor, nn.Parameter)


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
    """The weights that a hook of PyTorch's computes anew from the parameters before each call of the module."""
    names = set()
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
        # Only a mode can set it, and asking is slow.
        torch.get_default_device() if torch._C._len_torch_function_stack() else _CPU,
        *[torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda", "xpu", "mps")],
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_math_sdp_allow_fp16_bf16_reduction(),
        *torch._C._get_sdp_priority_order(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_anomaly_enabled(),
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


@contextlib.contextmanager
def one_profiler_event(name: str) -> Iterator[None]:
    """Ops on tensors without data do no work, and would count as work in the user's profile."""
    with torch.profiler.record_function(name):
        torch.autograd._enable_record_function(False)
        try:
            yield
        finally:
            torch.autograd._enable_record_function(True)


def gradients_of(roots: Sequence[torch.Tensor], edges: Sequence[Any], tangents: Sequence[torch.Tensor]) -> Any:
    """As `torch.autograd.grad` with the graph retained, but hooks and custom backward code run under the modes."""
    run = torch.autograd.graph._engine_run_backward
    return run(tuple(roots), tuple(tangents), True, False, tuple(edges), True, accumulate_grad=False)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction(), temporarily_clear_interpreter_stack():
        yield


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


def mutates(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable


def is_written(tensor: torch.Tensor) -> bool:
    """Whether an op has written to it, or to a view of it, since it was made."""
    return tensor._version > 0


def base_of(value: Any) -> torch.Tensor | None:
    return value._base if isinstance(value, torch.Tensor) else None


def is_real(tensor: torch.Tensor) -> bool:
    """Whether it is neither fake nor the wrapper that `torch.vmap` and its like put around a tensor."""
    return not isinstance(tensor, FakeTensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def overrides_ops(kind: Any) -> bool:
    """Whether a subclass of `Tensor` has its own idea of what ops do."""
    defaults = (torch._C._disabled_torch_function_impl, torch._C._disabled_torch_dispatch_impl)
    own = [vars(each) for each in kind.__mro__ if each not in torch.Tensor.__mro__]
    names = "__torch_function__", "__torch_dispatch__"
    return any(each[name] not in defaults for each in own for name in names if name in each)


def overrides_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def memory_range(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses that a tensor spans. One that has no memory of its own overlaps only itself."""
    if type(tensor) not in ORDINARY_TENSORS or tensor.is_meta:
        return -id(tensor), bool(tensor.numel()) - id(tensor)
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return start, start + (last + 1) * tensor.element_size()


class TensorState:
    """Equal for the same tensor, as long as nothing writes to it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        with untraced():
            self._tensor, self._key = tensor, (id(tensor), None if tensor.is_inference() else tensor._version)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorState) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)


def flex_attention_hooks(attention: Any, create_block_mask: Any) -> dict[str, Any]:
    """The globals of `flex_module` to replace, so that these two run, on any device and with no warning.

    Models import the public functions by name, so it is their steps that are replaced.
    """
    create_mask = original_of(flex_module, "create_mask")

    def first_step(*args: Any, **kwargs: Any) -> Any:
        # The frame in between is the override's.
        is_step = sys._getframe(2).f_code is flex_module.create_block_mask.__code__
        return args if is_step else create_mask(*args, **kwargs)

    def last_step(given: Any, mask_mod: Any, _: Any, *size: int) -> Any:
        (_, *shape, device), has_full = given
        return create_block_mask(mask_mod, shape, device, size, has_full)

    return {
        "create_mask": first_step,
        "_convert_mask_to_block_mask": lambda args, *, separate_full_blocks, **_: (args, separate_full_blocks),
        "_create_sparse_block_from_block_mask": last_step,
        "flex_attention_hop": attention,
        "_validate_device": lambda *_: None,
        "_warn_once": lambda *_, **__: None,
        "setup_compilation_env": lambda: overridden(torch, "compile", lambda function, **_: function),
    }
