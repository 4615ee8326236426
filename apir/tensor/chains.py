"""Chains of matmuls, as in Muon's orthogonalization, each computed by one rank while the others compute theirs.

A matmul starts a chain. It is put off, and so is every op that depends on it; their results are tensors without
memory. When values are needed, each chain gets an owner, and the ops run in phases. In an even phase the owners
receive what their chains read, and compute. In an odd one all ranks write to the tensors that were there before, such
as the parameters, each with its shard of the owners' results.
"""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from apir.comm import World
from apir.comm.checksums import checksum
from apir.comm.moving import Placed, Transfer, move
from apir.containers import tree_flatten, tree_leaves, tree_unflatten
from apir.dialect.aten import aten_op
from apir.dialect.torch_internals import OpOverload
from apir.dialect.value_checks import may_check
from apir.ir.traits import Trait
from apir.ir.types import DTYPE_NAMES, TensorType
from apir.tensor import torch_internals
from apir.tensor.gathered import written_names
from apir.tensor.history import NUMBERS, digest
from apir.tensor.sharded import ShardedTensor, history_of, is_on_another_mesh, wrap
from apir.tensor.shards import ReplicatedSource, Shards, layout_of

LONG_CHAIN = 4
"""Matmuls. Fewer do not pay for sending their results."""
CHAINS_PER_RANK, MOST_BYTES = 4, 2**28
"""Once there are so many, and their first operands take so much, they run before another starts."""
_WHAT = "dividing an optimizer's matmuls"
_BACKENDS: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


@dataclass(eq=False)
class _Chain:
    matmuls: int = 0
    work: int = 0
    sharded: TensorType | None = None
    """Of the first sharded tensor that it reads."""
    owner: int | None = None
    """None if every rank computes it."""
    joined: _Chain | None = None

    @property
    def root(self) -> _Chain:
        return self if self.joined is None else self.joined.root


@dataclass(eq=False)
class _Buffer:
    """The memory of a result, which only the owner gets."""

    chain: _Chain
    phase: int
    """The last that uses it."""
    storage: torch.UntypedStorage | None = None


class _Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def blank(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@dataclass(frozen=True)
class _Result:
    """A result, or a view of one."""

    buffer: _Buffer
    geometry: _Geometry
    offset: int

    def tensor(self) -> Tensor:
        storage, (shape, strides, dtype) = self.buffer.storage, self.geometry
        assert storage is not None
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, self.offset, shape, strides)


_Made = tuple[weakref.ref[torch.UntypedStorage], _Result]
"""The storage that the optimizer gets for a buffer, and all of the buffer's bytes."""
_Kept = tuple[torch.UntypedStorage | None, _Result]


class _Call(NamedTuple):
    op: OpOverload
    leaves: list[Any]
    structure: Any
    chain: _Chain | None
    """None in an odd phase."""
    results: list[_Result | None]
    target: TensorType | None
    """Of the one tensor that it writes to in an odd phase."""
    precisions: list[str]
    """Of float32 matmuls, as they were when it was put off."""

    def run(self, leaves: list[Any]) -> list[Tensor]:
        args, kwargs = tree_unflatten(leaves, self.structure)
        with _at_precisions(self.precisions):
            return tree_leaves(self.op(*args, **kwargs))


