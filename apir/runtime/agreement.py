"""The exchange that starts each call: ranks make sure that they do the same thing, and agree on its random numbers.

Checksums find cheaply that replicas may have drifted apart. Only then are the tensors compared in full.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from functools import lru_cache, reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from apir.accelerators import is_accelerator
from apir.comm import Steps, World
from apir.comm.checksums import checksum, checksum_on_device
from apir.comm.collectives import broadcast_all
from apir.comm.handshake import user_line
from apir.comm.resharding import describe_drift
from apir.errors import Error
from apir.frontend.inner_tensors import flat_parameters, flat_state
from apir.frontend.torch_internals import members_of
from apir.ir.mesh import STAGE_AXIS, Mesh
from apir.ir.types import TensorType
from apir.rng import default_generator
from apir.runtime.entry import EntryPoint
from apir.tensor import ShardedTensor, full, shards_in, type_of, version_of
from apir.tensor.sharded import history_of, sample_of
from apir.tensor.shards import BaseShards, LocalLayout
from apir.tensor.torch_internals import storage_and_users

BYTES_READ = 2**17
"""Of a model's state at each call, or as many as cover all of it in `LONGEST_PERIOD` calls."""
LONGEST_PERIOD = 256
ROUNDING_STEPS = 4
"""Replicas that are no further apart than this have only rounded otherwise, as kernels with atomic sums do."""
GRADIENT_SPREAD = 0.01
"""On an accelerator, the norms of the gradients that the ranks pass to backward may differ by this share."""
_SAME_INPUTS = (
    "Every rank must pass the same global batch. If each loads its own samples (a DistributedSampler), wrap them in "
    "apir.from_local(batch, mesh); if the batch is random, give every rank the same seed, and draw nothing on one rank "
    "alone"
)
_SAME_LOSS = "Every rank must compute it with the same numbers and replicated tensors, such as labels and weights"


