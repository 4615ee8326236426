"""The list of built-in passes, which is the whole compiler, and the passes of plug-ins."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Sequence, Set
from functools import cache
from importlib.metadata import entry_points
from types import ModuleType

from apir.errors import Error, warn
from apir.ir import facts
from apir.ir.graph import Function
from apir.ir.module import Module
from apir.ir.pass_manager import Pass, PassGroup, Pipeline, flatten, walk_passes
from apir.passes.collectives.gather_embedding_rows import GatherEmbeddingRows
from apir.passes.collectives.insert_collectives import InsertCollectives
from apir.passes.collectives.reduce_gradients import ReduceGradients
from apir.passes.collectives.route_tokens import RouteTokens
from apir.passes.collectives.unify_replicated_gradients import UnifyReplicatedGradients
from apir.passes.lowering.block_rows import BlockRows
from apir.passes.lowering.fuse import Fuse
from apir.passes.lowering.fuse_gradient_ops import FuseGradientOps
from apir.passes.lowering.fuse_microbatch_sums import FuseMicrobatchSums
from apir.passes.lowering.late import with_functions
from apir.passes.lowering.lower_to_ranks import LowerToRanks
from apir.passes.lowering.outline_kernels import OutlineKernels
from apir.passes.lowering.prune_backward import PruneBackward
from apir.passes.lowering.recycle_memory import RecycleMemory
from apir.passes.lowering.reuse_buffers import ReuseBuffers
from apir.passes.lowering.select_kernels import SelectKernels
from apir.passes.lowering.update_in_place import UpdateInPlace
from apir.passes.memory.checkpoint_activations import CheckpointActivations
from apir.passes.memory.defer_outputs import DeferOutputs
from apir.passes.memory.gather_parameters import GatherParameters
from apir.passes.memory.look_up_in_shards import LookUpInShards
from apir.passes.memory.outline_deferred import OutlineDeferred
from apir.passes.memory.rematerialize_across_collectives import RematerializeAcrossCollectives
from apir.passes.memory.rematerialize_elementwise import RematerializeElementwise
from apir.passes.memory.rematerialize_weights import RematerializeWeights
from apir.passes.memory.tile_regions import TileRegions
from apir.passes.pipelining.cut_stages import CutStages
from apir.passes.pipelining.join_tied_gradients import JoinTiedGradients
from apir.passes.pipelining.outline_stages import OutlineStages
from apir.passes.pipelining.send_early import SendEarly
from apir.passes.sharding.context_parallel import PlanContextParallel
from apir.passes.sharding.data_parallel import PlanDataParallel
from apir.passes.sharding.expert_parallel import PlanExpertParallel
from apir.passes.sharding.free_axes import PlanFreeAxes
from apir.passes.sharding.fsdp import PlanFsdp
from apir.passes.sharding.idle_axes import WarnIdleAxes
from apir.passes.sharding.microbatches import PlanMicrobatches
from apir.passes.sharding.pin_parameters import PinParameters
from apir.passes.sharding.propagate_sharding import PropagateSharding
from apir.passes.sharding.sequence_parallel import PlanSequenceParallel
from apir.passes.sharding.tensor_parallel import PlanTensorParallel
from apir.passes.simplify.cse import CommonSubexpressionElimination
from apir.passes.simplify.dce import DeadCodeElimination
from apir.passes.simplify.decompose import Decompose
from apir.passes.simplify.fold_regular_indexing import FoldRegularIndexing
from apir.passes.simplify.fold_repeated_heads import FoldRepeatedHeads
from apir.passes.simplify.fold_views import FoldViews
from apir.passes.simplify.group_expert_matmuls import GroupExpertMatmuls
from apir.passes.simplify.hoist_slices import HoistSlices
from apir.passes.simplify.index_by_gather import IndexByGather
from apir.passes.simplify.inline_masks import InlineMasks
from apir.passes.simplify.join_slice_gradients import JoinSliceGradients
from apir.passes.simplify.look_up_masked_rows import LookUpMaskedRows
from apir.passes.simplify.unsort_tokens import UnsortTokens

KnownPasses = dict[str, type[Pass] | PassGroup]


def builtin_passes() -> Pipeline:
    """Every pass, in order."""
    return Pipeline(
        [
            PassGroup(
                "canonicalize",
                [
                    DeadCodeElimination(),
                    Decompose(),
                    InlineMasks(),
                    FoldRepeatedHeads(),
                    FoldViews(),
                    CommonSubexpressionElimination(),
                    JoinSliceGradients(),
                    UnsortTokens(),
                    FoldRegularIndexing(),
                    GroupExpertMatmuls(),
                    LookUpMaskedRows(),
                    IndexByGather(),
                    DeadCodeElimination(),
                ],
                "Simplify the captured graph, and decompose its ops into those that have sharding rules.",
            ),
            PassGroup(
                "plan-axes",
                [
                    DeferOutputs(),
                    HoistSlices(),
                    PlanDataParallel(),
                    PlanMicrobatches(),
                    PlanContextParallel(),
                    PlanSequenceParallel(),
                    PinParameters(),
                    PlanFsdp(),
                    PlanTensorParallel(),
                    PlanExpertParallel(),
                    PlanFreeAxes(),
                    WarnIdleAxes(),
                ],
                "Defer large outputs; turn the axes' roles, shard= and inputs= into annotations; solve the free axes.",
            ),
            PassGroup(
                "assign-stages",
                [CutStages(), JoinTiedGradients()],
                "Give each op its pipeline stage, balancing the stages by cost.",
            ),
            PropagateSharding(),
            PassGroup(
                "recompute",
                [
                    OutlineDeferred(),
                    TileRegions(),
                    CheckpointActivations(),
                    RematerializeElementwise(),
                    RematerializeAcrossCollectives(),
                ],
                "Compute values again, in tiles or on demand, instead of keeping them.",
            ),
            RouteTokens(),
            PassGroup(
                "shard-state",
                [RematerializeWeights(), LookUpInShards(), GatherParameters()],
                "Store parameters as shards over fsdp, and gather them ahead of their use.",
            ),
            InsertCollectives(),
            PassGroup(
                "sync-gradients",
                [GatherEmbeddingRows(), UnifyReplicatedGradients(), ReduceGradients()],
                "Bring gradients to their parameters' layouts.",
            ),
            PassGroup(
                "split-pipeline",
                [OutlineStages(), SendEarly()],
                "Cut the program into functions for each stage, with sends, receives and a schedule.",
            ),
            LowerToRanks(),
            Fuse(),  # Only with backend="inductor".
            # The late passes: they run again for each set of outputs that get a gradient.
            PruneBackward(),
            BlockRows(),
            OutlineKernels(),
            SelectKernels(),
            FuseGradientOps(),
            FuseMicrobatchSums(),
            RecycleMemory(),
            UpdateInPlace(),
            ReuseBuffers(),
        ]
    )


def default_passes() -> Pipeline:
    """The passes that take a captured module to one program for each rank."""
    return builtin_passes().without(Fuse.name)


def complete(passes: Iterable[Pass], backend: str = "eager") -> Pipeline:
    """The pipeline with what a call needs: `fuse` for Inductor, the late passes if it has none, and pruning."""
    passes = list(passes)
    early, late = map(list, split_late([*passes, *missing_late_passes(passes)]))
    kinds = {type(each) for each in flatten([*early, *late])}
    if backend == "inductor" and Fuse not in kinds:
        early.append(Fuse())
    if late and PruneBackward not in kinds:
        late.insert(0, PruneBackward())
    return Pipeline([*early, *late])


def missing_late_passes(passes: Iterable[Pass], guarantees: Collection[str] = ()) -> list[Pass]:
    """The late passes to run after these, on a module with these guarantees. None if these include a late one."""
    members = flatten(passes)
    met = {*guarantees, *(fact for each in members for fact in each.guarantees)}
    if facts.LOWERED not in met or any(each.is_late for each in members):
        return []
    late = [each for each in builtin_passes() if each.is_late]
    done = [index for index, each in enumerate(late) if met.intersection(each.guarantees)]
    return late[max(done, default=-1) + 1 :]


def split_late(passes: Iterable[Pass]) -> tuple[Pipeline, Pipeline]:
    """The passes before the first late one, and the rest."""
    passes = list(passes)
    late = (index for index, each in enumerate(passes) if any(member.is_late for member in flatten([each])))
    cut = next(late, len(passes))
    return Pipeline(passes[:cut]), Pipeline(passes[cut:])


def for_estimate(
    module: Module, functions: Sequence[Function], tangents: Set[int], fuses_matmuls: bool = True
) -> list[Function]:
    """Copies of a module's stage or rank functions, after the late passes that the cost model sees the effect of.

    A stage's function stands for all its ranks', so it is not lowered first. The copies are for reading only.
    """
    result = with_functions(module, functions)
    passes = (
        PruneBackward(tuple(tangents)),
        FuseGradientOps(fuses_matmuls),
        FuseMicrobatchSums(fuses_matmuls),
        ReuseBuffers(),
    )
    for each in passes:
        if not set(each.precedes + each.guarantees).intersection(module.guarantees):
            each.run(result)
    return result.functions[1:]


@cache
def load_plugins() -> None:
    """Declare the rules of installed packages, once. An entry point names a module, or a function to call."""
    for entry in entry_points(group="apir.rules"):
        try:
            if callable(loaded := entry.load()):
                loaded()
        except Exception as error:
            warn(f"skipping the rules of the plug-in {entry.name} ({entry.value}): {error!r}")


def known_passes(modules: Iterable[ModuleType] = ()) -> KnownPasses:
    """The built-in passes and groups in order, then those of installed packages, then those that the modules define."""
    load_plugins()
    known = builtin_names()
    for entry in entry_points(group="apir.passes"):
        try:
            known = _with_passes(known, entry.load())
        except Exception as error:
            warn(f"skipping the passes of the plug-in {entry.name} ({entry.value}): {error!r}")
    for module in modules:
        known = _with_passes(known, module)
    return known


def builtin_names() -> KnownPasses:
    return {each.name: each if isinstance(each, PassGroup) else type(each) for each in walk_passes(builtin_passes())}


def _with_passes(known: KnownPasses, source: object) -> KnownPasses:
    """A user's pass may take the name of a group's member or a late pass, so that new ones break no plug-in."""
    if isinstance(source, ModuleType):
        found = [each for each in vars(source).values() if _is_named_pass(each) and each.__module__ == source.__name__]
    elif _is_named_pass(source):
        found = [source]
    else:
        raise Error(f"{source!r} is neither a module nor a subclass of apir.Pass with a name")
    known, reserved = dict(known), {each.name for each in builtin_passes() if not each.is_late}
    for each in found:
        other = known.get(each.name, each)
        kind = other if isinstance(other, type) else type(other)
        if other is not each and (each.name in reserved or not kind.__module__.startswith("apir.")):
            names = " and ".join(f"{one.__module__}.{one.__name__}" for one in (kind, each))
            raise Error(f"two passes are called {each.name!r}: {names}; rename one")
        known[each.name] = each
    return known


def _is_named_pass(candidate: object) -> bool:
    return inspect.isclass(candidate) and issubclass(candidate, Pass) and isinstance(vars(candidate).get("name"), str)
