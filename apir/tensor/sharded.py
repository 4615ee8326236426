"""The tensor subclass, and the way between it and shards."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from apir.comm import World
from apir.comm.checksums import checksum
from apir.comm.moving import Placed, Transfer, move
from apir.comm.resharding import LocalShards, everywhere, reshard
from apir.dialect.torch_internals import OpOverload
from apir.dialect.value_checks import SKIPPING_CHECKS, restore_skipped_check
from apir.errors import Error
from apir.frontend.inner_tensors import OWN_CLASS, own_class
from apir.frontend.torch_internals import PARAMETER_MARK, unseen_writes
from apir.ir.types import TensorType
from apir.rng import has_own_generators
from apir.tensor import torch_internals
from apir.tensor.aliases import aliased
from apir.tensor.pickling import Archive, opened, pickled_form
from apir.tensor.shards import BaseShards, LocalLayout, ReplicatedSource, Shards, Strides, layout_of

Handler = Callable[[Sequence[Any], dict[str, Any]], Any]
"""Runs one op, given its positional and keyword arguments."""

_SAMPLED_ITEMS = 2**16
_last_alias: ContextVar[Callable[[], BaseShards | None]] = ContextVar("last_alias", default=lambda: None)


class ShardedTensor(Tensor):
    """A tensor whose numbers lie in shards on the ranks of a mesh.

    It has the full tensor's shape, and mixes with replicated tensors in any op. Every rank must run the same ops on it.
    """

    _shards: Shards
    __torch_function__ = torch_internals.NO_TORCH_FUNCTION

    def __new__(cls, *args: Any, **kwargs: Any) -> ShardedTensor:
        raise Error("a ShardedTensor comes from a compiled model or from apir.from_local; it cannot be built directly")

    @classmethod
    @torch_internals.hidden_from_compile
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _handler(op)(args, kwargs or {})

    @property
    def dist_type(self) -> TensorType:
        return self._shards.type

    @property
    def world(self) -> World:
        return self._shards.layout.world

    @property
    def data(self) -> Tensor:
        return torch_internals.untracked_alias(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, Tensor):
            raise TypeError(f"data has to be a tensor, but got {type(new).__name__}")
        layout = self._shards.layout
        if new.shape != self.shape:
            if (resized := self.dist_type.resized(new.shape)).is_replicated:
                raise Error(
                    f"cannot set .data of {self!r} to a tensor of shape {list(new.shape)}, which cannot be split in "
                    "that way; change shapes before apir.compile, or assign a new nn.Parameter"
                )
            layout = layout_of(layout.world, resized)
        if not (
            isinstance(new, ShardedTensor) and isinstance(new._shards, BaseShards) and new._shards.layout is layout
        ):
            new = _alias_in(layout, new)
        # Whoever noted the old count must see a write.
        version = max(version_of(self), version_of(new)) + 1
        torch_internals.copy_metadata(self, new)
        new._shards.base.is_weight |= self._shards.base.is_weight
        self._shards = new._shards
        self._shards.base.version = version

    def tolist(self) -> Any:
        return self._shards.gather("tolist").tolist()

    # `torch.tensor([x[0], x[1]])` calls these with dispatch turned off.
    def __float__(self) -> float:
        return float(self._shards.gather("reading a number"))

    def __int__(self) -> int:
        return int(self._shards.gather("reading a number"))

    def __complex__(self) -> complex:
        return complex(self._shards.gather("reading a number"))

    def __bool__(self) -> bool:
        return bool(self._shards.gather("reading a number"))

    def __index__(self) -> int:
        if self.numel() != 1 or self.is_floating_point():
            return super().__index__()  # It refuses, and argument parsers count on that being cheap.
        return self._shards.gather("reading a number").__index__()

    def numpy(self, *, force: bool = False) -> Any:
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
        if self._shards.is_ordinary:
            return self._shards.gather("numpy").numpy(force=force)
        array = self._shards.gather("numpy").numpy(force=force).copy()
        # A write to the copy would not reach the tensor.
        array.flags.writeable = False
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._shards.is_ordinary:
            return repr(self._shards.gather("repr"))
        needs_grad = ", requires_grad=True" if self.requires_grad else ""
        return f"ShardedTensor({self.dist_type}, mesh=({self.world.mesh}){needs_grad})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = pickled_form(self, self._shards).requires_grad_(self.requires_grad)
        if isinstance(self, torch.nn.Parameter):
            plain = torch.nn.Parameter(plain, self.requires_grad)
        # PyTorch pickles a subclass of `nn.Parameter` as an ordinary one.
        own = "_shards", PARAMETER_MARK, None if own_class(self) else OWN_CLASS
        vars(plain).update({k: v for k, v in vars(self).items() if k not in own})
        return plain.__reduce_ex__(protocol)

    def __copy__(self) -> Tensor:
        copied = self.detach().requires_grad_(self.requires_grad)
        vars(copied).update(vars(self))
        return copied

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise Error("only a leaf of the autograd graph can be deep-copied; copy x.detach()")
        memo[id(self)] = copied = self.detach().clone().requires_grad_(self.requires_grad)
        if not isinstance(self, torch.nn.Parameter):
            copied.grad = copy.deepcopy(self.grad, memo)
        vars(copied).update(copy.deepcopy({k: v for k, v in vars(self).items() if k != "_shards"}, memo))
        return copied


def _with_memory(name: str) -> Callable[..., Any]:
    """PyTorch's own method would hand out a null pointer, which crashes its reader or makes all tensors look alike."""

    def method(self: ShardedTensor, *args: Any, **kwargs: Any) -> Any:
        if self._shards.is_ordinary:
            return getattr(self._shards.gather(name), name)(*args, **kwargs)
        raise Error(
            f"{self!r} has no memory of its own to read, share or save; pass apir.full(x) or apir.local(x) in its "
            "place. To save a model, call torch.save or apir.full(model.state_dict()) on every rank"
        )

    return method