class Agreement:
    """One model's exchanges. They compare the inputs in full, and of its state what is cheap to compare."""

    def __init__(self, model: nn.Module) -> None:
        self.__setstate__({"model": model})
        self._note_new(set(map(id, flat_state(model).values())))
        self._replaced()
        self._arrays.may_have_written(list(flat_parameters(model).values()))

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self._model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model: nn.Module = state["model"]
        self._known: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()
        """The names of each module's tensors that have been equal on all ranks."""
        self._parameters: list[int] = []
        self._versions: dict[int, int] = {}
        """By id, the tensors' counts of writes when they were last compared in full."""
        self._compared: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        """Those besides the parameters that the modules had then."""
        self._arrays = Arrays()
        self._calls = 0
        self._is_suspect = False
        """Whether the devices have found a difference in the state since it was last compared in full."""
        self._confirm: Callable[[], None] | None = None
        self._seed, self._repeats_seed = 0, False

    def begin(
        self,
        program: EntryPoint,
        tensors: Sequence[Tensor],
        input_count: int,
        what: str,
        identity: str,
        is_exact: bool,
        note: bytes = b"",
    ) -> tuple[Tensor | None, bytes]:
        """Returns the program's `random` argument, if it has one: rank 0's seed, or the state of its generator.

        With it comes rank 0's `note`, of at most 16 bytes. `tensors` are the program's leading arguments.
        """
        world, device, draws = program.executable.world, program.executable.device, program.random is not None
        seed = ((self._repeats_seed and self._seed) or _new_seed()) if draws and not is_exact else 0
        self._seed, self._repeats_seed = seed, False
        if not world.is_embedded:
            split = len(tensors) - input_count
            parameters = [id(tensors[index]) for index in program.parameters]
            may_be_new, self._parameters = not program.calls or parameters != self._parameters, parameters
            names = (arg.attrs["name"] for arg in program.module.entry.args)
            call = _Compared(world, device, what, program.digest, tensors[split:], tensors[:split], names)
            payload = self._exchange(call, identity, seed.to_bytes(8) + note, may_be_new)
            seed, note = int.from_bytes(payload[:8]), payload[8:]
        program.calls += 1
        if not draws:
            return None, note
        if not is_exact:
            return torch.tensor(seed, device="cpu"), note
        state = default_generator(device).get_state()
        world.broadcast([state], what)
        return state, note

    def repeat_seed(self) -> None:
        """For the run that replaces a dropped one. New draws would favour the branch that was tried first."""
        self._repeats_seed = True

    def confirm(self) -> None:
        """Compare what a device has summed. Its work on the call is queued by now, so it does not fall idle."""
        confirm, self._confirm = self._confirm, None
        if confirm is not None:
            confirm()

    def begin_fallback(
        self, world: World, device: torch.device, inputs: Sequence[Tensor], what: str, identity: str
    ) -> None:
        """Which of the modules' other tensors the model reads is known only afterwards, and checked then."""
        if not world.is_embedded:
            state = flat_state(self._model)
            self._exchange(
                _Compared(world, device, what, b"", inputs, list(state.values()), state), identity, b"", True
            )
            self.confirm()

    def compare_state(self, world: World, what: str) -> None:
        """All of the parameters and buffers, for what takes them from several ranks without calling the model."""
        if not world.is_embedded:
            world.finish_checks()
            state = flat_state(self._model)
            reconcile(world, state, self._note_new(set(map(id, state.values()))) | self._replaced(), what)

    def _exchange(self, call: _Compared, identity: str, payload: bytes, may_be_new: bool) -> bytes:
        """Returns rank 0's payload."""
        world, self._confirm = call.world, None
        new = self._note_new(set(map(id, call.state))) if may_be_new else set()
        writes = [
            history_in(each) if type(each) is ShardedTensor else version_of(each) - self._versions.get(id(each), 0)
            for each in call.state
        ]
        is_due = self._arrays.may_have_written(call.state) or bool(new)
        fingerprint = hash((zlib.crc32(call.digest), is_due, *writes, *map(history_in, call.inputs)))
        balance = Balance(world, call.inputs, call.state, self._calls, call.device)
        reply = world.handshake(call.what, identity, fingerprint, payload, by_line=True, balance=balance.now)
        self._calls += 1
        if is_due or self._is_suspect or reply.differing or not reply.is_balanced:
            new |= set() if reply.differing else self._replaced()
            self._compare_in_full(call, new | self._note_new(set(map(id, call.state))))
        elif balance.later is not None:
            self._check_later(call, balance.later, is_steady=not may_be_new and torch.is_grad_enabled())
        return reply.payload

    def _check_later(self, call: _Compared, terms: Tensor, is_steady: bool) -> None:
        """A steady step of training does not wait for the outcome. Any other call has it before it returns."""
        where, failed = f"{call.what} at {user_line()}", [False, False]

        def passes(totals: list[int]) -> bool:
            failed[:] = map(bool, totals)
            return not any(failed)

        def on_failure() -> None:
            self._is_suspect |= failed[1]
            if failed[0] and is_steady:
                raise Error(f"in {where}, which has since been run, the ranks had different inputs. {_SAME_INPUTS}")

        def confirm() -> None:
            call.world.finish_checks()
            if any(failed):
                self._compare_in_full(call, self._replaced())

        call.world.check_later(terms, passes, on_failure, f"the checksums of {where}")
        self._confirm = None if is_steady else confirm

    def _compare_in_full(self, call: _Compared, new: set[int]) -> None:
        self._is_suspect = False
        replicated = [each for each in call.inputs if not isinstance(each, ShardedTensor)]
        own = call.digest, checksum(replicated), list(map(history_in, call.inputs))
        told = call.world.gather_objects((own, self._calls), call.what)
        self._calls = told[0][1]
        if (rank := next((rank for rank, (theirs, _) in enumerate(told) if theirs != told[0][0]), None)) is not None:
            raise Error(
                f"in {call.what} at {user_line()}, rank {rank} has other inputs than rank 0, or a model that computes "
                f"something else. {_SAME_INPUTS}"
            )
        reconcile(call.world, dict(zip(call.names, call.state)), new, call.what)
        self._versions = {id(each): version_of(each) for each in call.state}

    def _other_tensors(self) -> WeakValueDictionary[int, Tensor]:
        attributes = (each for module in self._model.modules() for each in vars(module).values())
        return WeakValueDictionary({id(x): x for x in (*self._model.buffers(), *attributes) if type(x) is Tensor})

    def _replaced(self) -> set[int]:
        """Such as a cache that is made anew with `torch.empty`, whose unwritten items differ between ranks."""
        earlier, self._compared = self._compared, self._other_tensors()
        return set(self._compared) - set(earlier)

    def _note_new(self, used: set[int]) -> set[int]:
        """Those of the ids that a module holds under a name that it did not have before."""
        new = set()
        for module in self._model.modules():
            known, attributes = self._known.setdefault(module, set()), vars(module)
            for entries in (*members_of(attributes)[:2], attributes):
                for name, value in entries.items():
                    if id(value) in used and name not in known:
                        new.add(id(value))
                        known.add(name)
        return new


def _new_seed() -> int:
    cpu = torch.device("cpu")
    return int(torch.randint(2**62, (), device=cpu, generator=default_generator(cpu)))


