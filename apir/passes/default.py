"""The default pipeline."""

from apir.ir.pipeline import Pipeline
from apir.passes.collectives.insert_collectives import InsertCollectives
from apir.passes.collectives.route_tokens import RouteTokens
from apir.passes.collectives.sync_gradients import SyncGradients
from apir.passes.lowering.lower_to_ranks import LowerToRanks
from apir.passes.memory.recompute import Recompute
from apir.passes.memory.shard_state import ShardState
from apir.passes.pipelining.assign_stages import AssignStages
from apir.passes.pipelining.split_pipeline import SplitPipeline
from apir.passes.sharding.plan_axes import PlanAxes
from apir.passes.sharding.propagate_sharding import PropagateSharding
from apir.passes.simplify.canonicalize import Canonicalize


def default_passes() -> Pipeline:
    """The passes that take a captured module to one program for each rank."""
    return Pipeline(
        [
            Canonicalize(),
            PlanAxes(),
            AssignStages(),
            PropagateSharding(),
            Recompute(),
            RouteTokens(),
            ShardState(),
            InsertCollectives(),
            SyncGradients(),
            SplitPipeline(),
            LowerToRanks(),
        ]
    )
