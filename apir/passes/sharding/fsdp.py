"""Mark the parameters that `fsdp` shards between their uses. `shard-state` shards and gathers them later.

func @step(%w: f32[16, 64])           =>      func @step(%w: f32[16, 64] {rests_over = fsdp})
func @step(%w: f32[16, 64@fsdp])      =>      func @step(%w: f32[16, 64] {rests_over = fsdp, rests = [<16>, <64@fsdp>]})
"""

from apir.analysis.dependence import args_with
from apir.analysis.propagation import only_axes
from apir.ir.interface import Role
from apir.ir.module import Module
from apir.passes.sharding.annotations import PlanningPass, mesh_axis, set_layouts


class PlanFsdp(PlanningPass):
    """Mark parameters to be stored in shards over fsdp. Their types become those in which they are used."""

    name = "plan-fsdp"

    def run(self, module: Module) -> None:
        if (axis := mesh_axis(module, "fsdp")).size == 1:
            return
        in_use = {}
        for arg in args_with(module.entry, Role.PARAMETER):
            if axis in arg.type.split_axes:
                arg.attrs |= {"rests_over": axis, "rests": arg.type.dims}
                in_use[arg] = only_axes(arg.type.dims, set(arg.type.split_axes) - {axis})
            elif not arg.attrs.get("placed"):
                arg.attrs["rests_over"] = axis
        set_layouts(module, in_use)
