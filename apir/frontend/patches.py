"""Every patch of PyTorch. Each holds for one thread, and only while that runs a model's Python."""

from __future__ import annotations

import contextlib
import copy
import inspect
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._functorch.eager_transforms
import torch._functorch.utils
import torch._functorch.vmap
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from apir.frontend.flex.attention import FlexAttention
from apir.frontend.guards.fingerprint import MISSING
from apir.frontend.guards.side_effects import ClassPatch
from apir.frontend.lock import LOCK
from apir.frontend.torch_internals import (
    IN_CHECKPOINT,
    FakeTensor,
    FakeTensorMode,
    flex_attention_hooks,
    flex_module,
    members_of,
)
from apir.frontend.user_code import Unwatched
from apir.overrides import original_of, overridden
from apir.signals import signals_held

_CHECKPOINT_GENERATORS = {"_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl"}
"""torch 2.13 calls the first, and 2.14 the second."""
_MACHINERY = {"__new__", "__torch_function__", "__torch_dispatch__", "__module__", "__doc__", "__annotations__"}


@contextlib.contextmanager
def tracing_settings(device: torch.device) -> Iterator[None]:
    """Make PyTorch run plain ATen ops, none of which depends on strides or keeps hidden state."""
    grad_enabled = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    checkpoint = torch.utils.checkpoint
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(LOCK)
        enter(signals_held())
        enter(_disable_current_modes())
        enter(torch.inference_mode(False))
        enter(torch.set_grad_enabled(grad_enabled))
        enter(torch.autograd.set_multithreading_enabled(False))
        # Otherwise the backward of a write to a view uses `as_strided`.
        enter(torch.autograd._force_original_view_tracking(True))
        for name in _CHECKPOINT_GENERATORS & vars(checkpoint).keys():
            enter(overridden(checkpoint, name, _no_checkpoint))
        enter(overridden(checkpoint.CheckpointFunction, "apply", staticmethod(_no_reentrant_checkpoint)))
        enter(overridden(nn.Module, "_apply", _apply_by_assignment))
        # Fake kernels log each exception that they raise.
        logger, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()
        logger.addFilter(of_others := lambda record: record.thread != thread)
        stack.callback(logger.removeFilter, of_others)
        # This check only chooses a kernel: without the hint, the mask itself is used.
        enter(overridden(nn.modules.transformer, "_detect_is_causal_mask", _trust_the_hint))
        # With this check, transformers leaves out a padding mask that hides nothing. To keep one is always right.
        if "fast_all" in getattr(masks := sys.modules.get("transformers.masking_utils"), "__dict__", ()):
            enter(overridden(masks, "fast_all", lambda _: False))
        # The caller's hooks, such as those of a checkpoint around the model, must not see the fake tensors.
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
            enter(torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor))
        if device.type == "cuda":
            # Its recurrent and batch norm kernels pass opaque workspaces to backward. The switch is the process's.
            stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_cudnn_enabled(False)
        # Its own would read the elements one by one.
        enter(overridden(FakeTensor, "tolist", Tensor.tolist))
        enter(as_uncompiled())
        stack.callback(torch.clear_autocast_cache)
        yield


@contextlib.contextmanager
def as_uncompiled() -> Iterator[None]:
    """For Python that runs under a mode, to be traced or in eager fallback."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(overridden(nn.TransformerEncoder, "forward", _encoder_forward))
        flex = FlexAttention()
        for name, replacement in flex_attention_hooks(flex, flex.create_block_mask).items():
            stack.enter_context(overridden(flex_module, name, replacement))
        if (dynamo := sys.modules.get("torch._dynamo.eval_frame")) is not None:
            # Code under `torch.compile` runs as plain Python, and `torch.cond` hands its branches to modes as they are.
            stack.enter_context(overridden(dynamo, "_stance", dynamo.DynamoStance("force_eager")))
            # `torch.cond` calls it, and importing Lightning wraps it in code that no guard covers.
            stack.enter_context(overridden(torch, "compile", inspect.unwrap(original_of(torch, "compile"))))
        yield


@contextlib.contextmanager
def swapped_in_functions(swap: Callable[[Any], Any]) -> Iterator[None]:
    """No mode sees the arguments of an `autograd.Function` or of a transform of `torch.func`, so `swap` does."""

    def swapping(holder: Any, name: str) -> Any:
        original = original_of(holder, name)
        return overridden(holder, name, lambda tensors, *rest: original(swap(tensors), *rest))

    functorch = torch._functorch
    with (
        swapping(functorch.utils, "unwrap_dead_wrappers"),
        swapping(functorch.vmap, "_add_batch_dim"),
        swapping(functorch.eager_transforms, "_wrap_for_grad"),
    ):
        yield


def swapped_in_assignments(swap: Callable[[nn.Module, str, Any], Any]) -> Any:
    """What is assigned to an attribute of a module goes through `swap`."""
    original = original_of(nn.Module, "__setattr__")
    return overridden(nn.Module, "__setattr__", lambda self, name, value: original(self, name, swap(self, name, value)))


@contextlib.contextmanager
def as_ordinary_tensors() -> Iterator[None]:
    """A sharded tensor's own methods would work on its data, where those of `Tensor` ask the modes."""
    with contextlib.ExitStack() as stack:
        for kind in (each for each in Tensor.__subclasses__() if each.__module__.startswith("apir.")):
            for name in (vars(kind).keys() & set(dir(Tensor))) - _MACHINERY:
                stack.enter_context(overridden(kind, name, original_of(Tensor, name)))
        yield


