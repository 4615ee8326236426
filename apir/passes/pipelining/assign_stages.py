# MOVED: the whole file, once the list of passes has the group `assign-stages`.
from dataclasses import dataclass

from apir.ir.module import Module
from apir.passes.pipelining.cut_stages import CutStages
from apir.passes.pipelining.join_tied_gradients import JoinTiedGradients


@dataclass
class AssignStages(CutStages):
    """Give each op its pipeline stage, balancing the stages by cost."""

    name = "assign-stages"

    def run(self, module: Module) -> None:
        super().run(module)
        JoinTiedGradients().run(module)
