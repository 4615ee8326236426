"""What the passes of `plan-axes` share. They write annotations, so no later pass knows what `dp` or `tp` means.

A parameter's layout is its type. An input keeps its type, since every rank is given all of it. The rest is in the
attributes of the entry function's arguments:

prefer      how to shard the work on an input
otherwise   how to shard further the work that all ranks of an axis would repeat
pinned      the user chose this parameter's layout; `placed` says that an earlier call did
open        the axes over which the user's annotations may still propagate to a parameter
rests_over  the axis that shards a parameter between its uses; `rests` is that layout, if it is settled
"""

from __future__ import annotations

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Literal

from apir.analysis.dependence import args_with, computed_from, from_weights_alone
from apir.analysis.propagation import Propagation, SignatureGraph
from apir.cost.ops import relative_cost
from apir.dialect.experts import computes
from apir.dialect.placement import Layout, axes_in
from apir.ir import facts
from apir.ir.builder import reinfer_types
from apir.ir.dims import Dim, layout_from_axes
from apir.ir.graph import Function, Op, Value
from apir.ir.interface import Role
from apir.ir.mesh import DATA_AXES, STAGE_AXIS, Axis
from apir.ir.module import Module
from apir.ir.pass_manager import Pass
from apir.ir.traits import Trait

ROLES = (STAGE_AXIS, *DATA_AXES, "sp", "tp")
"""The axes whose names say what they shard."""
_PROBE = Axis("probe", 2)


class PlanningPass(Pass):
    """A member of `plan-axes`."""

    needs = (facts.CANONICAL,)
    precedes = (facts.AXES_PLANNED, facts.LAYOUTS_MATCH)


def mesh_axis(module: Module, name: str) -> Axis:
    """It has size 1 if the mesh lacks it."""
    return Axis(name, module.mesh.get(name, 1))


def named_layouts(module: Module, option: Literal["shard", "inputs"], role: Role) -> dict[Value, Layout]:
    """The layouts that an option gives by glob. Of several globs that match, the last counts."""
    layouts = {}
    for glob, axes in module.options.get(option, ()):
        for arg in args_with(module.entry, role):
            names = (arg.attrs.get("name", arg.name or ""), *arg.attrs.get("aliases", ()))
            if any(fnmatchcase(name, glob) for name in names):
                what = f"{option}={{{glob!r}: {axes}}}, for {names[0]}"
                layouts[arg] = layout_from_axes(module.mesh, arg.type.shape, axes, what)
    return layouts


def annotated_values(module: Module) -> dict[Value, Layout]:
    """The results of `apir.shard`."""
    return {op.result: op.result.type.dims for op in module.walk() if op.has_trait(Trait.RESHARD)}


def annotated_axes(module: Module) -> set[Axis]:
    """Those that the user names in `shard=`, `inputs=` or `apir.shard`."""
    named = named_layouts(module, "shard", Role.PARAMETER) | named_layouts(module, "inputs", Role.INPUT)
    return axes_in(*named.values(), *annotated_values(module).values())


def is_pinned(parameter: Value) -> bool:
    return bool(parameter.attrs.get("pinned") or parameter.attrs.get("placed"))


def set_layouts(module: Module, layouts: Mapping[Value, Layout]) -> None:
    """Give these arguments other layouts. If any differs, that replaces the entry function and all its values."""
    if types := {arg: arg.type.with_dims(layout) for arg, layout in layouts.items() if layout != arg.type.dims}:
        module.entry = reinfer_types(module.entry, types)


def preferred(arg: Value) -> Layout:
    return arg.attrs.get("prefer", arg.type.dims)


def set_preferred(layouts: Mapping[Value, Layout]) -> None:
    for arg, layout in layouts.items():
        if layout != arg.type.dims:
            arg.attrs["prefer"] = layout


def preferred_batch_layouts(module: Module) -> dict[Value, Layout]:
    """The inputs that `batch_layouts` finds, with what earlier passes prefer for them."""
    return {arg: preferred(arg) for arg in batch_layouts(module)}