class Chains:
    """The ops of one step."""

    def __init__(self, world: World, device: torch.device, trusts_replicas: bool) -> None:
        """Unless it `trusts_replicas`, a chain that reads no sharded tensor runs on every rank."""
        self._world, self._device, self._trusts_replicas = world, device, trusts_replicas
        self._backend: Any = torch.get_device_module(device)
        self._stream = self._backend.current_stream(device)
        self.has_long_chain = False
        self.checksum = 0
        """Of what the long chains have read that were not trusted."""
        self._loads, self._history = Counter[int](), 0
        self._has_diverged = False
        """Whether the ranks have put off different ops, as when one reads a value to log it."""
        self._forget()

    def _forget(self) -> None:
        self._phases: dict[int, deque[_Call]] = {}
        self._chains: list[_Chain] = []
        self._bytes = 0
        self._made: list[_Made] = []
        self._last_read: dict[Hashable, int] = {}
        self._last_written: dict[Hashable, int] = {}
        """The phases, by the memory of the tensors that were there before."""

    def call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the op, now or later."""
        work = _work(op, args)
        # In inference mode an op that looks like a view may copy.
        if torch.is_inference_mode_enabled() or self._is_on_another_stream():
            self.run()
            return op(*args, **kwargs)
        if op is torch.ops.aten._unsafe_view.default and self._phases:
            op = torch.ops.aten.view.default
        if op.is_view or op.namespace in ("prim", "profiler") or not (work or self._phases):
            return op(*args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        named = aten_op(op).schema.named(args, kwargs)
        written = [x for x in tree_leaves([named.get(name) for name in written_names(op)]) if isinstance(x, Tensor)]
        if self._is_supported(op, tensors):
            must_wait = any(_buffer_of(x) or _memory_of(x) in self._last_written for x in tensors)
            if not (must_wait or any(_memory_of(x) in self._last_read for x in written)):
                if not work or written:
                    return op(*args, **kwargs)
                if self._bytes > MOST_BYTES and len(self._chains) >= CHAINS_PER_RANK * self._world.mesh.size:
                    self.run()
            if (results := self._put_off(op, leaves, structure, written, work)) is not NotImplemented:
                return results
        self.run()
        return op(*args, **kwargs)

    def _is_on_another_stream(self) -> bool:
        return self._backend.current_stream(self._device) != self._stream

    def _is_supported(self, op: OpOverload, tensors: list[Tensor]) -> bool:
        return op.namespace == "aten" and all(
            (type(x) in (Tensor, torch.nn.Parameter) or (type(x) is ShardedTensor and not x._shards.is_ordinary))
            and x.layout is torch.strided
            and not is_on_another_mesh(self._world, x)
            for x in tensors
        )

    def _put_off(self, op: OpOverload, leaves: list[Any], structure: Any, written: list[Tensor], work: int) -> Any:
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        is_here = all(x.device == self._device or (not x.dim() and type(x) is Tensor and x.is_cpu) for x in tensors)
        is_here &= all(leaf == self._device for leaf in leaves if isinstance(leaf, torch.device))
        is_real = all(x.dtype in DTYPE_NAMES and not x.is_complex() and not x.is_neg() for x in tensors)
        if not (is_here and is_real and any(x.device == self._device for x in tensors)):
            return NotImplemented
        if (inferred := _infer(op, tuple(_signature(op, leaf) for leaf in leaves), structure)) is None:
            return NotImplemented
        returned, shape = inferred
        buffers, outer = list(filter(None, map(_buffer_of, tensors))), [x for x in written if not _buffer_of(x)]
        chains = list(dict.fromkeys(buffer.chain.root for buffer in buffers))
        if outer and (len(outer) < len(written) or not all(type(each) is int for each in returned)):
            return NotImplemented
        if not outer and sum(chain.matmuls >= LONG_CHAIN for chain in chains) > 1:
            return NotImplemented  # One rank would get them all.

        read, changed = [_memory_of(x) for x in tensors if not _buffer_of(x)], list(map(_memory_of, outer))
        phase = max(
            0,
            *(buffer.phase for buffer in buffers),
            *(self._last_written.get(memory, 0) for memory in read),
            *(self._last_read.get(memory, 0) for memory in changed),
        )
        phase += phase % 2 != bool(outer)
        self._last_read.update((memory, max(phase, self._last_read.get(memory, 0))) for memory in read)
        self._last_written.update(dict.fromkeys(changed, phase))
        for buffer in buffers:
            buffer.phase = phase

        chain = None if outer else self._joined(chains, tensors, work)
        outputs = [leaves[each] if type(each) is int else self._new(each, chain, phase) for each in returned]
        results = [None if type(each) is int else _result_for(x) for each, x in zip(returned, outputs)]
        target = outer[0].dist_type if len(outer) == 1 and isinstance(outer[0], ShardedTensor) else None
        operands = [_result_for(x) if isinstance(x, Tensor) and _buffer_of(x) else x for x in leaves]
        precisions = [backend.fp32_precision for backend in _BACKENDS]
        call = _Call(op, operands, structure, chain, results, target, precisions)
        self._phases.setdefault(phase, deque()).append(call)
        return None if shape is None else tree_unflatten(outputs, shape)

    def _joined(self, chains: list[_Chain], tensors: list[Tensor], work: int) -> _Chain:
        if not chains:
            self._chains.append(_Chain())
            self._bytes += tensors[-1].nbytes
        chain, *others = chains or self._chains[-1:]
        for other in others:
            other.joined, chain.sharded = chain, chain.sharded or other.sharded
            chain.matmuls, chain.work = chain.matmuls + other.matmuls, chain.work + other.work
        chain.matmuls, chain.work = chain.matmuls + bool(work), chain.work + work
        chain.sharded = chain.sharded or next((x.dist_type for x in tensors if isinstance(x, ShardedTensor)), None)
        self.has_long_chain |= chain.matmuls >= LONG_CHAIN
        return chain

    def _new(self, geometry: Any, chain: Any, phase: int) -> Tensor:
        storage = (tensor := geometry.blank(self._device)).untyped_storage()
        vars(storage)["buffer"] = buffer = _Buffer(chain, phase)
        torch_internals.withhold_memory(tensor)
        self._made.append((weakref.ref(storage), _Result(buffer, _Geometry((storage.nbytes(),), (1,), torch.uint8), 0)))
        return tensor

    def run(self, is_last: bool = False) -> None:
        """All that has been put off. At the end of a step, another rank may have some though this one has none."""
        if not (self._phases or is_last):
            return
        phases, chains, made = self._phases, self._chains, self._made
        self._forget()
        kept = self._kept(made, [call for calls in phases.values() for call in calls], is_last)
        made.clear()
        self._assign(chains)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False), self._backend.stream(self._stream):
            for phase in sorted(phases):
                (self._write if phase % 2 else self._compute)(phases[phase])
            self._hand_out(kept)
        if self._is_on_another_stream():
            # The optimizer has made its streams wait for what was queued then, and these ops were not.
            self._backend.synchronize(self._device)

    def _kept(self, made: list[_Made], calls: list[_Call], is_last: bool) -> list[_Kept]:
        """The buffers that the optimizer still holds on any rank. One that only garbage holds may be gone on some.

        Ranks that turn out to have other calls compute for themselves what they can, for the rest of the step.
        """
        storages = [reference() for reference, _ in made]
        places = [place for place, storage in enumerate(storages) if storage is not None]
        may_send = self._trusts_replicas or any(call.chain and call.chain.root.sharded for call in calls)
        if may_send and not self._has_diverged:
            ops = digest([is_last, [call.op.__name__ for call in calls], [whole.geometry.shape for _, whole in made]])
            if self._world.handshake(_WHAT, fingerprint=digest([ops, places])).differing:
                told = self._world.gather_objects((ops, places), _WHAT)
                if all(theirs == ops for theirs, _ in told):
                    places = sorted({place for _, theirs in told for place in theirs})
                else:
                    self._has_diverged, self._trusts_replicas = True, False
        return [(storages[place], made[place][1]) for place in places]

    def _assign(self, chains: list[_Chain]) -> None:
        """The longest first, each to the rank with the least work among the stages that have its data."""
        mesh = self._world.mesh
        for chain in sorted((each for each in chains if each.joined is None), key=lambda each: -each.work):
            if (held := chain.sharded) or (self._trusts_replicas and chain.matmuls >= LONG_CHAIN):
                ranks = (rank for rank in range(mesh.size) if not held or held.is_held_at(mesh.coordinates(rank)))
                chain.owner = min(ranks, key=self._loads.__getitem__)
                self._loads[chain.owner] += chain.work

    def _compute(self, calls: deque[_Call]) -> None:
        transfers: dict[tuple[Any, Shards], Transfer] = {}
        for call in calls:
            owner = _owner_of(call)
            for held in (_moved_for(x) for x in call.leaves if isinstance(x, ShardedTensor)):
                if (owner, held) not in transfers:
                    outs = {owner: held.blank_like(self._device)} if owner in self._world.ranks else {}
                    target = Placed(self._world, held.type.replicated, (owner,))
                    transfers[owner, held] = Transfer(*held.placed(_WHAT), target, outs)
        notes: list[Any] = [history_of(held.base) for _, held in transfers]
        notes += [x for call in calls if _owner_of(call) is not None for x in call.leaves if type(x) in NUMBERS]
        self._history = digest(notes)
        move(list(transfers.values()), self._device, _WHAT, self._history)

        def operand(leaf: Any, owner: int) -> Any:
            if not isinstance(leaf, ShardedTensor):
                return leaf.tensor() if isinstance(leaf, _Result) else leaf
            full_tensor = transfers[owner, (held := _moved_for(leaf))].outs[owner]
            return full_tensor if held is leaf._shards else leaf._shards.view_of(full_tensor)

        while calls:  # A buffer is freed with the last call that uses it.
            if (owner := _owner_of(call := calls.popleft())) not in (None, *self._world.ranks):
                continue
            if owner is None and call.chain and call.chain.root.matmuls >= LONG_CHAIN and not self._world.is_embedded:
                self.checksum = digest([self.checksum, checksum(x for x in call.leaves if isinstance(x, Tensor))])
            for result, values in zip(call.results, call.run([operand(leaf, owner) for leaf in call.leaves])):
                if result is not None:
                    is_alike = (_geometry_of(values), values.storage_offset()) == (result.geometry, 0)
                    values = values if is_alike else result.geometry.blank(self._device).copy_(values)
                    result.buffer.storage = values.untyped_storage()

    def _write(self, calls: deque[_Call]) -> None:
        wanted = [(x, _type_for(x, call.target)) for call in calls for x in call.leaves if isinstance(x, _Result)]
        sent = iter(self._sent(wanted))
        for call in calls:
            call.run([next(sent) if isinstance(leaf, _Result) else leaf for leaf in call.leaves])
        calls.clear()

    def _hand_out(self, kept: list[_Kept]) -> None:
        """The results that the optimizer still holds become ordinary tensors."""
        for (storage, _), values in zip(kept, self._sent([(whole, _type_for(whole, None)) for _, whole in kept])):
            if storage is not None:
                del vars(storage)["buffer"]
                torch_internals.swap_memory(storage, values.clone().untyped_storage())

    def _sent(self, wanted: list[tuple[_Result, TensorType]]) -> list[Tensor]:
        """Each result from its owner, in the given layout."""
        world, transfers, tensors = self._world, [], []
        for result, type in wanted:
            if (owner := result.buffer.chain.root.owner) is None:
                tensors.append(result.tensor())
                continue
            layout, shards = layout_of(world, type), {owner: result.tensor()} if owner in world.ranks else {}
            outs = layout.blank_shards(type.dtype, self._device)
            transfers.append(Transfer(Placed(world, type.replicated, (owner,)), shards, Placed(world, type), outs))
            tensors.append(wrap(world, type, layout.spread(list(outs.values())), self._device))
        move(transfers, self._device, _WHAT, self._history)
        return tensors


@contextmanager
def _at_precisions(precisions: list[str]) -> Iterator[None]:
    changed = [(x, x.fp32_precision, wanted) for x, wanted in zip(_BACKENDS, precisions) if x.fp32_precision != wanted]
    for backend, _, wanted in changed:
        backend.fp32_precision = wanted
    try:
        yield
    finally:
        for backend, before, _ in changed:
            backend.fp32_precision = before


def _work(op: OpOverload, args: Sequence[Any]) -> int:
    """0 unless it multiplies matrices. A product with a vector is cheaper than sending its operands."""
    if op.namespace != "aten" or Trait.MATMUL not in aten_op(op).traits:
        return 0
    left, right = args[-2:]
    is_vector = min(left.dim(), right.dim()) < 2 or min(*left.shape[-2:], right.shape[-1]) < 2
    return 0 if is_vector else left.numel() * right.shape[-1]


def _owner_of(call: _Call) -> Any:
    return call.chain and call.chain.root.owner


def _buffer_of(tensor: Tensor) -> _Buffer | None:
    return None if isinstance(tensor, ShardedTensor) else vars(tensor.untyped_storage()).get("buffer")


def _geometry_of(tensor: Tensor) -> _Geometry:
    return _Geometry(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _result_for(tensor: Tensor) -> _Result:
    return _Result(vars(tensor.untyped_storage())["buffer"], _geometry_of(tensor), int(tensor.storage_offset()))


def _type_for(result: _Result, target: TensorType | None) -> TensorType:
    own = TensorType.of(result.geometry.dtype, result.geometry.shape)
    return own.with_dims(target.dims).on(target.stages) if target and target.shape == own.shape else own


def _moved_for(tensor: ShardedTensor) -> Shards:
    """A matrix and its transpose travel once."""
    held = tensor._shards
    return held.base if held.base.type.numel == held.type.numel and held.base.strides is None else held


def _memory_of(tensor: Tensor) -> Hashable:
    """Equal for all aliases."""
    if not isinstance(tensor, ShardedTensor):
        return torch_internals.storage_of(tensor)
    base = tensor._shards.base
    while base.source is not None:
        base = base.source.base
    return _memory_of(base.tensor) if isinstance(base, ReplicatedSource) else base


def _signature(op: OpOverload, leaf: Any) -> tuple[Any, ...]:
    """What decides the shapes and dtypes of results. A learning rate does not, and changes at every step."""
    if isinstance(leaf, Tensor):
        return _geometry_of(leaf)
    if type(leaf) is float and (torch.Tag.pointwise in op.tags or op.__name__.startswith("_foreach_")):
        return float, 1.0
    return type(leaf), torch.device("meta") if type(leaf) is torch.device else leaf


@lru_cache(maxsize=2**12)
def _infer(op: OpOverload, signatures: tuple[Any, ...], structure: Any) -> tuple[list[Any], Any] | None:
    """Each result's geometry, or its place among the arguments, and their container. None if the op must run now."""
    if any(tag in op.tags for tag in (torch.Tag.nondeterministic_seeded, torch.Tag.inplace_view)):
        return None
    if may_check(op) and torch.Tag.pointwise not in op.tags:
        return None  # The optimizer may catch its error, as around a decomposition.
    leaves = [each.blank("meta") if type(each) is _Geometry else each[1] for each in signatures]
    args, kwargs = tree_unflatten(leaves, structure)
    try:
        with torch_internals.profiled(False):
            returned = op(*args, **kwargs)
    except Exception:
        return None
    outputs, shape = ([], None) if returned is None else tree_flatten(returned)
    tensors = {id(x): place for place, x in enumerate(leaves) if isinstance(x, Tensor)}
    is_resized = any(_geometry_of(leaves[place]) != signatures[place] for place in tensors.values())
    if is_resized or not all(isinstance(x, Tensor) and x.numel() and x.dtype in DTYPE_NAMES for x in outputs):
        return None
    if not outputs and not written_names(op):
        return None  # It is there to raise.
    return [tensors.get(id(x), _geometry_of(x)) for x in outputs], shape
