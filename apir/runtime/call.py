"""One run of a program, as a single node of the autograd graph."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from apir.accelerators import is_accelerator
from apir.comm import World
from apir.comm.rank import Kept
from apir.comm.resharding import LocalShards, everywhere, reshard_together
from apir.dialect.rules.convolution import channels_last_strides, is_channels_last
from apir.dialect.torch_internals import saved_tensors_hooks
from apir.errors import Error
from apir.frontend.graph_break import GraphBreak
from apir.frontend.torch_internals import ORDINARY_TENSORS
from apir.ir.binding import bind
from apir.ir.graph import Value
from apir.ir.sizes import Values
from apir.ir.types import TensorType
from apir.kernels.memory import keep_freed_memory
from apir.kernels.updates import UndoLog
from apir.runtime import torch_internals
from apir.runtime.accumulation import Accumulation
from apir.runtime.agreement import agree_on_gradients
from apir.runtime.deferred import Thunk
from apir.runtime.entry import EntryPoint
from apir.runtime.executable import BACKWARD, BOTH, FORWARD, Memory
from apir.runtime.prefetch import Prefetch
from apir.runtime.saved import Hooks
from apir.tensor import ShardedTensor, full, shards_in, type_of, version_of, wrap
from apir.tensor.elementwise import with_strides
from apir.tensor.torch_internals import storage_and_users, storage_of

EagerBackward = Callable[[Mapping[int, Tensor], Mapping[int, Tensor], str], list[Tensor | None]]
"""For `create_graph=True`. It takes the outputs' gradients, the updated arguments' old values, and the call's name."""