class _Compared(NamedTuple):
    world: World
    device: torch.device
    what: str
    digest: bytes
    """Of the computation."""
    inputs: Sequence[Tensor]
    state: Sequence[Tensor]
    names: Iterable[str]
    """Of the state."""


def agree_on_gradients(world: World, gradients: Mapping[int, Tensor], what: str) -> None:
    """The exchange that starts a backward pass, given the outputs' gradients by number."""
    if world.is_embedded:
        return
    own = [history_in(each) if isinstance(each, ShardedTensor) else sample_of(each) for each in gradients.values()]
    if differing := world.handshake(what, f"gradients for {sorted(gradients)}", hash(tuple(own))).differing:
        raise Error(f"in {what} at {user_line()}, rank {differing[0]} has another loss than rank 0. {_SAME_LOSS}")
    _compare_norms_later(world, gradients.values(), what)


def unify_replicas(world: World, gradient: Tensor, what: str) -> None:
    """What `unify-replicated-gradients` does for a program: on an accelerator, the first replica's bits count."""
    if world.is_embedded or not is_accelerator(gradient.device) or gradient.layout is not torch.strided:
        return
    held, (rank,), mesh = type_of(gradient), world.ranks, world.mesh
    taken = {axis.name for axis in held.axes} | ({STAGE_AXIS} if held.stages else set())
    if not (groups := [mesh.group(rank, axis) for axis, size in mesh.items() if size > 1 and axis not in taken]):
        return
    world.handshake(what, str(held))
    _compare_norms_later(world, [gradient], what)
    shard = shards_in(world, gradient, held, what).get(rank)

    def broadcasts() -> Steps[None]:
        for group in groups:
            yield from broadcast_all(world.communicator(rank), [] if shard is None else [shard], group, what)

    world.run({rank: broadcasts()})


def _compare_norms_later(world: World, gradients: Iterable[Tensor], what: str) -> None:
    """Of the replicated ones on an accelerator, whose last bits may differ."""
    unread = [each.detach() for each in gradients if type(each) is Tensor and is_accelerator(each.device)]
    if (size := world.mesh.size) == 1 or not (unread := [each for each in unread if each.layout is torch.strided]):
        return
    where, norm = f"{what} at {user_line()}", reduce(torch.add, map(torch.linalg.vector_norm, unread)).double()

    def passes(totals: list[float]) -> bool:
        mean, mean_square = (each / size for each in totals)
        return not mean_square > mean * mean * (1 + GRADIENT_SPREAD**2)

    def on_failure() -> None:
        raise Error(f"in {where}, which has since been run, the ranks had different losses. {_SAME_LOSS}")

    world.check_later(torch.stack([norm, norm * norm]), passes, on_failure, where)


def advance_generator(device: torch.device, before: Tensor, after: Tensor) -> None:
    """Leave the generator as the uncompiled model would. A rank that was seeded otherwise keeps its own stream."""
    generator = default_generator(device)
    if torch.equal(generator.get_state(), before):
        generator.set_state(after.cpu())


