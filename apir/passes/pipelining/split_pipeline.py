# MOVED: the whole file, once the list of passes has the group `split-pipeline`.
from dataclasses import dataclass

from apir.ir.module import Module
from apir.passes.pipelining.outline_stages import OutlineStages
from apir.passes.pipelining.send_early import SendEarly


@dataclass
class SplitPipeline(OutlineStages):
    """Cut the program into functions for each stage, with sends, receives and a schedule."""

    name = "split-pipeline"

    def run(self, module: Module) -> None:
        super().run(module)
        SendEarly().run(module)