def batch_layouts(module: Module) -> dict[Value, Layout]:
    """Dimension 0 is the batch in every input that has a batch's number of samples. The main batch comes first."""
    layouts = named_layouts(module, "inputs", Role.INPUT)
    unnamed = [arg for arg in args_with(module.entry, Role.INPUT) if arg not in layouts and arg.type.shape]
    axes = module.mesh.data_axes
    named_sizes = [dim.size for layout in layouts.values() for dim in layout if set(axes) & set(dim.axes)]
    for samples in named_sizes[:1] or _batch_sizes(module.entry, [arg for arg in unnamed if arg.uses]):
        for arg in (arg for arg in unnamed if arg.type.shape[0] == samples):
            is_free = samples > 1 and arg.type.axes.isdisjoint(axes) and not arg.type.dims[0].axes
            layouts[arg] = arg.type.with_dim(0, Dim.split(samples, *axes)).dims if is_free else arg.type.dims
    return layouts


def _batch_sizes(function: Function, inputs: list[Value]) -> list[int]:
    """Of inputs that differ in dimension 0, those are batches whose samples reach matmuls that no other's do."""
    sizes = list(dict.fromkeys(arg.type.shape[0] for arg in inputs))
    if len(sizes) < 2:
        return sizes
    graph, weights = SignatureGraph(op for op in function.ops if not op.is_backward), from_weights_alone(function)
    matmuls = [op for op in graph.ops if computes(op, Trait.CONTRACTION) and not weights.isdisjoint(op.operands)]

    def matmuls_reached(samples: int) -> set[Op]:
        seeds = [arg for arg in inputs if arg.type.shape[0] == samples]
        later = computed_from(function, seeds)
        propagation = Propagation(graph, lambda value, dim: dim if value in later else None)
        propagation.seed({arg: arg.type.replicated.with_dim(0, Dim.split(samples, _PROBE)).dims for arg in seeds}).run()
        return {op for op in matmuls if op.results[0] in (later if samples == 1 else propagation.layouts)}

    reached, covered, batches = {samples: matmuls_reached(samples) for samples in sizes}, set[Op](), []
    # One sample may be broadcast over the batch, so on equal terms the larger number wins.
    for samples in sorted(sizes, key=lambda samples: (-sum(map(relative_cost, reached[samples])), samples == 1)):
        if reached[samples] - covered:
            batches.append(samples)
            covered |= reached[samples] if samples > 1 else set()
    return sorted(batches, key=lambda samples: samples == 1) or [sizes[0] if sizes[0] > 1 else sizes[1]]


def with_sequence(module: Module, layouts: dict[Value, Layout], axis: Axis) -> dict[Value, Layout]:
    """The sequence follows the batch in token ids and in embeddings. Where `inputs` puts the batch second, it leads."""
    split = dict(layouts)
    for arg, layout in layouts.items():
        index = dim_named(module, arg, ("sp",))
        if index is None and (len(layout) == 3 or (len(layout) == 2 and not arg.type.dtype.is_floating_point)):
            index = 0 if dim_named(module, arg, DATA_AXES) == 1 else 1
        if index is not None and layout[index].size > 1 and all(axis not in dim.axes for dim in layout):
            split[arg] = split_further(layout, index, axis)
    return split


def split_further(layout: Layout, index: int, axis: Axis) -> Layout:
    dim = layout[index]
    finer = Dim.split(dim.size, *dim.axes, axis) if dim == Dim.split(dim.size, *dim.axes) else dim
    return (*layout[:index], finer, *layout[index + 1 :])


def dim_named(module: Module, arg: Value, names: tuple[str, ...]) -> int | None:
    """Where `inputs` names one of these axes, even if the mesh has only one rank along it."""
    for glob, axes in reversed(module.options.get("inputs", ())):
        if fnmatchcase(arg.attrs.get("name", arg.name or ""), glob):
            entries = [entry if isinstance(entry, tuple) else (entry,) for entry in axes]
            return next((index for index, entry in enumerate(entries) if set(entry) & set(names)), None)
    return None
