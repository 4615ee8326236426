"""Dead code elimination.

%a = aten.tanh %x
%y = aten.neg %x      =>      %y = aten.neg %x
return %y                     return %y
"""

from apir.ir.module import Module
from apir.ir.pass_manager import Pass


class DeadCodeElimination(Pass):
    """Erase the ops whose results are unused, and that have no side effect."""

    name = "dce"

    def run(self, module: Module) -> None:
        for function in module.functions:
            function.erase_dead_ops()
