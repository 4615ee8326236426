"""Give parameters the layouts that the user chose, and keep the planning passes from choosing others.

options {shard = [["up", [none, "x"]]]}
func @step(%up: f32[16, 64], %down: f32[64, 16])
    =>    func @step(%up: f32[16, 64@x] {pinned = true}, %down: f32[64, 16] {open = [x]})
"""

from apir.analysis.dependence import args_with
from apir.ir.interface import Role
from apir.ir.module import Module
from apir.passes.sharding.annotations import ROLES, PlanningPass, annotated_axes, named_layouts, set_layouts


class PinParameters(PlanningPass):
    """Apply shard= to the parameters, and open the others to the axes that the user annotates."""

    name = "pin-parameters"

    def run(self, module: Module) -> None:
        named = named_layouts(module, "shard", Role.PARAMETER)
        open_axes = tuple(sorted(axis for axis in annotated_axes(module) if axis.name not in ROLES))
        layouts = {}
        for arg in (arg for arg in args_with(module.entry, Role.PARAMETER) if not arg.attrs.get("placed")):
            if arg.type.split_axes or arg in named:
                arg.attrs["pinned"] = True
                layouts[arg] = arg.type.dims if arg.type.split_axes else named[arg]
            elif open_axes:
                arg.attrs["open"] = open_axes
        set_layouts(module, layouts)
