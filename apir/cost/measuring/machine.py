"""The cluster that this job runs on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch

from apir.comm import World, world_for
from apir.comm.embedded import EmbeddedWorld
from apir.cost.cluster import Cluster, Traits
from apir.cost.measuring.device import device_figures, time_device
from apir.cost.measuring.links import link_figures, time_links
from apir.cost.transfers import NETWORK_LATENCY
from apir.ir.mesh import Mesh, launched

_WHAT = "measuring the cluster"
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_K = TypeVar("_K", bound=Hashable)
_latest: dict[str, Cluster] = {}


def measure(device: torch.device | None) -> Cluster:
    size = (launched() or (0, 1))[1]
    mesh = Mesh(dp=size)
    device = device or mesh.device
    _latest[device.type] = _measure(world_for(mesh, None, device) if size > 1 else None, device)
    return _latest[device.type]


def cluster_at_hand(devices: int, device: torch.device) -> Cluster:
    """The last one measured, or else one of devices like this process's. It never communicates."""
    if device.type not in _latest:
        _latest[device.type] = _measure(None, device)
    known = _latest[device.type]
    return known if known.devices >= devices else dataclasses.replace(known, devices=devices, devices_per_node=devices)


def _measure(world: World | None, device: torch.device) -> Cluster:
    nodes: Sequence[Hashable] = world.nodes() if world else [0]
    per_node = min(Counter(nodes).values())
    with _plain_tensors(device):
        if world:
            world.meet(_WHAT)
        probes, seconds = time_device(device)
        figures = device_figures(probes, _agreed(world, seconds), device.type == "cpu")
        del probes
        inside, across = _links(world, nodes, per_node, device)
    traits = figures.pop("traits") | {"overlap": (across or inside)["overlap"]}
    traits |= {name: traits[name] | inside[name] for name in ("speeds", "overheads")}
    memory = _memory(device, max(Counter(nodes).values()))
    return Cluster(
        devices=len(nodes),
        devices_per_node=per_node,
        memory=min(world.gather_objects(memory, _WHAT)) if world else memory,
        bandwidth=inside["bandwidth"],
        network_bandwidth=(across or inside)["bandwidth"],
        latency=inside["latency"] / (NETWORK_LATENCY if inside is across else 1),
        traits=Traits(**traits),
        **figures,
    )


def _links(
    world: World | None, nodes: Sequence[Hashable], per_node: int, device: torch.device
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Inside a node, and between nodes. A process alone has only copies in its memory to go by."""
    if world is None:
        times = time_links(EmbeddedWorld(Mesh(dp=2)), dict.fromkeys((0, 1), (0, 1)), device)
        # One thread did the work of both.
        return link_figures({key: each / 2 for key, each in times.items()}, 2, device) | {"overlap": 0.0}, None
    table = [[rank for rank, own in enumerate(nodes) if own == node][:per_node] for node in dict.fromkeys(nodes)]
    if len(table) * per_node == len(nodes):
        # A backend's own collectives serve the groups of a mesh.
        world = world_for(Mesh(dp=len(table), tp=per_node), None, device)
    found = []
    for groups in (list(map(tuple, table)), list(zip(*table))):
        if len(groups[0]) > 1:
            own = next((group for group in groups if world.ranks[0] in group), None)
            times = time_links(world, {world.ranks[0]: own}, device) if own else {}
            found.append(link_figures(_agreed(world, times), len(groups[0]), device))
    return found[0], found[-1] if len(table) > 1 else None


def _agreed(world: World | None, seconds: Mapping[_K, float]) -> dict[_K, float]:
    """The mean over the ranks that took part."""
    reports = [each for each in (world.gather_objects(seconds, _WHAT) if world else [seconds]) if each]
    return {key: statistics.fmean(each[key] for each in reports) for key in reports[0]}


@contextlib.contextmanager
def _plain_tensors(device: torch.device) -> Iterator[None]:
    """Whatever modes the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def _memory(device: torch.device, sharing: int) -> int:
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[1]
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) // sharing


Cluster.measurer = measure
