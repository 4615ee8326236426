"""Turn the roles of axes into annotations, and add the micro-batch axis. No later pass knows what `dp` or `tp` means.

func @step(%x: f32[8, 16],                          func @step(%x: f32[8, 16] {prefer = [<8@(dp,mb)>, <16>]},
           %up: f32[16, 64] {role = "parameter"})   =>         %up: f32[16, 64@tp] {role = "parameter"})

An input keeps its type, since every rank is given all of it: `prefer` says how to split the work on it, and `otherwise`
how to split further what all ranks of an axis would repeat. A parameter's `open` lists the axes over which the user's
annotations may still spread to it. `rests_over` is an axis that splits it between uses, and `rests` that layout, if it
is settled. An axis with neither a role nor an annotation is free, and `solver` chooses what it splits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from apir.analysis.dependence import args_with
from apir.analysis.propagation import only_axes
from apir.dialect.placement import Layout, axes_in
from apir.errors import warn
from apir.ir import facts
from apir.ir.builder import Rebuild
from apir.ir.graph import Value
from apir.ir.mesh import DATA_AXES, MAX_MICROBATCHES, STAGE_AXIS, Axis
from apir.ir.module import Module, Role
from apir.ir.pipeline import Pass
from apir.passes.options import option, positive_option
from apir.passes.sharding.expert_parallel import divide_experts
from apir.passes.sharding.input_layouts import batch_layouts, named_layouts, with_microbatches, with_sequence
from apir.passes.sharding.solver.free_axes import solve_free_axes
from apir.passes.sharding.tensor_parallel import plan_weights
from apir.schedule.virtual_stages import own_schedule

ROLES = (STAGE_AXIS, *DATA_AXES, "sp", "tp")


@dataclass
class PlanAxes(Pass):
    """Turn the roles of dp, fsdp, ep, sp and tp, and shard= and inputs=, into annotations; solve the rest."""

    name = "plan-axes"
    needs = (facts.CANONICAL,)
    guarantees = (facts.AXES_PLANNED,)
    precedes = (facts.AXES_PLANNED, facts.LAYOUTS_MATCH)

    microbatches: int | None = None
    sequence_parallel: bool | None = None

    def run(self, module: Module) -> None:
        if (own := own_schedule(module.options, module.stage_count)) is not None:
            module.options["microbatches"] = own.microbatches
        count = positive_option(self, module, "microbatches", MAX_MICROBATCHES)
        preferred = with_sequence(module, with_microbatches(module, batch_layouts(module), count), _axis(module, "sp"))
        otherwise = preferred
        if option(self, module, "sequence_parallel"):
            otherwise = with_sequence(module, preferred, _axis(module, "tp"))
        given, free = _given_layouts(module), free_axes(module)
        layouts, attrs = _plan_parameters(module, given)
        for arg, layout in preferred.items():
            attrs[arg] = {"prefer": layout} if layout != arg.type.dims else {}
            attrs[arg] |= {"otherwise": otherwise[arg]} if otherwise[arg] != layout else {}
        rebuild = Rebuild(module.entry, {arg: arg.type.with_dims(layout) for arg, layout in layouts.items()})
        for arg, added in attrs.items():
            rebuild.values[arg].attrs |= added
        for op in module.entry.ops:
            rebuild.copy(op)
        module.entry = rebuild.finish()
        divide_experts(module)
        if free:
            settled = {new for old, new in zip(rebuild.old.args, module.entry.args) if old in given}
            module.entry = solve_free_axes(module, free, {*settled, *named_layouts(module, "inputs", Role.INPUT)})
        _warn_of_idle_axes(module)


def free_axes(module: Module) -> list[Axis]:
    """A parameter that an earlier call placed is no annotation: the rest of each call is still to be chosen."""
    typed = [arg.attrs.get("prefer", arg.type.dims) for arg in module.entry.args if not arg.attrs.get("placed")]
    taken = _annotated_axes(module) | axes_in(*typed)
    axes = [Axis(name, size) for name, size in module.mesh.items() if size > 1 and name not in ROLES]
    return [axis for axis in axes if axis not in taken]


def _annotated_axes(module: Module) -> set[Axis]:
    named = named_layouts(module, "shard", Role.PARAMETER) | named_layouts(module, "inputs", Role.INPUT)
    return axes_in(*named.values(), *_marked(module).values())


def _marked(module: Module) -> dict[Value, Layout]:
    return {op.result: op.result.type.dims for op in module.walk() if op.name == "dist.reshard"}


def _given_layouts(module: Module) -> dict[Value, Layout]:
    """Those of parameters, from the user or from an earlier call."""
    typed = [arg for arg in args_with(module.entry, Role.PARAMETER) if arg.attrs.get("placed") or arg.type.split_axes]
    return named_layouts(module, "shard", Role.PARAMETER) | {arg: arg.type.dims for arg in typed}


def _plan_parameters(
    module: Module, given: dict[Value, Layout]
) -> tuple[dict[Value, Layout], dict[Value, dict[str, Any]]]:
    """The layouts in which parameters are used, and their new attributes."""
    parameters = args_with(module.entry, Role.PARAMETER)
    tensor_axis, state_axis = _axis(module, "tp"), _axis(module, "fsdp")
    fixed = {arg: only_axes(layout, axes_in(layout) - {state_axis}) for arg, layout in given.items()}

    planned: dict[Value, Layout] = {}
    if tensor_axis.size > 1 and len(fixed) < len(parameters):
        seeds = {value: only_axes(layout, {tensor_axis}) for value, layout in (fixed | _marked(module)).items()}
        planned = plan_weights(module.entry, tensor_axis, seeds)

    spreading = tuple(sorted(axis for axis in _annotated_axes(module) if axis.name not in ROLES))
    attrs: dict[Value, dict[str, Any]] = {arg: {} for arg in parameters}
    for arg in parameters:
        if arg not in fixed and spreading:
            attrs[arg]["open"] = spreading
        if arg in given and given[arg] != fixed[arg]:
            attrs[arg] |= {"rests_over": state_axis, "rests": given[arg]}
        elif state_axis.size > 1 and not arg.attrs.get("placed"):
            attrs[arg]["rests_over"] = state_axis
    return planned | fixed, attrs


def _warn_of_idle_axes(module: Module) -> None:
    """Only at the call that places the parameters: a short last batch is no mistake."""
    function = module.entry
    if any(arg.attrs.get("placed") for arg in function.args):
        return
    layouts = [arg.attrs.get("otherwise", arg.attrs.get("prefer", arg.type.dims)) for arg in function.args]
    layouts += [op.result.type.dims for op in module.walk() if op.name == "dist.reshard"]
    used = axes_in(*layouts) | {arg.attrs["rests_over"] for arg in function.args if "rests_over" in arg.attrs}
    for name, size in module.mesh.items():
        if size > 1 and name != STAGE_AXIS and Axis(name, size) not in used:
            warn(
                f"the mesh axis {name!r} splits nothing, so its ranks repeat each other's work; "
                "name it in shard=, inputs= or apir.shard"
            )


def _axis(module: Module, name: str) -> Axis:
    return Axis(name, module.mesh.get(name, 1))