def _encoder_forward(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """With no mode, inference drops the padding by means of nested tensors, and fills its places with zeros."""
    forward, given = original_of(nn.TransformerEncoder, "forward"), src_key_padding_mask
    dense = copy.copy(self)
    vars(dense).update(use_nested_tensor=False)
    if given is None or mask is not None or not _would_nest(self, src):
        return forward(dense, src, mask, given, is_causal)
    is_padding = given.bool()
    dropped = torch.arange(src.shape[1], device=src.device) >= (~is_padding).sum(1, keepdim=True)
    used = torch.zeros_like(given, dtype=src.dtype).masked_fill(dropped, -torch.inf)
    if getattr(self, "mask_check", True):
        nests = (dropped == is_padding).all()
        dropped = dropped & nests
        used = is_padding if given.dtype == torch.bool else torch.where(nests, used, given)
    vars(dense).update(norm=None)
    hidden = forward(dense, src, None, used, is_causal).masked_fill(dropped[..., None], 0)
    return hidden if self.norm is None else self.norm(hidden)


def _would_nest(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    first = encoder.layers[0]
    if not (torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)):
        return False
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters()))
    return not (first.training or src.dim() != 3 or torch.is_autocast_enabled() or needs_grad)


def _trust_the_hint(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    return bool(is_causal)


def _apply_by_assignment(module: nn.Module, convert: Callable[..., Any], recurse: bool = True) -> nn.Module:
    """For `module.to()` inside `forward`, which mostly changes nothing. PyTorch's own way would swap the tensors."""
    for owner in module.modules() if recurse else [module]:
        for members in members_of(vars(owner))[:2]:
            for name, old in members.items():
                if old is not None and (new := convert(old)) is not old:
                    is_parameter = isinstance(old, nn.Parameter)
                    setattr(owner, name, nn.Parameter(new.detach(), old.requires_grad) if is_parameter else new)
    return module


def _no_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
    token = IN_CHECKPOINT.set(IN_CHECKPOINT.get() or (object() if torch.is_grad_enabled() else None))
    try:
        yield
    finally:
        IN_CHECKPOINT.reset(token)


def _no_reentrant_checkpoint(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    # As in PyTorch, no gradient reaches the region unless one of its arguments needs one.
    needs_grad = any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    with torch.set_grad_enabled(needs_grad and torch.is_grad_enabled()), contextlib.contextmanager(_no_checkpoint)():
        return function(*args)


class Assignments(contextlib.ExitStack):
    """Hides from other threads what a trace assigns to attributes of modules: it has no data, and will be undone."""

    def __init__(self, decoy_for: Callable[[nn.Module, str, Any], Any], modules: dict[int, str]) -> None:
        """`modules` has the ids of the model's."""
        super().__init__()
        self._decoy_for, self._modules = decoy_for, modules

    def __call__(self, module: nn.Module, name: str, value: Any) -> Any:
        """Returns what to assign."""
        with Unwatched():
            if (decoy := self._decoy_for(module, name, value)) is not value:
                return decoy
            if id(module) in self._modules and not isinstance(value, nn.Module | nn.Parameter):
                self._hide(module, name)
            return value

    def _hide(self, module: nn.Module, name: str) -> None:
        kind, buffers = type(module), members_of(vars(module))[1]
        if not isinstance(patch := vars(kind).get(name), _ThreadLocalAttribute):
            if hasattr(type(inspect.getattr_static(kind, name, None)), "__get__"):
                return
            patch = _ThreadLocalAttribute(kind, name)
            setattr(kind, name, patch)
            self.callback(patch.lift)
        patch.before.setdefault(id(module), vars(module).get(name, buffers.get(name, MISSING)))


class _ThreadLocalAttribute(ClassPatch):
    """A descriptor, which Python asks before it looks into the module."""

    def __init__(self, kind: type, name: str) -> None:
        self._kind, self._name, self._thread = kind, name, threading.get_ident()
        self.covered, self._inherited = vars(kind).get(name, MISSING), getattr(kind, name, MISSING)
        self.before: dict[int, Any] = {}
        """By the `id` of a module, what other threads find."""
        self._set_by_others: list[tuple[nn.Module, Any]] = []

    def lift(self) -> None:
        for module, value in self._set_by_others:
            vars(module)[self._name] = value
        delattr(self._kind, self._name) if self.covered is MISSING else setattr(self._kind, self._name, self.covered)

    def __get__(self, module: Any, _: Any = None) -> Any:
        value = MISSING if module is None else vars(module).get(self._name, MISSING)
        if threading.get_ident() != self._thread:
            value = self.before.get(id(module), value)
        if (value := self._inherited if value is MISSING else value) is MISSING:
            raise AttributeError(self._name)
        return value

    def __set__(self, module: Any, value: Any) -> None:
        if threading.get_ident() != self._thread and id(module) in self.before:
            self.before[id(module)] = value
            self._set_by_others.append((module, value))
        else:
            vars(module)[self._name] = value

    def __delete__(self, module: Any) -> None:
        del vars(module)[self._name]
