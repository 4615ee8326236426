"""Tensors that log the ops on them, and hold no data.

They have their real device, so a constructor takes the path that it always takes. A random op does run, on scratch
memory, so that its generator advances as always. Its result is dropped, and drawn again when it is needed.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from apir.containers import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from apir.dialect.torch_internals import OpOverload
from apir.errors import Error
from apir.frontend.torch_internals import PARAMETER_MARK, base_of
from apir.materialize.op_log import Memory, Step, Storages, View, contents_of, plain_ops, replay
from apir.materialize.torch_internals import modes_enabled, written_by
from apir.rng import default_generator
from apir.tensor import torch_internals

MADE: ContextVar[WeakSet[Memory] | None] = ContextVar("made", default=None)
"""Inside a block of `apir.deferred_init`, its memories."""
_LAZY_VIEWS = {torch.ops.aten._conj.default: torch.conj_physical, torch.ops.aten._neg_view.default: torch.neg}
"""A `View` has no place for the flag that they set, so they are copies."""


class RecordedTensor(Tensor):
    _view: View
    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    @classmethod
    @torch_internals.hidden_from_compile
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op in _LAZY_VIEWS:
            return _LAZY_VIEWS[op](*args)
        if torch.is_inference_mode_enabled() and (composite := torch_internals.composite_kernel(op)):
            return composite(*args, **kwargs or {})  # Such as `reshape`, which may be a view or a copy.
        with plain_ops():
            return RecordedCall(op, args, kwargs or {}).result()

    @property
    def data(self) -> Tensor:
        return torch_internals.untracked_alias(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        if isinstance(new, RecordedTensor):
            torch_internals.copy_metadata(self, new)
            _attach(self, new._view)
        else:
            become(self, new.data)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"RecordedTensor(size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise Error("only a leaf of the autograd graph can be deep-copied; copy x.detach()")
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        memo[id(self)] = copied = nn.Parameter(copied, self.requires_grad) if isinstance(self, nn.Parameter) else copied
        attributes = {name: value for name, value in vars(self).items() if name not in ("_view", PARAMETER_MARK)}
        vars(copied).update(copy.deepcopy(attributes, memo))
        return copied


def _reading(name: str) -> Callable[..., Any]:
    def method(self: RecordedTensor, *args: Any) -> Any:
        with modes_enabled(), plain_ops():
            return getattr(_ordinary(self), name)(*args)

    return method


def _needing_memory(name: str) -> Callable[..., Any]:
    def method(self: RecordedTensor, *args: Any, **kwargs: Any) -> Any:
        realize(_view_of(self).memory)
        return getattr(self, name)(*args, **kwargs)

    return method


for _name in ("tolist", "__float__", "__int__", "__bool__", "__index__", "__complex__", "__format__"):
    setattr(RecordedTensor, _name, _reading(_name))
for _name in ("numpy", "data_ptr", "untyped_storage", "share_memory_", "apply_", "__dlpack__", "__reduce_ex__"):
    setattr(RecordedTensor, _name, _needing_memory(_name))


def _view_of(tensor: RecordedTensor) -> View:
    if tensor._view.memory.is_handed_over:
        raise Error(
            "this tensor shared the memory of a parameter from apir.deferred_init, and does not follow it onto the "
            "mesh; take it again after the model's first call"
        )
    return tensor._view


def _attach(tensor: RecordedTensor, view: View) -> RecordedTensor:
    if "_view" in vars(tensor):
        tensor._view.memory.tensors.pop(id(tensor), None)
    tensor._view, view.memory.tensors[id(tensor)] = view, tensor
    return tensor


def _tensor_of(view: View) -> RecordedTensor:
    geometry = view.shape, view.dtype, view.memory.device, view.stride, view.offset
    torch_internals.refuse_address(tensor := torch_internals.make_wrapper(RecordedTensor, *geometry))
    return _attach(tensor, view)


def become(tensor: RecordedTensor, new: Tensor) -> None:
    """The object stays the same, with its attributes, hooks and gradient, and is an ordinary tensor from now on."""
    gradient, view = tensor.grad if tensor.is_leaf else None, vars(tensor).pop("_view")
    view.memory.tensors.pop(id(tensor), None)
    if vars(tensor).pop(PARAMETER_MARK, False):
        new = nn.Parameter(new, tensor.requires_grad)
    elif tensor.is_leaf:
        new.requires_grad_(tensor.requires_grad)
    vars(tensor).update(vars(new))
    torch_internals.swap_contents(tensor, new)
    vars(new)["_view"] = view  # An autograd graph may still have what it was.
    tensor.grad = gradient
    torch_internals.renew_hooks(tensor)


def realize(memory: Memory) -> None:
    """Give it its data for good, and make its tensors ordinary ones."""
    tensors: list[Any] = list(memory.tensors.values())
    bases = {id(each): base_of(each) for each in tensors if not each.is_leaf and id(base_of(each)) in memory.tensors}
    with plain_ops():
        for each in sorted(tensors, key=lambda each: id(each) in bases):
            view, base = each._view, bases.get(id(each))
            alias = view.on(memory.keep())
            with torch.enable_grad():
                # A view goes on passing its gradient to its base.
                new = alias if base is None else base.as_strided(view.shape, view.stride, view.offset)
                become(each, new)


class RecordedCall:
    """One op on recorded tensors, or one that makes a tensor inside the block."""

    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._op, self._given = op, (args, kwargs)
        self._tensors = [each for each in tree_leaves(self._given) if isinstance(each, Tensor)]
        self._recorded = [each for each in self._tensors if isinstance(each, RecordedTensor)]
        written = [args[index] if index < len(args) else kwargs.get(name) for index, name in written_by(op).items()]
        self._written = [each for each in tree_leaves(written) if isinstance(each, Tensor)]
        is_view = op.is_view or torch.Tag.inplace_view in op.tags
        self._is_view = is_view and isinstance(args[0], RecordedTensor)
        self._device = torch.device(kwargs.get("device") or self._recorded[0].device)
        self._generator = None
        if torch.Tag.nondeterministic_seeded in op.tags and self._device.type != "meta":
            own = (each for each in tree_leaves(self._given) if isinstance(each, torch.Generator))
            self._generator = next(own, None) or default_generator(self._device)

    def result(self) -> Any:
        if self._is_view or self._device.type == "meta":
            return self._wrapped(*self._on_meta())
        if self._needs_data():
            for memory in (_view_of(each).memory for each in self._recorded):
                memory.keep()
        if not all(map(_is_logged, self._written)) or (self._tensors and not any(map(_is_logged, self._tensors))):
            return self._wrapped(*self._for_real())
        before = self._generator and self._generator.clone_state()
        sample, storages = self._sample()
        if self._written or any(map(_is_worth_logging, tree_leaves(sample))):
            # An ordinary operand may change before the replay.
            step = self._step(lambda each: _view_of(each) if _is_logged(each) else _ordinary(each).clone())
            step.generator = before
            for each in self._written:
                each._view.memory.last_write = step  # type: ignore[attr-defined]
            return self._wrapped(sample, storages, step)
        is_on_meta = any(isinstance(each, Tensor) and each.is_meta for each in tree_leaves(sample))
        return self._wrapped(*self._for_real() if is_on_meta else (sample, storages))

    def _needs_data(self) -> bool:
        """For good. After the block, what meets ordinary tensors is in use, and its log would grow without end."""
        others = [each for each in self._tensors if not _is_logged(each)]
        if self._op.namespace != "aten" or len(set(map(_is_logged, self._written))) > 1:
            return True
        is_in_use = MADE.get() is None and any(each.numel() > 1 for each in others)
        return is_in_use or any(type(each) not in (Tensor, nn.Parameter, RecordedTensor) for each in others)

    def _step(self, operand: Callable[[Any], Any]) -> Step:
        return Step(self._op, *tree_map_only(Tensor, operand, self._given))

    def _sample(self) -> tuple[Any, Storages]:
        if self._generator is None:
            # If the data decide the result's shape, or the call is a mistake, the real kernel will show that.
            with contextlib.suppress(RuntimeError):
                return self._on_meta()
        return self._for_real()

    def _on_meta(self) -> tuple[Any, Storages]:
        step = self._step(lambda each: _view_of(each) if isinstance(each, RecordedTensor) else each.to("meta"))
        step.kwargs |= {"device": torch.device("meta")} if "device" in step.kwargs else {}
        storages = {each: each.on_meta for each in step.memories}
        return step.call(storages, None), storages

    def _for_real(self) -> tuple[Any, Storages]:
        step = self._step(lambda each: _view_of(each) if isinstance(each, RecordedTensor) else each)
        kept = {each: each.storage for each in step.memories if each.storage is not None}
        storages = replay(step.needs, step.memories) | kept
        return step.call(storages, self._generator), storages

    def _wrapped(self, result: Any, storages: Storages, step: Step | None = None) -> Any:
        """With recorded tensors for views of the operands, and given a step, for the new tensors too."""
        leaves, structure = tree_flatten(result)
        memories = {id(storage): memory for memory, storage in storages.items()}
        for index, leaf in enumerate(leaves):
            if type(leaf) is not Tensor or leaf.layout is not torch.strided:
                continue
            if (memory := memories.get(id(leaf.untyped_storage()))) is not None:
                leaves[index] = self._alias(View.of(leaf, memory), leaf)
            elif step is not None:
                memory = Memory(leaf.untyped_storage().nbytes(), _with_index(self._device))
                memory.last_write, step.results[index] = step, View.of(leaf, memory)
                leaves[index] = _tensor_of(step.results[index])
                if (made := MADE.get()) is not None:
                    made.add(memory)
        return tree_unflatten(leaves, structure)

    def _alias(self, view: View, sample: Tensor) -> Tensor:
        written: list[Any] = [each for each in self._written if isinstance(each, RecordedTensor)]
        target = next((each for each in written if self._is_view or each._view.memory is view.memory), None)
        if target is None:
            return _tensor_of(view)
        if target._view != view:
            torch_internals.copy_geometry(_attach(target, view), sample)
        return target


def _is_logged(tensor: Tensor) -> bool:
    return isinstance(tensor, RecordedTensor) and _view_of(tensor).memory.storage is None


def _ordinary(tensor: Tensor) -> Tensor:
    return _view_of(tensor).on(contents_of(tensor._view.memory)) if isinstance(tensor, RecordedTensor) else tensor


def _is_worth_logging(result: Any) -> bool:
    """One number is computed at once, so that what depends on it, such as a norm, does not need all its operands."""
    return isinstance(result, Tensor) and result.numel() > 1 and result.layout is torch.strided


def _with_index(device: torch.device) -> torch.device:
    return torch.empty(0, device=device).device


def with_data(tensor: Any) -> Any:
    if isinstance(tensor, RecordedTensor):
        realize(_view_of(tensor).memory)
    return tensor


def _refuse_recorded_data(target: Tensor, source: Tensor) -> None:
    """After the block. PyTorch would leave the target without memory."""
    if isinstance(source, RecordedTensor) and not isinstance(target, RecordedTensor):
        raise Error(
            "cannot set .data of an ordinary tensor to one from apir.deferred_init; do that inside the block, or use "
            "x.data.copy_(y)"
        )


torch_internals.on_data_assignment(_refuse_recorded_data)