class ProgramCall:
    """It keeps its arguments and seed, so that it can run again if `backward()` asks for what it did not prepare."""

    def __init__(
        self,
        program: EntryPoint,
        tensors: Sequence[Tensor],
        sizes: Values,
        random: Tensor | None,
        what: str,
        accumulation: Accumulation,
        rerun: EagerBackward | None,
    ) -> None:
        self._rerun, self._sizes = rerun, sizes
        self._program, self._executable, self._what = program, program.executable, what
        self._world, self._device, self._entry = self._executable.world, self._executable.device, program.module.entry
        self._accumulation = accumulation
        self._tables, tensors = {each: tensors[each.table] for each in program.sparse_lookups}, list(tensors)
        for each in self._tables:
            held = self._type(self._entry.args[each.rows])
            tensors[each.rows] = torch.zeros((), dtype=held.dtype, device=self._device).expand(held.shape)
        self._needing = {index: tensors[number] for index, number in program.gradients.items()}
        self._kept = _kept_copies(self._world, {i: tensors[i] for i in program.kept}, what) if program.kept else {}
        # Only backward needs the values from before an update.
        written = set(program.updates.values()) if program.gradients else ()
        self._lent = _lent_memory(tensors) if program.deferred or program.read_anew else set()
        # A step of decoding on one rank feels even the cost of `detach`.
        is_direct = self._world.mesh.size == 1 and not program.gradients and not program.deferred
        self._args = {
            index: {0: tensor}
            if is_direct and type(tensor) in ORDINARY_TENSORS and tensor.device == self._device and not tensor.is_conj()
            else self._shards_of(index, tensor.detach().clone() if index in written else tensor)
            for index, tensor in enumerate(tensors)
        }
        if program.random is not None and random is not None:
            self._args[program.random] = everywhere(self._world, random)
        watched = enumerate(tensors if program.gradients else ())
        self._versions = [(index, t, version_of(t)) for index, t in watched if index not in written]
        self._cloned: set[int] = set()
        self._keep_values(program.read_anew)
        self._memories: dict[int, Memory] | None = None
        self._ahead: dict[int, LocalShards] | None = None
        self._assumed = program.assumed_gradient
        self._outputs_read: list[tuple[int, Tensor, int]] = []
        self._outputs: dict[int, weakref.ref[Tensor]] = {}
        self._is_spent = False
        self.prefetch: Prefetch | None = None
        self.dim_orders: Mapping[int, Sequence[int]] = {}
        """For outputs that are not to be contiguous, their dimensions from the outermost in memory."""
        self.changes_python = False
        """Whether the caller goes on to change Python's state, as the model does in every call."""
        hooks = saved_tensors_hooks() if program.gradients else None
        self._hooks = hooks and Hooks(*hooks)
        # Hooks expect all packing to be over before any unpacking.
        self.ran_backward_inside = program.loss is not None and hooks is None

    def forward(self) -> dict[int, Tensor]:
        """The outputs, the updates and the generator's state, by number. After a `GraphBreak` nothing has changed."""
        program = self._program
        if self._hooks and self._hooks.is_checkpoint and (program.updates or self.changes_python):
            raise GraphBreak(
                "cannot repeat a captured update of a buffer, an input or Python's state under torch.utils.checkpoint, "
                'as PyTorch does in backward. Use recompute="full"'
            )
        undo_log: UndoLog | None = [] if program.flags.may_fail else None
        try:
            results = program.flags.checked(partial(self._run_forward, undo_log), self._world, self._what)
        except BaseException:
            with torch_internals.bare_kernels():
                for undo in reversed(undo_log or ()):
                    undo()
            # Ranks may have stopped at different gathers.
            for copies in (copies for own in self._kept.values() for copies in own.values()):
                copies.clear()
            self._memories = self._ahead = None
            raise
        if self._hooks:
            run = self._executable, self._memories
            self._memories = None if self._hooks.is_checkpoint else self._memories
            self._hooks.end_forward(self._device, run)
        # What `kernel.update` has written in place is copied onto itself, which only counts the write.
        in_place = {i: results.pop(i) for i, of in program.writes.items() if _are_same(results[i], self._args[of])}
        results, wrapped = self._private(results, {}) | in_place, dict[int, Tensor]()
        for index, shards in results.items():
            is_read = self._entry.result_attrs[index].get("read_by_backward")
            if is_read and (self._hooks or self._type(self._entry.results[index]).numel == 1):
                shards = _mapped(Tensor.clone, shards)
            wrapped[index] = self._wrap(index, shards)
            if is_read and not self._hooks:
                self._outputs_read.append((index, wrapped[index], version_of(wrapped[index])))
        if program.dropped:
            # A deferred output's gradient repeats forward.
            self._keep_values(program.unread)
        if self._tables:
            rows = {each.rows: each.rows_of(table, wrapped[each.indices]) for each, table in self._tables.items()}
            self._needing |= {index: rows[number] for index, number in program.gradients.items() if number in rows}
        if program.tangents:
            attached = _Node.apply(self, [wrapped[index] for index in program.tangents], *self._needing.values())
            wrapped.update(zip(program.tangents, attached))
            self._outputs = {index: weakref.ref(wrapped[index]) for index in program.tangents if program.feeds[index]}
            if self._outputs:
                torch_internals.before_partial_backward(_refuse_inner_gradients)
        return wrapped

    def _keep_values(self, arguments: Set[int]) -> None:
        """The caller may write to these before backward, as eager's does not read them. Most are copied only then."""
        for index in arguments:
            self._args[index] = _mapped(lambda shard: torch_internals.lazy_clone(shard, self._lent), self._args[index])
        self._cloned |= arguments

    def _run_forward(self, undo_log: UndoLog | None) -> dict[int, LocalShards]:
        program, loss = self._program, self._program.loss
        if loss is None or self._hooks:
            memories = self._executable.new_memories(self._kept, self._sizes)
            stores = self._executable.use_hooks(memories, self._hooks) if self._hooks else []
            results = self._executable.run(memories, self._args, FORWARD, True, self.prefetch, undo_log)
            for store in stores:
                store.end_forward()
            self._memories = memories if program.gradients else None
        else:
            results = self._run_both(loss, self._assumed)
            self._ahead = {index: results.pop(index) for index in program.gradients if index in results}
        return results

    def backward(self, incoming: Sequence[Tensor | None]) -> list[Tensor | None]:
        program = self._program
        if self._device.type == "cpu":
            keep_freed_memory()
        given = {output: tangent for output, tangent in zip(program.tangents, incoming) if tangent is not None}
        self._refuse_what_cannot_be_done(given)
        agree_on_gradients(self._world, given, f"backward of {self._what}")
        if torch.is_grad_enabled():
            return self._backward_with_graph(given)
        if not program.dropped.isdisjoint(given):
            program = self._switch_to_computing(frozenset(program.dropped.intersection(given)))
        tangents = {
            program.tangents[output]: self._shards_of(program.tangents[output], t) for output, t in given.items()
        }
        ahead, self._ahead = self._ahead, None
        only_loss = program.loss is not None and tangents.keys() == {program.loss}
        scalar = full(next(iter(given.values()))) if only_loss else None
        # Reading it would make the host wait for the whole run.
        stays_on_device = ahead is not None and program.is_linear and is_accelerator(self._device)
        gradient = None if scalar is None or stays_on_device else scalar.item()
        factor: float | Tensor = 1.0
        if ahead is not None and scalar is not None and stays_on_device:
            results, factor = ahead, scalar.reshape(()) / self._assumed
        elif ahead is not None and gradient is not None and (program.is_linear or gradient == self._assumed):
            results, factor = ahead, gradient / self._assumed if program.is_linear else 1.0
        else:
            del ahead
            results = self._run_backward(tangents, gradient) if tangents else {}
        gradients = self._deliver(self._private(results, tangents, factor))
        self._release()
        return [gradients.get(index) for index in program.gradients]

    def _backward_with_graph(self, given: Mapping[int, Tensor]) -> list[Tensor | None]:
        assert self._rerun is not None
        if self._tables:
            raise Error(f"create_graph=True cannot pass through the sparse gradients of {self._what}; use sparse=False")
        self._refuse_changed_tensors(replaying=True)
        before = {index: self._argument_before(index) for index in self._program.updates.values()}
        gradients = self._rerun(given, before, self._what)
        self._release()
        return gradients

    def _switch_to_computing(self, outputs: frozenset[int]) -> EntryPoint:
        """To a program that takes their gradients. Its forward has yet to run."""
        demand = self._program.demand
        assert demand is not None
        outputs = outputs.union(self._program.module.options.get("computed_outputs", ()))
        demand.reads.differentiated |= outputs
        if isinstance(program := demand.repeating(self._program, outputs, self._sizes), str):
            raise Error(f"a gradient for output {min(outputs)} of {self._what} needs another program, but {program}")
        given = {index: self._argument_before(index) for index in self._args}
        self._program, self._executable, self._entry = program, program.executable, program.module.entry
        # It may take inputs and buffers in other layouts.
        self._args = {index: self._shards_of(index, tensor) for index, tensor in given.items()}
        self._memories = self._ahead = None
        return program

    def _release(self) -> None:
        self.prefetch = None
        if not torch_internals.backward_retains_graph():
            self._args, self._versions, self._memories, self._outputs_read = {}, [], None, []
            self._is_spent, self._needing, self._kept, self._rerun, self._hooks = True, {}, {}, None, None

    def _run_backward(self, tangents: dict[int, LocalShards], gradient: float | None) -> dict[int, LocalShards]:
        program, (memories, self._memories) = self._program, (self._memories, None)
        repeated = self._hooks and self._hooks.begin_backward()
        if repeated and repeated[0] is self._executable:
            memories = repeated[1]
        self._refuse_changed_tensors(replaying=memories is None, but_for=self._cloned)
        if memories is None and program.loss is not None and gradient is not None:
            if not program.is_linear:
                program.assumed_gradient = gradient
            return {i: shards for i, shards in self._run_both(program.loss, gradient).items() if i in program.gradients}
        if memories is None:
            # The next call will most likely be used in the same way.
            program.loss = None
            memories = self._executable.new_memories(self._kept, self._sizes)
            self._executable.run(memories, self._args, FORWARD, defers=True)
        if torch_internals.backward_retains_graph() and not repeated:
            self._memories = {rank: memory.copy() for rank, memory in memories.items()}
        return self._executable.run(memories, tangents, BACKWARD, prefetch=self.prefetch)

    def _run_both(self, loss: int, gradient: float) -> dict[int, LocalShards]:
        held = self._entry.args[loss].type
        assumed = everywhere(self._world, torch.full(held.shape, gradient, dtype=held.dtype, device=self._device))
        memories = self._executable.new_memories(self._kept, self._sizes)
        return self._executable.run(memories, self._args | {loss: assumed}, BOTH, defers=True)

    def _shards_of(self, index: int, tensor: Tensor) -> LocalShards:
        tensor = tensor if tensor.device == self._device else tensor.to(self._device)
        # Some kernels refuse a lazy conjugate, and the program was traced without one.
        tensor = tensor.resolve_conj() if tensor.is_conj() else tensor
        arg = self._entry.args[index]
        is_whole = arg.type.is_replicated and not isinstance(tensor, ShardedTensor)
        return shards_in(self._world, tensor, arg.type if is_whole else self._type(arg), self._what)

    def _type(self, value: Value) -> TensorType:
        return bind(value.type, self._sizes) if value.type.is_dynamic else value.type

    def _private(
        self, results: dict[int, LocalShards], tangents: dict[int, LocalShards], factor: float | Tensor = 1.0
    ) -> dict[int, LocalShards]:
        kept = [{rank: each} for rank, own in self._kept.items() for copies in own.values() for each in copies.values()]
        results = _made_private(
            results, [*self._args.values(), *tangents.values()], kept, self._lent, self._program.copied
        )
        if isinstance(factor, Tensor) or factor != 1.0:
            distinct = {id(shard): shard for shards in results.values() for shard in shards.values()}
            torch_internals.scale_in_place(list(distinct.values()), factor)
        return results

    def _argument_before(self, index: int) -> Tensor:
        """With the values that it had, also if the program updates it."""
        return wrap(self._world, self._type(self._entry.args[index]), self._args[index], self._device)

    def _wrap(self, index: int, shards: LocalShards) -> Tensor:
        result, demand = self._entry.results[index], self._program.demand
        is_on_demand = demand is not None and (index in self._program.deferred or demand.reads.watches(index))
        has_strides = "channels_last" in self._entry.result_attrs[index] or index in self.dim_orders
        if result.type.is_replicated and not is_on_demand and not has_strides:
            return next(iter(shards.values()))
        held = self._type(result)
        if demand is not None and is_on_demand:
            return demand.reads.tensor(index, self._world, held, shards, self._device)
        strides = channels_last_strides(held.shape) if "channels_last" in self._entry.result_attrs[index] else None
        if index in self.dim_orders:
            strides = torch.empty_permuted(held.shape, tuple(self.dim_orders[index]), device="meta").stride()
        return with_strides(wrap(self._world, held, shards, self._device), strides)

    def _deliver(self, results: dict[int, LocalShards]) -> dict[int, Tensor]:
        """The gradients to hand to autograd. One that is still partial goes to `.grad` if nobody else would see it."""
        gradients, at_once = {}, {}
        for index, shards in results.items():
            held, tensor = self._type(self._entry.results[index]), self._needing[index]
            if not held.partials:
                gradients[index] = self._wrap(index, shards)
            # Only autograd gives a gradient its parameter's strides, which fused optimizers rely on.
            elif tensor.is_contiguous() and torch_internals.only_accumulates(tensor):
                self._accumulation.add(self._world, tensor, held, shards)
            else:
                at_once[index] = shards, held, replace(type_of(tensor), dtype=held.dtype)
        if at_once:
            reduced = reshard_together(self._world, list(at_once.values()), self._device, f"backward of {self._what}")
            for (index, (_, _, held)), shards in zip(at_once.items(), reduced):
                gradients[index] = wrap(self._world, held, shards, self._device).to(self._needing[index].dtype)
        if not self._accumulation.depth:
            self._accumulation.sync()
        return gradients

    def _refuse_what_cannot_be_done(self, given: Mapping[int, Tensor]) -> None:
        if torch_internals.is_transformed(given.values()):
            raise Error(f"batched gradients cannot pass through {self._what}; pass vectorize=False, or loop over them")
        for index, reference in self._outputs.items():
            output, is_fed = reference(), self._program.feeds[index] & given.keys()
            if is_fed and output is not None and torch_internals.watches_gradient(output):
                raise Error(
                    f"output {index} of {self._what} has a hook or retain_grad(), which would miss the gradient that "
                    "flows through it inside the model. Compute what follows from it outside the model"
                )

    def _refuse_changed_tensors(self, replaying: bool, but_for: Container[int] = ()) -> None:
        args, watched = self._entry.args, (each for each in self._versions if each[0] not in but_for)
        needed = [(args[i].name, t, v) for i, t, v in watched if replaying or args[i].attrs.get("read_by_backward")]
        needed += [] if replaying else [(f"output {index}", t, v) for index, t, v in self._outputs_read]
        for name, tensor, version in needed:
            if version_of(tensor) != version:
                raise Error(
                    f"{name} was changed in place after {self._what}, and backward() needs it as it was. "
                    "Change a clone, or call backward() first"
                )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: ProgramCall, outputs: list[Tensor], *needing_gradients: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.devices = call, [tensor.device for tensor in needing_gradients]
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(each is None for each in incoming):
            # A later call has taken an output, and has no gradient for it.
            return (None,) * (2 + len(ctx.devices))
        if isinstance(call := ctx.call, str):
            raise Error(f"backward() has been through {call} already; pass retain_graph=True the first time")
        pairs = zip(call.backward(incoming), ctx.devices)
        if call._is_spent:
            # The model may keep an output, and a cycle through autograd's nodes would never be collected.
            ctx.call = call._what
        return None, None, *(g if g is None or g.device == device else g.to(device) for g, device in pairs)


