"""The default pipeline."""

from apir.ir.pipeline import Pipeline
from apir.passes.assign_stages import AssignStages
from apir.passes.canonicalize import Canonicalize
from apir.passes.experts.route_tokens import RouteTokens
from apir.passes.insert_collectives import InsertCollectives
from apir.passes.lower_to_ranks import LowerToRanks
from apir.passes.plan_axes import PlanAxes
from apir.passes.propagate_sharding import PropagateSharding
from apir.passes.recompute import Recompute
from apir.passes.shard_state import ShardState
from apir.passes.split_pipeline import SplitPipeline
from apir.passes.sync_gradients import SyncGradients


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
