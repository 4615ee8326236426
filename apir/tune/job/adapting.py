"""A script's mesh and options under other settings. What the settings do not name stays, if it still can."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from apir.driver.settings import Settings
from apir.errors import Error
from apir.frontend.invocation import names_of
from apir.frontend.structure import flatten, leaf_paths
from apir.ir.mesh import DATA_AXES, MAX_MICROBATCHES, STAGE_AXIS, Mesh
from apir.passes.sharding.input_layouts import MICROBATCHES_PER_STAGE
from apir.schedule.named import placement_of
from apir.schedule.virtual_stages import DEFAULT_SCHEDULE, own_schedule, placement_for
from apir.strategy import Layouts, Strategy, options_for_passes, with_options
from apir.tensor.convert import full, map_tensors
from apir.tensor.sharded import ShardedTensor

_KIN = {"zero-bubble": "zbv", "zbv": "zero-bubble"}


def adapted(own: Mesh, strategy: Strategy, settings: Settings, is_trial: bool = False) -> tuple[Mesh, Strategy]:
    """Under `micro_batch_size`, `microbatches` waits for the batch."""
    mesh, options = settings.mesh_for(own), dict(settings.options)
    ranks = mesh.get(STAGE_AXIS, 1)
    if settings.micro_batch_size is not None:
        options["microbatches"] = None
    if "schedule" not in options:
        options |= _schedule(strategy, options, ranks, own.get(STAGE_AXIS, 1))
    elif "virtual_stages" not in options and not _suits(options["schedule"], strategy.virtual_stages):
        options["virtual_stages"] = None
    if is_trial and strategy.autotune:
        # Its own experiments would be timed too.
        options["autotune"] = False
    if "inputs" not in options:
        options["inputs"] = _on_all_data_axes(strategy.inputs, mesh)
    strategy = with_options(strategy, options)
    count = len(placement_for(options_for_passes(strategy), ranks))
    if "stages" not in options and strategy.stages is not None and len(strategy.stages) != count - 1:
        strategy = dataclasses.replace(strategy, stages=None)
    return mesh, strategy


def microbatch_count(mesh: Mesh, rows: int, size: int) -> int:
    """So that none has more than `size` rows."""
    own_rows = math.ceil(rows / math.prod(axis.size for axis in mesh.data_axes))
    return min(max(math.ceil(own_rows / size), 1), MAX_MICROBATCHES)


def cut_for(mesh: Mesh, strategy: Strategy, rows: int, size: int | None) -> Strategy:
    if size is None:
        return strategy
    count = microbatch_count(mesh, rows, size)
    return dataclasses.replace(strategy, microbatches=None if count == mesh.get(STAGE_AXIS, 1) == 1 else count)


def joined_count(mesh: Mesh, strategy: Strategy, batches: int, rows: int) -> int:
    """The micro-batches for so many joined batches, with `rows` in all: each is as small as in one batch alone."""
    stages = mesh.get(STAGE_AXIS, 1)
    each = strategy.microbatches or (MICROBATCHES_PER_STAGE * stages if stages > 1 else 1)
    return min(batches * each, microbatch_count(mesh, rows, 1))


def from_other_meshes(tree: Any, mesh: Mesh) -> Any:
    """With whole tensors for those that lie on another, as a batch does that is loaded for the script's own."""
    return map_tensors(lambda x: full(x) if isinstance(x, ShardedTensor) and x.world.mesh != mesh else x, tree)


def rows_of(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], strategy: Strategy
) -> tuple[int, list[Tensor]]:
    """A call's rows and its tensors. Rows lie where `inputs` says, or else are the leading size of most tensors."""
    tree, leaves = flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    for glob, layout in strategy.inputs.items():
        for dim in (dim for dim, entry in enumerate(layout) if set(_names(entry)) & set(DATA_AXES)):
            paths = [path for leaf, path in zip(leaves, leaf_paths(tree)) if isinstance(leaf, Tensor)]
            for name, tensor in zip(names_of(forward, paths), tensors):
                if fnmatchcase(name, glob) and dim < tensor.dim():
                    return tensor.shape[dim], tensors
    sizes = [len(tensor) for tensor in tensors if tensor.dim() and len(tensor) > 1]
    return Counter(sizes).most_common(1)[0][0] if sizes else 1, tensors


def _schedule(strategy: Strategy, options: dict[str, Any], ranks: int, own_ranks: int) -> dict[str, Any]:
    name, virtual = strategy.schedule, options.get("virtual_stages", strategy.virtual_stages)
    if not isinstance(name, str):
        try:
            is_kept = options.get("microbatches", 0) is not None
            if is_kept and own_schedule({**options, "schedule": name}, ranks):
                return {}
        except Error:
            pass
        name = DEFAULT_SCHEDULE
    if ranks == 1 < own_ranks:
        name, virtual = DEFAULT_SCHEDULE, options.get("virtual_stages")
    name = next((each for each in (name, _KIN.get(name)) if each and _suits(each, virtual)), "interleaved")
    return {"schedule": name, "virtual_stages": virtual}


def _suits(schedule: Any, virtual_stages: int | None) -> bool:
    try:
        return isinstance(schedule, str) and bool(placement_of(schedule, 1, virtual_stages))
    except Error:
        return False


def _on_all_data_axes(inputs: Layouts, mesh: Mesh) -> Layouts:
    """`inputs={"src": (None, "dp")}` says where the batch is, which `fsdp` must split too."""

    def widened(entry: Any, named: set[str]) -> Any:
        more = [axis.name for axis in mesh.data_axes if axis.name not in named]
        if not more or set(_names(entry)).isdisjoint(DATA_AXES):
            return entry
        names = [*_names(entry), *more]
        return (*(name for name in DATA_AXES if name in names), *(name for name in names if name not in DATA_AXES))

    return {
        glob: [widened(entry, {name for each in layout for name in _names(each)}) for entry in layout]
        for glob, layout in inputs.items()
    }


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