class Balance:
    """Checksums of what has replicas. The first replica's counts against the others', so all ranks' add up to 0."""

    def __init__(
        self, world: World, inputs: Sequence[Tensor], state: Sequence[Tensor], turn: int, device: torch.device
    ) -> None:
        self.now = 0
        self.later: Tensor | None = None
        """For what is on an accelerator: the term of the replicated inputs, and that of all else."""
        if is_accelerator(device) and world.mesh.size > 1:
            self.later = torch.zeros(2, dtype=torch.int64, device=device)
        replicated = _weight(world, None)
        period = max(1, min(sum(each.numel() * each.itemsize for each in state) // BYTES_READ, LONGEST_PERIOD))
        for tensors, every in ((inputs, 1), (state, period)):
            groups: dict[tuple[tuple[Hashable, int], int | None], list[Tensor]] = {}
            for tensor in tensors:
                weight, shard, term = replicated, tensor, int(tensors is state)
                if type(tensor) is ShardedTensor:
                    if (held := _own_shard(tensor)) is None:
                        continue
                    weight, shard, term = _weight(world, tensor._shards.layout), held, 1
                if weight[1]:
                    is_later = self.later is not None and shard.device == device
                    groups.setdefault((weight, term if is_later else None), []).append(shard)
            for ((_, weight_of_rank), place), shards in groups.items():
                if self.later is not None and place is not None:
                    self.later[place].add_(checksum_on_device(shards, every, turn), alpha=weight_of_rank)
                else:
                    self.now += weight_of_rank * checksum(shards, every, turn)


class Arrays:
    """Which ordinary tensors NumPy has been given. That makes a storage one that cannot be resized, for good."""

    def __init__(self) -> None:
        self._were_resizable: set[int] = set()
        self._given: set[int] = set()

    def may_have_written(self, state: Sequence[Tensor]) -> bool:
        """Whether an array of one has been made since the last time, or is still alive."""
        found = False
        for tensor in state:
            if type(tensor) is not ShardedTensor and tensor.is_cpu and tensor.layout is torch.strided:
                if tensor.untyped_storage().resizable():
                    self._were_resizable.add(id(tensor))
                    self._given.discard(id(tensor))
                elif id(tensor) in self._were_resizable:
                    found |= id(tensor) not in self._given or storage_and_users(tensor)[1] > 1
                    self._given.add(id(tensor))
        return found


class _Report(NamedTuple):
    """What a rank knows of one tensor."""

    type: str
    history: int
    shard: Hashable
    """Equal on replicas."""
    checksum: int
    is_new: bool


def reconcile(world: World, state: Mapping[str, Tensor], new: Set[int], what: str) -> None:
    """Raise unless the ranks' tensors are equal. First, rank 0's count for `new` ones, by id, and against rounding."""
    reports = world.gather_objects({name: _report(world, x, id(x) in new) for name, x in state.items()}, what)

    def drift_error(name: str, rank: int, first: int = 0) -> Error:
        return Error(f"in {what} at {user_line()}, {describe_drift(name, rank, first)}")

    differing: dict[str, tuple[int, int]] = {}
    for name in dict.fromkeys(name for each in reports for name in each):
        firsts: dict[Hashable, int] = {}
        for rank, each in enumerate(reports):
            if name not in each or name not in reports[0] or each[name][:2] != reports[0][name][:2]:
                raise drift_error(name, rank or next(other for other, theirs in enumerate(reports) if name in theirs))
            if each[name].checksum != reports[first := firsts.setdefault(each[name].shard, rank)][name].checksum:
                differing.setdefault(name, (rank, first))
    for name, ranks in differing.items():
        with torch.no_grad():
            own = full(state[name].detach())
            if own.layout is not torch.strided:
                raise drift_error(name, *ranks)
            world.broadcast([rank_0s := own.clone()], what)
            is_new = all(each[name].is_new for each in reports)
            if not is_new and not all(world.gather_objects(_is_rounding(own, rank_0s), what)):
                raise drift_error(name, *ranks)
            if isinstance(state[name], ShardedTensor):
                state[name].data.copy_(rank_0s)
            else:
                world.broadcast([own], what)


def history_in(tensor: Tensor) -> int:
    return history_of(tensor._shards.base) if type(tensor) is ShardedTensor else 0


def _report(world: World, tensor: Tensor, is_new: bool) -> _Report:
    held, rank = type_of(tensor), world.ranks[0]
    if not isinstance(tensor, ShardedTensor):
        return _Report(str(held), 0, (), checksum([tensor]), is_new)
    if (shard := _own_shard(tensor)) is None:
        return _Report(str(held), history_in(tensor), None, 0, False)
    return _Report(str(held), history_in(tensor), _shard_at(world.mesh, held, rank), checksum([shard]), False)


def _own_shard(tensor: ShardedTensor) -> Tensor | None:
    """None also where reading it might communicate."""
    held = tensor._shards
    return held.distinct[0] if type(held) is BaseShards and held.source is None and held.distinct else None


def _shard_at(mesh: Mesh, type: TensorType, rank: int) -> tuple[int, ...] | None:
    at = mesh.coordinates(rank)
    return tuple(at[axis.name] for axis in sorted(type.axes)) if type.is_held_at(at) else None


@lru_cache(maxsize=2**12)
def _weight(world: World, layout: LocalLayout | None) -> tuple[Hashable, int]:
    """A name for the ranks that hold this rank's shard, and what this rank's checksum counts."""
    mesh, rank = world.mesh, world.ranks[0]
    replicas: Sequence[int] = range(mesh.size)
    if layout is not None:
        type = layout.type(torch.bool)
        replicas = [each for each in replicas if _shard_at(mesh, type, each) == _shard_at(mesh, type, rank)]
    return hash(tuple(replicas)), 1 - len(replicas) if rank == replicas[0] else 1


def _is_rounding(own: Tensor, first: Tensor) -> bool:
    if not (own.is_floating_point() or own.is_complex()) or own.itemsize == 1:
        return torch.equal(own, first)
    largest = first.abs().nan_to_num(0, 0).max().item()
    # In half precision, a step of the largest item would cover up real changes of the others.
    least = ROUNDING_STEPS * min(torch.finfo(own.dtype).eps, torch.finfo(torch.float32).eps) * largest
    return torch.allclose(own, first, torch.finfo(own.dtype).eps, least, equal_nan=True)
