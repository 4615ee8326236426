# MOVED: this group goes into apir/passes/default.py; then delete the class.
from apir.ir.pass_manager import PassGroup
from apir.passes.sharding.annotations import ROLES as ROLES  # MOVED
from apir.passes.sharding.context_parallel import PlanContextParallel
from apir.passes.sharding.data_parallel import PlanDataParallel
from apir.passes.sharding.expert_parallel import PlanExpertParallel
from apir.passes.sharding.free_axes import PlanFreeAxes
from apir.passes.sharding.fsdp import PlanFsdp
from apir.passes.sharding.idle_axes import WarnIdleAxes
from apir.passes.sharding.microbatches import PlanMicrobatches
from apir.passes.sharding.pin_parameters import PinParameters
from apir.passes.sharding.sequence_parallel import PlanSequenceParallel
from apir.passes.sharding.tensor_parallel import PlanTensorParallel


class PlanAxes(PassGroup):
    """Turn the roles of the mesh's axes, and shard= and inputs=, into annotations; solve the other axes."""

    name = "plan-axes"

    def __init__(self, microbatches: int | None = None, sequence_parallel: bool | None = None) -> None:
        self.microbatches, self.sequence_parallel = microbatches, sequence_parallel
        super().__init__(
            "plan-axes",
            [
                PlanDataParallel(),
                PlanMicrobatches(microbatches),
                PlanContextParallel(),
                PlanSequenceParallel(sequence_parallel),
                PinParameters(),
                PlanFsdp(),
                PlanTensorParallel(),
                PlanExpertParallel(),
                PlanFreeAxes(),
                WarnIdleAxes(),
            ],
            self.__doc__ or "",
        )