for _name in (
    "__dlpack__",
    "data_ptr",
    "const_data_ptr",
    "untyped_storage",
    "share_memory_",
    "apply_",
    "map_",
    "map2_",
):
    setattr(ShardedTensor, _name, _with_memory(_name))


@cache
def _handler(op: OpOverload) -> Handler:
    from apir.tensor.dispatch import handler_for  # Handlers make instances of the class that calls them.

    return handler_for(op)


def _alias_in(layout: LocalLayout, tensor: Tensor) -> ShardedTensor:
    """It keeps the tensor as its source, until nothing else refers to that."""
    # So that a loop which assigns new tensors does not keep them all in full.
    if (last := _last_alias.get()()) is not None and last.source is not None and not aliased([last]):
        # An array may lie behind it. The next call looks for that.
        is_foreign = isinstance(last.source, ReplicatedSource) and not last.source.tensor.untyped_storage().resizable()
        if not is_foreign:
            drop_source(last)
    with torch.inference_mode(False):
        alias = adopt(layout, [shard.clone() for shard in distinct_in(layout, tensor, "setting .data")], tensor)
    base = alias._shards.base
    if isinstance(tensor, ShardedTensor):
        base.source = tensor._shards if isinstance(tensor._shards, BaseShards) else copy.copy(tensor._shards)
    else:
        base.source = ReplicatedSource(layout.world, tensor)
    _last_alias.set(weakref.ref(base))
    return alias


def drop_source(base: BaseShards) -> None:
    base.read("setting .data")
    base.history, base.source = history_of(base), None
    base.version += 1  # Copies that were made of it may be stale.


def history_of(base: BaseShards) -> int:
    if isinstance(base, ReplicatedSource):
        return sample_of(base.tensor)
    return base.history if base.source is None else history_of(base.source.base)


