"""The kinds of mesh to try, each with its profile. Meshes that differ only in `dp` against `fsdp` are of one kind."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from apir.analysis.dependence import args_with
from apir.cost.cluster import Cluster
from apir.errors import Error
from apir.ir.mesh import EXPERT_AXIS, STAGE_AXIS, Mesh
from apir.ir.module import Role
from apir.passes.sharding.plan_axes import ROLES
from apir.passes.sharding.solver.factors import probe_sizes
from apir.planner.outline import Outline
from apir.planner.profile import Profile
from apir.planner.segments import Parameters, Segments
from apir.planner.space import Space, divisors, mesh_of, shapes
from apir.planner.subject import Subject
from apir.schedule.virtual_stages import DEFAULT_SCHEDULE, placement_for
from apir.strategy import Strategy

_WITHOUT_PIPELINE = {"schedule": DEFAULT_SCHEDULE, "virtual_stages": None, "stages": None, "recompute": None}


class Kind(NamedTuple):
    mesh: Mesh
    """With `dp` for both."""
    meshes: list[Mesh]
    """The one that splits its state the most is last."""
    sequence_parallel: bool
    profile: Profile
    parameters: Parameters

    @property
    def rows(self) -> int:
        """Those that the fullest rank has to cut into micro-batches."""
        return -(-self.profile.rows // math.prod(self.mesh.get(name, 1) for name in self.profile.row_axes))


class Kinds:
    def __init__(self, subject: Subject, space: Space, strategy: Strategy, cluster: Cluster, mesh: Mesh | None) -> None:
        self._subject, self._space, self._strategy, self._cluster, self._given = subject, space, strategy, cluster, mesh
        self.outline = Outline(subject.function)
        self.trains = any(op.is_backward for op in self.outline.short.function.ops)
        self._probes = dict(zip(("mb", "dp", "tp", "sp", "ep", "fsdp"), probe_sizes(subject.function)))
        self._has_free_axes = any(name not in ROLES and size > 1 for name, size in (mesh or {}).items())
        self._merges = not self._has_free_axes and subject.named_axes.isdisjoint(("dp", "fsdp"))
        self._profiles: dict[tuple[Mesh, bool], tuple[Profile, Parameters] | None] = {}
        self._segments: dict[tuple[Mesh, bool], Segments] = {}
        self.errors: list[Error] = []
        """Why some kinds cannot run the model."""

    def __iter__(self) -> Iterator[Kind]:
        for sizes in [dict(self._given)] if self._given is not None else self._shapes():
            meshes = [self._given] if self._given is not None else self._meshes(sizes)
            may_split = sizes.get("tp", 1) > 1
            for sequence_parallel in self._space.values("sequence_parallel", (False, True) if may_split else (False,)):
                if (kind := self.of(sizes, sequence_parallel)) is not None:
                    yield kind._replace(meshes=meshes)

    def of(self, mesh: Mapping[str, int], sequence_parallel: bool) -> Kind | None:
        """None if the passes refuse it."""
        sizes = dict(mesh)
        if self._merges:
            sizes["dp"] = sizes.get("dp", 1) * sizes.pop("fsdp", 1)
        found = self._profile(sizes, sequence_parallel)
        return found and Kind(Mesh(**sizes), [Mesh(**mesh)], sequence_parallel, *found)

    def segments(self, kind: Kind, count: int) -> Segments:
        if count == 1 and (known := self._segments.get((kind.mesh, kind.sequence_parallel))):
            return known
        segments = Segments(self.outline, kind.profile, kind.parameters, kind.mesh, count, self._cluster)
        return self._segments.setdefault((kind.mesh, kind.sequence_parallel), segments) if count == 1 else segments

    def stage_count(self, kind: Kind, options: Mapping[str, Any]) -> int:
        return len(placement_for(options, kind.mesh.get(STAGE_AXIS, 1)))

    def _shapes(self) -> list[dict[str, int]]:
        """Without `tp`, `sp` or `ep` if it would split nothing, and with no more pipeline ranks than segments."""
        named, devices = self._subject.named_axes, self._cluster.devices
        data = [name for name in ("dp", "fsdp") if name in named] or ["dp"]
        others = [name for name in ROLES if name not in ("dp", "fsdp", STAGE_AXIS) and devices > 1]
        axes = [*data, *(name for name in others if self._is_useful(name, data[0])), STAGE_AXIS]
        return [sizes for sizes in shapes(devices, axes) if sizes[STAGE_AXIS] <= self.outline.size]

    def _is_useful(self, name: str, data: str) -> bool:
        if name == EXPERT_AXIS and not any(
            len(arg.type.shape) > 2 for arg in args_with(self._subject.function, Role.PARAMETER)
        ):
            return False
        if (found := self._profile({data: 2, name: 2}, self._strategy.sequence_parallel)) is None:
            return False
        if name == EXPERT_AXIS:
            return any(axis.name == name for number in found[1].numbers for axis in found[0].arguments[number].axes)
        return name in found[0].used_axes

    def _meshes(self, sizes: Mapping[str, int]) -> list[Mesh]:
        named = self._subject.named_axes
        if not self._merges:
            return [mesh_of(sizes, named)]
        return [mesh_of({**sizes, "dp": sizes["dp"] // each, "fsdp": each}, named) for each in divisors(sizes["dp"])]

    def _profile(self, sizes: Mapping[str, int], sequence_parallel: bool) -> tuple[Profile, Parameters] | None:
        """What the solver chooses for free axes depends on all sizes, so beside those there are no probes."""
        probed = dict.fromkeys(self._subject.named_axes, 1) | ({"dp": self._probes["dp"]} if self._merges else {})
        for name, size in sizes.items():
            if size > 1 and name != STAGE_AXIS:
                probed[name] = size if self._has_free_axes else self._probes[name]
        key = Mesh(**dict(sorted(probed.items())) if not self._has_free_axes else probed), sequence_parallel
        if key not in self._profiles:
            self._profiles[key] = None
            for count in (self._probes["mb"], 1):
                options = _WITHOUT_PIPELINE | {"microbatches": count, "sequence_parallel": sequence_parallel}
                try:
                    strategy = dataclasses.replace(self._strategy, **options)  # type: ignore[arg-type]
                    module = self._subject.propagated(self.outline.short.function, key[0], strategy)
                    profile = Profile(module, self.outline.short.tag_count)
                except Error as error:
                    self.errors += [error] if count == 1 else []
                    continue
                self._profiles[key] = profile, Parameters(self.outline, profile, strategy.reduce_dtype)  # type: ignore[arg-type]
                break
        return self._profiles[key]
