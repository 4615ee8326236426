"""Warn of each mesh axis that shards nothing. The IR does not change."""

from apir.dialect.placement import axes_in
from apir.errors import warn
from apir.ir import facts
from apir.ir.mesh import STAGE_AXIS, Axis
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.passes.sharding.annotations import annotated_values, preferred


class WarnIdleAxes(Pass):
    """Warn of each mesh axis whose ranks would all do the same work."""

    name = "warn-idle-axes"
    precedes = (facts.LAYOUTS_MATCH,)

    def run(self, module: Module) -> None:
        args = module.entry.args
        # Only the call that places the parameters warns: a short last batch is no mistake.
        if any(arg.attrs.get("placed") for arg in args):
            return
        layouts = [arg.attrs.get("otherwise", preferred(arg)) for arg in args]
        used = axes_in(*layouts, *annotated_values(module).values()) | {arg.attrs.get("rests_over") for arg in args}
        for name, size in module.mesh.items():
            if size > 1 and name != STAGE_AXIS and Axis(name, size) not in used:
                warn(
                    f"the mesh axis {name!r} splits nothing, so its ranks repeat each other's work; "
                    "name it in shard=, inputs= or apir.shard"
                )