def _refuse_inner_gradients(roots: Sequence[GradientEdge], sources: Sequence[GradientEdge]) -> None:
    """`autograd.grad` stops at a program's output, and would miss what flows to it from the program's other outputs."""
    fed = {
        (source.node, number): call._what
        for source in sources
        if isinstance(call := getattr(source.node, "call", None), ProgramCall)
        for outputs in [list(call._program.tangents)]
        for number, output in enumerate(outputs)
        if output in call._program.feeds[outputs[source.output_nr]]
    }
    edges: list[Any] = [(each.node, each.output_nr) for each in roots]
    seen = set()
    while fed and edges:
        if (edge := edges.pop()) in fed:
            raise Error(
                f"a gradient is asked for an output of {fed[edge]}, and would miss what flows through that output "
                "inside the module. Compute what follows from it outside, or call a submodule as module.forward(...)"
            )
        if (node := edge[0]) is not None and node not in seen:
            seen.add(node)
            edges += node.next_functions


def _kept_copies(world: World, parameters: Mapping[int, Tensor], what: str) -> dict[int, dict[int, Kept]]:
    """By rank and parameter, the gathered weights that ZeRO stages 1 and 2 keep between calls. This call adds to it."""
    copies, stale = {}, []
    for number, parameter in parameters.items():
        if isinstance(parameter, ShardedTensor) and (base := parameter._shards.base) is parameter._shards:
            if base.kept is None or base.kept[0] != base.writes or base.source is not None:
                base.kept = base.writes, {rank: {} for rank in world.ranks}
                stale.append(number)
            copies[number] = base.kept[1]
    # A rank that alone had changed a weight would wait for a gather that the others skip.
    world.handshake(f"gathering the weights for {what}", f"changed: {stale}")
    return {rank: {number: each[rank] for number, each in copies.items()} for rank in world.ranks}


