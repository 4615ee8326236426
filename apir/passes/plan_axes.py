"""Turn the roles of axes into annotations, and add the micro-batch axis. No later pass knows what `dp` or `tp` means.

func @step(%x: f32[8, 16],                          func @step(%x: f32[8, 16] {prefer = [<8@(dp,mb)>, <16>]},
           %up: f32[16, 64] {role = "parameter"})   =>         %up: f32[16, 64@tp] {role = "parameter"})

An input keeps its type, since every rank is given all of it: `prefer` says how to split the work on it. A parameter's
`open` lists the axes over which the user's annotations may still spread to it.
"""

from __future__ import annotations

from dataclasses import dataclass
from fnmatch import fnmatchcase

from apir.dialect.placement import Layout
from apir.errors import warn
from apir.ir.annotation import layout_from_axes
from apir.ir.builder import Rebuild
from apir.ir.dims import Dim
from apir.ir.graph import Value
from apir.ir.mesh import STAGE_AXIS, Axis
from apir.ir.module import Module, Role
from apir.ir.pipeline import Pass
from apir.ir.types import TensorType
from apir.passes import facts
from apir.passes.dependence import args_with
from apir.passes.options import positive_option
from apir.passes.tensor_parallel import plan_weights

MICROBATCHES_PER_STAGE = 4
MAX_MICROBATCHES = 4096


@dataclass
class PlanAxes(Pass):
    """Turn the roles of dp and tp, and the options shard and inputs, into annotations."""

    name = "plan-axes"
    needs = (facts.CANONICAL,)
    guarantees = (facts.AXES_PLANNED,)
    precedes = (facts.AXES_PLANNED, facts.LAYOUTS_MATCH)

    microbatches: int | None = None

    def run(self, module: Module) -> None:
        preferred = _input_layouts(module)
        _add_microbatches(module, preferred, positive_option(self, module, "microbatches", MAX_MICROBATCHES))
        types, open_axes = _parameter_types(module)
        rebuild = Rebuild(module.entry, types)
        for arg, layout in preferred.items():
            if layout != arg.type.dims:
                rebuild.values[arg].attrs["prefer"] = layout
        for arg, axes in open_axes.items():
            rebuild.values[arg].attrs["open"] = axes
        for op in module.entry.ops:
            rebuild.copy(op)
        module.entry = rebuild.finish()
        _warn_of_idle_axes(module)


def _warn_of_idle_axes(module: Module) -> None:
    """Only at the call that places the parameters: a short last batch is no mistake."""
    function = module.entry
    if any(arg.attrs.get("placed") for arg in function.args):
        return
    layouts = [arg.attrs.get("prefer", arg.type.dims) for arg in function.args]
    layouts += [op.result.type.dims for op in function.ops if op.name == "dist.reshard"]
    used = {axis.name for layout in layouts for dim in layout for axis in dim.axes}
    for name, size in module.mesh.items():
        if size > 1 and name != STAGE_AXIS and name not in used:
            warn(
                f"the mesh axis {name!r} splits nothing, so its ranks repeat each other's work; "
                "name it in shard=, inputs= or apir.shard"
            )


def _named_layouts(module: Module, option: str, role: str) -> dict[Value, Layout]:
    """The layouts that an option gives by glob. Of several globs that match, the last counts."""
    layouts = {}
    for glob, axes in module.options.get(option, ()):
        for arg in args_with(module.entry, role):
            names = (arg.attrs.get("name", arg.name or ""), *arg.attrs.get("aliases", ()))
            if any(fnmatchcase(name, glob) for name in names):
                what = f"{option}={{{glob!r}: {axes}}}, for {names[0]}"
                layouts[arg] = layout_from_axes(module.mesh, arg.type.shape, axes, what)
    return layouts


def _input_layouts(module: Module) -> dict[Value, Layout]:
    """Dimension 0 of the first input is the batch, and so is that of every input with as many rows."""
    layouts = _named_layouts(module, "inputs", Role.INPUT)
    unnamed = [arg for arg in args_with(module.entry, Role.INPUT) if arg not in layouts and arg.type.shape]
    data_axis = Axis("dp", module.mesh.get("dp", 1))
    named_batch = [dim.size for layout in layouts.values() for dim in layout if data_axis in dim.axes]
    rows = next(iter(named_batch + [arg.type.shape[0] for arg in unnamed if arg.uses and arg.type.shape[0] > 1]), 0)
    for arg in unnamed:
        if arg.type.shape[0] == rows > 1:
            free = data_axis not in arg.type.axes and not arg.type.dims[0].axes
            layouts[arg] = arg.type.with_dim(0, Dim.split(rows, data_axis)).dims if free else arg.type.dims
    return layouts


def _add_microbatches(module: Module, layouts: dict[Value, Layout], count: int | None) -> None:
    """Innermost on the batch, so that each rank cuts up its own rows."""
    batch = {arg: _batch_dim(module, arg, layout) for arg, layout in layouts.items() if layout}
    batch = {arg: index for arg, index in batch.items() if layouts[arg][index].size > 1}
    if not batch:
        return
    if count is None:
        arg, index = next(iter(batch.items()))
        rows = layouts[arg][index].local_size(dict.fromkeys(module.mesh, 0))
        count = min(rows, MICROBATCHES_PER_STAGE * module.stage_count) if module.stage_count > 1 else 1
    module.microbatches = count
    for arg, index in batch.items():
        dim = layouts[arg][index]
        if dim == Dim.split(dim.size, *dim.axes):
            finer = Dim.split(dim.size, *dim.axes, module.microbatch_axis)
            layouts[arg] = (*layouts[arg][:index], finer, *layouts[arg][index + 1 :])


def _batch_dim(module: Module, arg: Value, layout: Layout) -> int:
    """Where `inputs` names dp, even if the mesh has only one rank along it."""
    for glob, axes in reversed(module.options.get("inputs", ())):
        if fnmatchcase(arg.attrs.get("name", arg.name or ""), glob):
            return next(
                (i for i, entry in enumerate(axes) if "dp" in (entry if isinstance(entry, tuple) else [entry])), 0
            )
    return 0


def _parameter_types(module: Module) -> tuple[dict[Value, TensorType], dict[Value, tuple[Axis, ...]]]:
    parameters = args_with(module.entry, Role.PARAMETER)
    named = _named_layouts(module, "shard", Role.PARAMETER)
    fixed = named | {arg: arg.type.dims for arg in parameters if arg.attrs.get("placed") or arg.type.split_axes}
    marked = {op.result: op.result.type.dims for op in module.entry.ops if op.name == "dist.reshard"}
    annotations = [*named.values(), *marked.values(), *_named_layouts(module, "inputs", Role.INPUT).values()]
    annotated_axes = {axis for layout in annotations for dim in layout for axis in dim.axes}

    planned: dict[Value, Layout] = {}
    tensor_axis = Axis("tp", module.mesh.get("tp", 1))
    if tensor_axis.size > 1 and len(fixed) < len(parameters):
        seeds = {value: _only(layout, tensor_axis) for value, layout in (fixed | marked).items()}
        planned = plan_weights(module.entry, tensor_axis, seeds)
    layouts = planned | fixed

    spreading = tuple(sorted(axis for axis in annotated_axes if axis.name not in ("dp", "tp")))
    open_axes = {arg: spreading for arg in parameters if arg not in fixed and spreading}
    return {arg: arg.type.with_dims(layout) for arg, layout in layouts.items()}, open_axes


def _only(layout: Layout, axis: Axis) -> Layout:
    return tuple(dim.only({axis}) or Dim.whole(dim.size) for dim in layout)
