"""A description of machines, for the cost model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch

from apir.cost.presets import GPUS, SUSTAINED_SHARE
from apir.errors import Error
from apir.ir.mesh import MAX_RANKS

VERSION = 1
UNITS = {
    "memory": "bytes", "flops": "FLOP/s", "bandwidth": "bytes/s", "network_bandwidth": "bytes/s",
    "memory_bandwidth": "bytes/s",
}  # fmt: skip
_RANGE = 1e-9, 1e30


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What the headline figures leave out. The defaults are a GPU's, and `Cluster.measure` finds its own."""

    is_cpu: bool = False
    """One processor dispatches ops, moves memory and computes, so those times add up. On a GPU the longest counts."""
    has_own_products: bool = False
    """Whether products run on oneDNN, which cannot add them straight to a total."""
    op_overhead: float = 5e-6
    view_overhead: float = 1e-6
    cached_share: float = 1.0
    """What is left of those two when the tensors are too small to push PyTorch's code out of the caches."""
    tensor_overhead: float = 5e-6
    """For each parameter in a step: handing it to the program, taking its gradient, and updating it."""
    overlap: float = 1.0
    """The share of a background transfer's time that is left for computing."""
    page_fault: float = 0.0
    """Seconds for each byte of a result that is too large for the allocator to recycle."""
    speeds: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For a kernel, a dtype or a collective: its rate, as a multiple of the cluster's."""
    overheads: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For a kernel or a collective: its fixed time, as a multiple of `op_overhead` or of the latency."""

    def __post_init__(self) -> None:
        for name in ("is_cpu", "has_own_products"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"{name}={getattr(self, name)!r}: give True or False")
        for name in ("op_overhead", "view_overhead", "tensor_overhead", "page_fault"):
            _check_number(name, getattr(self, name), "a number of seconds", least=0)
        for name in ("cached_share", "overlap"):
            _check_number(name, getattr(self, name), "a share from 0 to 1", least=0, most=1)
        for name, table in (("speeds", self.speeds), ("overheads", self.overheads)):
            if not isinstance(table, Mapping):
                raise Error(f"{name}={table!r}: give names with numbers")
            for key, multiple in table.items():
                _check_number(f"{name}[{key!r}]", multiple, "a positive number")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Machines. Every figure is for one device, in bytes, FLOP/s, bytes/s in one direction, and seconds."""

    measurer: ClassVar[Callable[[torch.device | None], Cluster]]
    """Set by the runtime, which the cost model does not import."""

    devices: int
    devices_per_node: int = None  # type: ignore[assignment]
    """By default all devices are in one node."""
    memory: float
    flops: float
    """The rate of a large matrix product."""
    bandwidth: float
    """Between the devices of a node."""
    network_bandwidth: float = None  # type: ignore[assignment]
    """Between nodes; by default `bandwidth`."""
    memory_bandwidth: float = 2e12
    latency: float = 5e-6
    """Of one message inside a node."""
    traits: Traits = field(default_factory=Traits, repr=False)

    def __post_init__(self) -> None:
        for name, default in (("devices_per_node", self.devices), ("network_bandwidth", self.bandwidth)):
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        for name in ("devices", "devices_per_node"):
            if type(count := getattr(self, name)) is not int or not 1 <= count <= MAX_RANKS:
                raise Error(f"{name}={count!r}: give a whole number from 1 to {MAX_RANKS}")
        for name, unit in UNITS.items():
            _check_number(name, getattr(self, name), f"a positive, finite number of {unit}")
        _check_number("latency", self.latency, "a number of seconds", least=0)
        if not isinstance(self.traits, Traits):
            raise Error(f"traits={self.traits!r}: leave it out, or take those of a preset or a measured cluster")

    @classmethod
    def preset(cls, name: str, devices: int = 8, **changes: Any) -> Cluster:
        """Nodes of a common GPU, such as "h100". The keywords replace any of its figures."""
        if (gpu := GPUS.get(str(name).strip().lower().replace("_", "-"))) is None:
            raise Error(f"there is no preset {name!r}; choose from {', '.join(GPUS)}")
        figures = {
            "devices": devices,
            "devices_per_node": 8,
            "memory": gpu.gigabytes * 10**9,
            "flops": gpu.half_flops * SUSTAINED_SHARE,
            "bandwidth": gpu.link * SUSTAINED_SHARE,
            "network_bandwidth": gpu.network * SUSTAINED_SHARE,
            "memory_bandwidth": gpu.memory_bandwidth * SUSTAINED_SHARE,
            "traits": Traits(speeds={"torch.float32": gpu.single_flops / gpu.half_flops}),
        }
        return _build(cls, figures | changes)

    @classmethod
    def measure(cls, device: torch.device | str | None = None) -> Cluster:
        """Time the machines at hand, in a few seconds. Under a launcher every rank calls it, and gets the same."""
        try:
            chosen = None if device is None else torch.empty(0, device=device).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise Error(f"cannot measure the device {device!r}: {str(error).splitlines()[0]}") from None
        if chosen is not None and chosen.type == "meta":
            raise Error("the meta device computes nothing; measure a real one, or describe it with apir.Cluster(...)")
        return Cluster.measurer(chosen)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, figures: Mapping[str, Any]) -> Cluster:
        if not isinstance(figures, Mapping):
            raise Error(f"a cluster is described by names with values, not by a {type(figures).__name__}")
        figures = dict(figures)
        if (version := figures.pop("version", VERSION)) != VERSION:
            raise Error(f"the cluster has version {version!r}, and this release of apir reads version {VERSION}")
        if isinstance(figures.get("traits"), Mapping):
            figures["traits"] = _build(Traits, figures["traits"])
        return _build(cls, figures)


def _build(kind: Any, figures: Mapping[str, Any]) -> Any:
    fields = dataclasses.fields(kind)
    if unknown := [name for name in figures if name not in {each.name for each in fields}]:
        raise Error(f"a cluster has no figure {unknown[0]!r}; choose from {', '.join(each.name for each in fields)}")
    needed = (each.name for each in fields if each.default is each.default_factory is dataclasses.MISSING)
    if missing := [name for name in needed if name not in figures]:
        raise Error(f"the cluster needs {', '.join(missing)}")
    return kind(**figures)


def _check_number(name: str, value: Any, advice: str, least: float = _RANGE[0], most: float = _RANGE[1]) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most:
        raise Error(f"{name}={value!r}: give {advice}")
