"""Layouts as users write them: one entry for each dimension."""

from collections.abc import Sequence
from typing import Any

from apir.errors import Error
from apir.ir.dims import Dim
from apir.ir.mesh import STAGE_AXIS, Axis, Mesh


def axis_names(rank: int, axes: Any, what: str) -> list[tuple[str, ...]]:
    """The names that split each dimension, checked as far as is possible without a mesh."""
    if not isinstance(axes, tuple | list):
        raise Error(f'{what}: a layout has one entry for each dimension, like ("tp", None); got {axes!r}')
    if len(axes) != rank:
        raise Error(f"{what}: {tuple(axes)} has {len(axes)} entries, but the tensor has {rank} dimensions")
    entries = [() if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,) for entry in axes]
    names = [name for entry in entries for name in entry]
    for name in names:
        if not isinstance(name, str):
            raise Error(f"{what}: an entry is None, an axis name or a tuple of axis names; got {name!r}")
        if names.count(name) > 1:
            raise Error(f"{what}: {tuple(axes)} uses the axis {name!r} twice; an axis can split only one dimension")
    return entries


def layout_from_axes(mesh: Mesh, shape: Sequence[int], axes: Any, what: str) -> tuple[Dim, ...]:
    """`what` begins each error's message. A dimension of size 1 stays whole, since it may be broadcast."""
    entries = axis_names(len(shape), axes, what)
    for name in (name for entry in entries for name in entry):
        if name not in mesh:
            raise Error(f"{what}: there is no axis {name!r} in {mesh!r}")
        if name == STAGE_AXIS:
            raise Error(f"{what}: the axis {name!r} splits layers, not dimensions; use the option stages=")
    return tuple(
        Dim.split(size, *(Axis(name, mesh[name]) for name in entry)) if size > 1 else Dim.unsharded(size)
        for size, entry in zip(shape, entries)
    )
