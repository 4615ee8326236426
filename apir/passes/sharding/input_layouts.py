"""How the work on the inputs is split: the batch, its micro-batches and the sequence."""

from __future__ import annotations

import math
from fnmatch import fnmatchcase

from apir.analysis.dependence import args_with, computed_from, from_weights_alone
from apir.analysis.propagation import Propagation, SignatureGraph
from apir.cost import flops
from apir.dialect.placement import Layout
from apir.ir.annotation import layout_from_axes
from apir.ir.dims import Dim
from apir.ir.graph import Function, Op, Value
from apir.ir.mesh import DATA_AXES, Axis
from apir.ir.module import Module, Role
from apir.ir.sizes import Size, hint

MICROBATCHES_PER_STAGE = 4
_PROBE = Axis("probe", 2)


def named_layouts(module: Module, option: str, role: str) -> dict[Value, Layout]:
    """The layouts that an option gives by glob. Of several globs that match, the last counts."""
    layouts = {}
    for glob, axes in module.options.get(option, ()):
        for arg in args_with(module.entry, role):
            names = (arg.attrs.get("name", arg.name or ""), *arg.attrs.get("aliases", ()))
            if any(fnmatchcase(name, glob) for name in names):
                what = f"{option}={{{glob!r}: {axes}}}, for {names[0]}"
                layouts[arg] = layout_from_axes(module.mesh, arg.type.shape, axes, what)
    return layouts


def batch_layouts(module: Module) -> dict[Value, Layout]:
    """Dimension 0 is the batch in every input that has a batch's number of rows. The main batch comes first."""
    layouts = named_layouts(module, "inputs", Role.INPUT)
    unnamed = [arg for arg in args_with(module.entry, Role.INPUT) if arg not in layouts and arg.type.shape]
    axes = module.mesh.data_axes
    named_sizes = [dim.size for layout in layouts.values() for dim in layout if set(axes) & set(dim.axes)]
    for rows in named_sizes[:1] or _batch_sizes(module.entry, [arg for arg in unnamed if arg.uses]):
        for arg in (arg for arg in unnamed if arg.type.shape[0] == rows):
            is_free = rows > 1 and arg.type.axes.isdisjoint(axes) and not arg.type.dims[0].axes
            layouts[arg] = arg.type.with_dim(0, Dim.split(rows, *axes)).dims if is_free else arg.type.dims
    return layouts


def _batch_sizes(function: Function, inputs: list[Value]) -> list[int]:
    """Of inputs with different numbers of rows, those are batches whose rows go through products that no other's do."""
    sizes = list(dict.fromkeys(arg.type.shape[0] for arg in inputs))
    if len(sizes) < 2:
        return sizes
    graph, weights = SignatureGraph(op for op in function.ops if not op.is_backward), from_weights_alone(function)
    products = [op for op in graph.ops if flops.is_product(op) and not weights.isdisjoint(op.operands)]

    def products_reached(rows: int) -> set[Op]:
        seeds = [arg for arg in inputs if arg.type.shape[0] == rows]
        later = computed_from(function, seeds)
        flow = Propagation(graph, lambda value, dim: dim if value in later else None)
        flow.seed({arg: arg.type.replicated.with_dim(0, Dim.split(rows, _PROBE)).dims for arg in seeds}).run()
        return {op for op in products if op.results[0] in (later if rows == 1 else flow.layouts)}

    reached, covered, batches = {rows: products_reached(rows) for rows in sizes}, set[Op](), []
    # One row may be broadcast over the batch, so on equal terms the larger number wins.
    for rows in sorted(sizes, key=lambda rows: (-sum(map(flops.work, reached[rows])), rows == 1)):
        if reached[rows] - covered:
            batches.append(rows)
            covered |= reached[rows] if rows > 1 else set()
    return sorted(batches, key=lambda rows: rows == 1) or [sizes[0] if sizes[0] > 1 else sizes[1]]


def with_microbatches(module: Module, layouts: dict[Value, Layout], count: int | None) -> dict[Value, Layout]:
    """Innermost on the batch, so that each rank cuts up its own rows. It sets the module's number of micro-batches."""
    batch = {arg: _dim_named(module, arg, DATA_AXES) or 0 for arg, layout in layouts.items() if layout}
    batch = {arg: index for arg, index in batch.items() if layouts[arg][index].size > 1}
    if not batch:
        return layouts
    main = next(layouts[arg][index] for arg, index in batch.items())
    batch = {arg: index for arg, index in batch.items() if layouts[arg][index].size == main.size}
    if count is None:
        rows = hint(main.local_size(dict.fromkeys(module.mesh, 0)))
        if isinstance(main.size, Size):
            rows = max(main.size.hint // math.prod(axis.size for axis in main.axes), 1)
        count = min(rows, MICROBATCHES_PER_STAGE * module.stage_count) if module.stage_count > 1 else 1
    module.microbatches = count
    return layouts | {arg: _finer(layouts[arg], index, module.microbatch_axis) for arg, index in batch.items()}


def with_sequence(module: Module, layouts: dict[Value, Layout], axis: Axis) -> dict[Value, Layout]:
    """The sequence follows the batch in ids and in rows of vectors. Where `inputs` puts the batch second, it leads."""
    split = dict(layouts)
    for arg, layout in layouts.items():
        index = _dim_named(module, arg, ("sp",))
        if index is None and (len(layout) == 3 or (len(layout) == 2 and not arg.type.dtype.is_floating_point)):
            index = 0 if _dim_named(module, arg, DATA_AXES) == 1 else 1
        if index is not None and layout[index].size > 1 and all(axis not in dim.axes for dim in layout):
            split[arg] = _finer(layout, index, axis)
    return split


def _finer(layout: Layout, index: int, axis: Axis) -> Layout:
    dim = layout[index]
    finer = Dim.split(dim.size, *dim.axes, axis) if dim == Dim.split(dim.size, *dim.axes) else dim
    return (*layout[:index], finer, *layout[index + 1 :])


def _dim_named(module: Module, arg: Value, names: tuple[str, ...]) -> int | None:
    """Where `inputs` names one of these axes, even if the mesh has only one rank along it."""
    for glob, axes in reversed(module.options.get("inputs", ())):
        if fnmatchcase(arg.attrs.get("name", arg.name or ""), glob):
            entries = [entry if isinstance(entry, tuple) else (entry,) for entry in axes]
            return next((index for index, entry in enumerate(entries) if set(entry) & set(names)), None)
    return None