def _lent_memory(tensors: Iterable[Tensor]) -> set[int]:
    """The storages that other tensors have too. Through those, as with DLPack, a library may hold their address."""
    shards = (
        x for each in tensors for x in (each._shards.base.distinct if isinstance(each, ShardedTensor) else [each])
    )
    return {storage for storage, users in map(storage_and_users, shards) if users > 1}


def _made_private(
    results: Mapping[int, LocalShards],
    given: Iterable[LocalShards],
    kept: Iterable[LocalShards],
    lent: Set[int],
    copied: Set[int],
) -> dict[int, LocalShards]:
    """Generated code may return one memory twice, or an argument's, and callers write to what they get.

    They only copy from the results in `copied`, which may therefore share memory with other results.
    """
    writable = {storage_of(shard) for shards in given for shard in shards.values()}
    foreign = writable | {storage_of(shard) for shards in kept for shard in shards.values()}
    taken: dict[int, list[range]] = {}

    def private(shard: Tensor) -> Tensor:
        storage, start = storage_of(shard), int(shard.storage_offset()) * shard.itemsize
        span = range(start, start + shard.nbytes)
        overlaps = any(span.start < other.stop and other.start < span.stop for other in taken.get(storage, ()))
        is_dense = shard.is_contiguous() or is_channels_last(shard.shape, shard.stride())
        if overlaps or storage in foreign or not is_dense:
            return shard.detach().clone(memory_format=torch.contiguous_format)
        taken.setdefault(storage, []).append(span)
        return shard

    def apart_from_arguments(shard: Tensor) -> Tensor:
        return private(shard) if storage_of(shard) in foreign or not shard.is_contiguous() else shard

    copies = {
        index: _mapped(lambda x: x if isinstance(x, Thunk) else private(x), each)
        if index not in copied
        else _mapped(apart_from_arguments, each)
        for index, each in results.items()
    }
    for index, shards in copies.items():
        if isinstance(next(iter(shards.values()), None), Thunk):
            copies[index] = _mapped(lambda thunk: thunk.apart_from(writable | taken.keys(), lent), shards)
    return copies


def _mapped(function: Callable[[Any], Any], shards: LocalShards) -> LocalShards:
    """Ranks that share a shard share its result."""
    if len(shards) == 1:
        return {rank: function(shard) for rank, shard in shards.items()}
    distinct = {key: function(shard) for key, shard in {id(shard): shard for shard in shards.values()}.items()}
    return {rank: distinct[id(shard)] for rank, shard in shards.items()}


def _are_same(shards: LocalShards, others: LocalShards) -> bool:
    return all(shard is others.get(rank) for rank, shard in shards.items())
