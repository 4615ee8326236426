# MOVED: this group goes into apir/passes/default.py; then delete the class.
from apir.ir.pass_manager import PassGroup
from apir.passes.simplify.cse import CommonSubexpressionElimination
from apir.passes.simplify.dce import DeadCodeElimination
from apir.passes.simplify.decompose import Decompose
from apir.passes.simplify.fold_regular_indexing import FoldRegularIndexing
from apir.passes.simplify.fold_views import FoldViews
from apir.passes.simplify.group_expert_matmuls import GroupExpertMatmuls
from apir.passes.simplify.join_slice_gradients import JoinSliceGradients
from apir.passes.simplify.unsort_tokens import UnsortTokens


class Canonicalize(PassGroup):
    """Simplify the captured graph, and decompose its ops into those that have sharding rules."""

    name = "canonicalize"

    def __init__(self) -> None:
        super().__init__(
            "canonicalize",
            [
                DeadCodeElimination(),
                Decompose(),
                FoldViews(),
                CommonSubexpressionElimination(),
                JoinSliceGradients(),
                UnsortTokens(),
                FoldRegularIndexing(),
                GroupExpertMatmuls(),
                DeadCodeElimination(),
            ],
            self.__doc__ or "",
        )
