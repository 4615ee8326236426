"""What the adapters for other libraries' loops share. To such a library the mesh is one device.

Every rank runs the loop of one device, on the same global batches. The rank decides only who logs and writes.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import traceback
import zlib
from collections.abc import Callable, Hashable
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from apir.comm import World, world_for
from apir.containers import map_tensors, tensors_in
from apir.driver.compiled import ADAPTED, CompiledForward, compiled_forward
from apir.engine.context import Job
from apir.ir.mesh import Mesh
from apir.rng import get_global_states, set_global_states
from apir.runtime.torch_internals import without_torch_compile_wrapper
from apir.tensor import ShardedTensor, full
from apir.tune.job.settings import running_mesh


@dataclasses.dataclass(frozen=True)
class Ranks:
    """The processes of a job, between the calls of its models. Every rank calls each method."""

    mesh: Mesh
    device: torch.device
    timeout: float | None = None

    @classmethod
    def of(cls, mesh: Any, device: torch.device, timeout: float | None = None) -> Ranks:
        """`mesh` is that of `apir.compile`, or None."""
        return cls(running_mesh(Job(mesh, {}).mesh), device, timeout)

    @property
    def world(self) -> World:
        return world_for(self.mesh, self.timeout, self.device)

    def broadcast(self, value: Any, source: int = 0) -> Any:
        if (world := self.world).is_embedded:
            return value
        own = None
        if self.mesh.rank == source:
            own = map_tensors(Tensor.cpu, value), [each.is_cpu for each in tensors_in(value)]
        sent, on_host = world.gather_objects(own, "a broadcast")[source]
        return value if own else map_tensors(lambda x: x if on_host.pop(0) else x.to(self.device), sent)

    def votes(self, decision: bool) -> list[bool]:
        return self.world.gather_objects(bool(decision), "a decision of all ranks")

    def barrier(self) -> None:
        """All leave it with rank 0's generators, whatever that has drawn alone, and so shuffle and augment alike.

        Not if they come from different lines: then rank 0 has gone first, and the others have yet to draw the same.
        """
        if (world := self.world).is_embedded:
            return
        lines = zlib.crc32(repr([line for _, line in traceback.walk_stack(None)]).encode())
        if not world.handshake("a barrier", fingerprint=lines).differing:
            own = get_global_states(self.device) if self.mesh.rank == 0 else None
            set_global_states(world.gather_objects(own, "a barrier")[0], self.device)


def compile_on(job: Job, model: nn.Module, device: torch.device | None) -> CompiledForward:
    """A model that is compiled already keeps its mesh and options, and a device that they name."""
    job.wrap_model(model)
    forward = job.wrapped(model).forward
    ADAPTED.add(forward.model)
    if forward.strategy.device is None and device is not None:
        forward.strategy = dataclasses.replace(forward.strategy, device=device)
        if forward.auto is not None and (request := forward.auto.request) is not None:
            request.strategy = dataclasses.replace(request.strategy, device=device)
    return forward


def move_in_shards(forward: CompiledForward) -> None:
    """In place of `model.to(device)`, for loops that use the weights, or ask for their device, before a call."""
    world, device = forward.home()
    forward.placing.park_on(world, device)
    with torch.inference_mode(False):
        for buffer in (each for each in forward.model.buffers() if each.device != device and not each.is_meta):
            buffer.data = buffer.to(device)


def set_autocast(model: nn.Module, device_type: str, dtype: torch.dtype | None) -> None:
    """Accelerate's mixed precision, or with None none, inside the compiled `forward`.

    Its own wrapper would hide that `forward`, and read all outputs.
    """
    forward = compiled_forward(without_torch_compile_wrapper(model))
    assert forward is not None
    own: Any = forward.__wrapped__
    own, *earlier = own.args if getattr(own, "func", None) is _in_mixed_precision else (own, device_type, None)
    if earlier != [device_type, dtype]:
        if dtype is not None:
            own = update_wrapper(partial(_in_mixed_precision, own, device_type, dtype), own, updated=())
        forward.own_forward = own
        forward.forget_programs()


def _in_mixed_precision(
    forward: Callable[..., Any], device_type: str, dtype: torch.dtype, /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device_type, dtype):
        output = forward(*args, **kwargs)
    return map_tensors(lambda x: x.float() if x.dtype in (torch.bfloat16, torch.float16) else x, output)


def gathered(state: Any, rank: int | None = 0) -> Any:
    """As `apir.full` to the CPU, but tied weights stay one tensor, or a file would hold each of their names."""
    seen: dict[Hashable, Tensor | None] = {}

    def once(tensor: Tensor) -> Tensor | None:
        if (key := identity_of(tensor)) not in seen:
            seen[key] = full(tensor.detach(), rank, "cpu")
        return seen[key]

    result = map_tensors(once, state)
    return result if rank in (None, Mesh().rank) else None


def identity_of(tensor: Tensor) -> Hashable:
    """The same for the entries of a `state_dict()` that are one weight."""
    if isinstance(tensor, ShardedTensor):
        return id(tensor._shards)
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def in_shards(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Full state, with the layouts of the parameters. It serves as a pre-hook of `load_state_dict`.

    That alone would move all of the state to the device, or keep using the memory of a mapped file.
    """
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = dict(zip(numbers, (each for group in optimizer.param_groups for each in group["params"])))

    def like(parameter: Tensor | None, value: Tensor) -> Tensor:
        if isinstance(parameter, ShardedTensor) and value.dim() and value.shape == parameter.shape:
            return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        return value.clone()

    states = {key: map_tensors(partial(like, parameters.get(key)), state) for key, state in saved["state"].items()}
    return saved | {"state": states}


def keep_metrics_local() -> None:
    """torchmetrics would add up the states of all processes, each of which has seen every sample already."""
    if importlib.util.find_spec("torchmetrics") is not None:
        import torchmetrics

        # A property also overrules the metrics that exist by now.
        torchmetrics.Metric.distributed_available_fn = property(lambda _: None, lambda *_: None)