def sample_of(replicated: Tensor) -> int:
    """A checksum of its values, or of some if it is large. None are read that a device would wait for."""
    return checksum([replicated], 1 + replicated.numel() // _SAMPLED_ITEMS) if replicated.is_cpu else 0


def _refuse_sharded_data(target: Tensor, source: Tensor) -> None:
    if isinstance(source, ShardedTensor) and not isinstance(target, ShardedTensor):
        raise Error(
            "cannot set .data of a plain tensor to a ShardedTensor; use x.data.copy_(y) or x.data = apir.full(y)"
        )


def _check_values(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """PyTorch skips its check for a subclass, and for any tensor under a mode."""
    kinds = {type(each) for each in args if isinstance(each, Tensor)}
    if ShardedTensor in kinds or (kinds == {Tensor} and has_own_generators()):
        restore_skipped_check(function, args, kwargs)


torch_internals.allow_foreach(ShardedTensor)
torch_internals.save_through(Archive, opened)
torch_internals.on_data_assignment(_refuse_sharded_data)
for _op, _function in SKIPPING_CHECKS.items():
    torch_internals.before_op(_op, partial(_check_values, _function))


@cache
def _prepare_torch_compile() -> None:
    """Not at import, since that would import Dynamo, which takes seconds."""
    torch_internals.run_uncompiled_on(ShardedTensor)


def tensor_of(shards: Shards, strides: Strides = None, offset: int | None = None) -> ShardedTensor:
    _prepare_torch_compile()
    held = shards.type
    tensor = torch_internals.make_wrapper(ShardedTensor, held.shape, held.dtype, shards.device, strides, offset)
    tensor._shards = shards
    if shards.is_ordinary:
        torch_internals.refuse_address(tensor)
    return tensor


def adopt(layout: LocalLayout, distinct: list[Tensor], like: Tensor, strides: Strides = None) -> ShardedTensor:
    """A new tensor that owns the shards, with the dtype and device of `like`."""
    return tensor_of(BaseShards(layout, layout.type(like.dtype), distinct, like.device, strides), strides)


def wrap(world: World, type: TensorType, shards: LocalShards, device: torch.device | str) -> Tensor:
    """A replicated tensor if the type is replicated, or else a contiguous `ShardedTensor` that owns the shards."""
    if type.is_replicated:
        return next(iter(shards.values()))
    if type.partials:
        raise Error(f"a tensor cannot be partial; reduce {type} first")
    layout = layout_of(world, type)
    return tensor_of(BaseShards(layout, type, layout.distinct(shards), torch.device(device)))


def type_of(tensor: Tensor) -> TensorType:
    return tensor._shards.type if isinstance(tensor, ShardedTensor) else TensorType.of(tensor.dtype, tensor.shape)


def first_sharded(args: Sequence[Any], kwargs: dict[str, Any]) -> ShardedTensor:
    """The first sharded tensor among an op's arguments."""
    if args and type(first := args[0]) is ShardedTensor:
        return first
    items = (item for arg in (*args, *kwargs.values()) for item in (arg if isinstance(arg, list | tuple) else [arg]))
    return next(item for item in items if isinstance(item, ShardedTensor))


def is_on_another_mesh(world: World, tensor: Tensor) -> bool:
    if not isinstance(tensor, ShardedTensor) or (own := tensor._shards.layout.world) is world:
        return False
    return own.mesh != world.mesh or own.is_embedded != world.is_embedded


def check_mesh(world: World, tensor: ShardedTensor) -> None:
    if is_on_another_mesh(world, tensor):
        raise Error(
            f"{tensor!r} cannot be used on another mesh ({world.mesh}); copy_ it to a tensor of that mesh, or pass "
            "apir.full(x) in its place"
        )


def source_for(target: Tensor, source: Tensor) -> Tensor:
    """What `target.copy_(source)` reads: the source, which is first moved to the target's mesh if need be."""
    if not isinstance(target, ShardedTensor) or not is_on_another_mesh(target.world, source):
        return source
    assert isinstance(source, ShardedTensor)
    what, layout, held = "copying to another mesh", target._shards.layout, source._shards
    if held.is_ordinary or held.type.shape != target.shape or source.world.is_embedded != layout.world.is_embedded:
        return held.gather(what)
    outs = layout.blank_shards(target.dtype, target.device)
    transfer = Transfer(*held.placed(what), Placed(layout.world, target.dist_type), outs)
    move([transfer], held.device, what, history_of(held.base))
    return adopt(layout, list(outs.values()), target)


def shards_in(world: World, tensor: Tensor, type: TensorType, what: str = "moving a tensor") -> LocalShards:
    """A replicated or sharded tensor's shards in the wanted type. They may share its memory."""
    if isinstance(tensor, ShardedTensor):
        if not tensor._shards.is_ordinary:
            check_mesh(world, tensor)
            return tensor._shards.resharded(type, what)
        tensor = tensor._shards.gather(what)
    # A subclass may have methods of its own.
    is_plain = not tensor.requires_grad and tensor.__class__ in (Tensor, torch.nn.Parameter)
    shards = everywhere(world, tensor if is_plain else tensor.detach())
    return shards if type.is_replicated else reshard(world, shards, type.replicated, type, tensor.device, what)


def distinct_in(layout: LocalLayout, tensor: Tensor, what: str) -> list[Tensor]:
    if isinstance(tensor, ShardedTensor) and tensor._shards.layout is layout:
        return tensor._shards.read(what)
    return layout.distinct(shards_in(layout.world, tensor, layout.type(tensor.dtype), what))


def version_of(tensor: Tensor) -> int:
    """A number that changes with every write to the tensor or an alias of it."""
    if isinstance(tensor, ShardedTensor):
        held = tensor._shards
        return torch_internals.write_count(tensor) if held.is_ordinary else held.base.version
    return torch_internals.write_count(tensor) + unseen_writes(tensor)
