"""Carrying out requests for values: at once, or when a model on the meta device is placed."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from apir.comm import World
from apir.errors import Error
from apir.ir.dims import Dim
from apir.ir.mesh import STAGE_AXIS, Axis, Mesh
from apir.ir.types import TensorType, stage_set
from apir.materialize.backup import restored_on_failure
from apir.materialize.deferred import FillRequest, defer, forget, has_requests, requests_kept_on_failure, waiting_for
from apir.materialize.initialization import Initialization
from apir.materialize.replay import Replay
from apir.materialize.slots import Slot, listed, slots_of
from apir.materialize.watching import LeftOnMeta, views_of
from apir.signals import signals_held
from apir.tensor import ShardedTensor, place_parameters, type_of

_WHAT = "setting the weights"
_ELEMENTS_COMPARED = 64
MIN_PARKED_ELEMENTS = 1024
"""Smaller parameters are parked as replicated."""
_checked: WeakSet[Optimizer] = WeakSet()


def submit(model: nn.Module, requests: Sequence[FillRequest], world: World | None) -> None:
    """`world` is the model's own, if it has been compiled."""
    if awaits_values(model):
        defer(model, requests)
    else:
        with signals_held(), restored_on_failure(slot.tensor for each in requests for slot in each.overwrites):
            fill_now(model, requests, world)


def fill_now(model: nn.Module, requests: Sequence[FillRequest], world: World | None) -> None:
    slots = slots_of(model)
    worlds = (tensor.world for slot in slots if isinstance(tensor := slot.tensor, ShardedTensor))
    _carry_out(slots, requests, set(), world or next(worlds, None))


def awaits_values(model: nn.Module) -> bool:
    return has_requests(model) or any(slot.tensor.is_meta for slot in slots_of(model))


def fill_at_placement(model: nn.Module, types: Mapping[int, TensorType], world: World, device: torch.device) -> None:
    """Give every meta tensor its shards and their values. `types` has each meta parameter's type, by id."""
    slots, requests = slots_of(model), waiting_for(model)
    on_meta = {id(slot.tensor): slot for slot in reversed(slots) if slot.tensor.is_meta}
    covered = {id(slot.tensor) for request in requests for slot in request.slots}
    if uncovered := [slot.name for key, slot in reversed(on_meta.items()) if key not in covered]:
        raise Error(
            f"there are no values for {listed(uncovered)}, on the meta device. Before the first call, give the "
            "compiled model to apir.initialize(model) or apir.load_weights(model, path). To keep a constructor's "
            "values, as of new adapters, build the model and add them under apir.deferred_init()"
        )
    _check_state_before_first_steps()
    real = [slot.tensor for request in requests for slot in request.overwrites if not slot.tensor.is_meta]
    blank, views = None, views_of(slot.tensor for slot in on_meta.values())
    try:
        _move(model, [*on_meta.values()], types, world, device)
        forget(model)
        for view in views:
            view.__class__ = LeftOnMeta
        blank = {id(slot.tensor) for slot in on_meta.values()}
        with restored_on_failure(real):
            _carry_out(slots, requests, blank, world)
    except BaseException:
        _empty(model, [slot for slot in on_meta.values() if blank is None or id(slot.tensor) in blank], world)
        raise


@contextlib.contextmanager
def waiting_again_on_failure(model: nn.Module, world: World | None) -> Iterator[None]:
    """If the body raises, what was on the meta device is there again, with the requests that it had."""
    on_meta = {id(slot.tensor): slot for slot in slots_of(model) if slot.tensor.is_meta}
    with requests_kept_on_failure(model):
        try:
            yield
        except BaseException:
            if world is not None:
                _empty(model, [*on_meta.values()], world)
            raise


def _empty(model: nn.Module, slots: list[Slot], world: World) -> None:
    """Having no values is being on the meta device, so no later call can compute with what the memory held."""
    slots = [slot for slot in slots if not slot.tensor.is_meta]
    types = {id(slot.tensor): type_of(slot.tensor).replicated for slot in slots}
    with signals_held():
        _move(model, slots, types, world, torch.device("meta"))


def _move(
    model: nn.Module, slots: list[Slot], types: Mapping[int, TensorType], world: World, device: torch.device
) -> None:
    """To or from the meta device. Parameters stay the same objects; buffers are replaced wherever modules hold them."""
    parameters = [slot.tensor for slot in slots if slot.is_parameter]
    place_parameters(world, model, [(parameter, types[id(parameter)]) for parameter in parameters], device)
    old = [slot.tensor for slot in slots if not slot.is_parameter]
    with torch.inference_mode(False):
        new = {id(each): torch.empty_like(each, device=device, requires_grad=each.requires_grad) for each in old}
    for module in model.modules():
        for name, value in [*vars(module).items(), *module.named_buffers(recurse=False, remove_duplicate=False)]:
            if id(value) in new:
                setattr(module, name, new[id(value)])


def _carry_out(slots: list[Slot], requests: Sequence[FillRequest], blank: set[int], world: World | None) -> None:
    """It leaves in `blank` the tensors that did not get their values on every rank."""
    if world is not None:
        world.handshake(_WHAT, ", then ".join(request.identity for request in requests))
    was_blank, missed, failure = set(blank), set[int](), None
    try:
        with torch.inference_mode(False), torch.no_grad():
            for index, request in enumerate(requests):
                needless = {id(slot.tensor) for later in requests[index + 1 :] for slot in later.overwrites}
                if isinstance(request, Replay):
                    request.world = world
                # A later request may yet set what is blank.
                missed |= {id(slot.tensor) for slot in request.run(blank, needless)} - blank
    except Exception as error:
        failure = error
    finally:
        # Until the ranks have compared notes, none knows that a tensor is complete.
        missed |= blank
        blank |= was_blank

    unset = {slot.name for slot in slots if id(slot.tensor) in missed}
    own = (unset, _samples(requests), None) if failure is None else (unset, {}, str(failure))
    reports = [own] if world is None else world.gather_objects(own, _WHAT)
    if failure is not None:
        raise failure
    for rank, (*_, problem) in enumerate(reports):
        if problem is not None:
            raise Error(f"{_WHAT} failed on rank {rank}: {problem}")
    names = set[str]().union(*(names for names, *_ in reports))
    if failed := {id(slot.tensor) for slot in slots if slot.name in names}:
        blank &= failed
        _refuse_lost(requests, failed)
        raise Error(
            f"nothing initializes {listed(slot.name for slot in slots if slot.name in names)}, or only in part, or "
            "only from a tensor that is loaded later. Set it in its module's reset_parameters(), or in the function "
            "given as apir.initialize's init="
        )
    for rank, (_, samples, _) in enumerate(reports):
        if differing := [name for name, sample in samples.items() if sample != reports[0][1].get(name)]:
            raise Error(
                f"rank {rank} got other values than rank 0 for {listed(differing)}. Every rank must load the same "
                "checkpoint, and initializers must draw from the default generators"
            )


def _refuse_lost(requests: Sequence[FillRequest], failed: set[int]) -> None:
    for request in (each for each in requests if isinstance(each, Initialization)):
        if lost := {slot.name: where for slot, where in request.lost.items() if id(slot.tensor) in failed}:
            raise Error(
                f"the values that {listed(lost)} got {next(iter(lost.values()))} are lost on the meta device, and "
                "apir.initialize would give others. Build the model under apir.deferred_init(), or move that code into "
                "a reset_parameters() of the module, or into a function for apir.initialize's init="
            )


def _samples(requests: Sequence[FillRequest]) -> dict[str, int]:
    """A checksum of the start of each tensor that is replicated."""
    tensors = {slot.name: slot.tensor for request in requests for slot in request.slots}
    return {name: _sample(each) for name, each in tensors.items() if type_of(each).is_replicated and not each.is_meta}


def _sample(tensor: Tensor) -> int:
    start = tensor.detach().flatten()[:_ELEMENTS_COMPARED].to("cpu").clone(memory_format=torch.contiguous_format)
    return zlib.crc32(start.view(torch.uint8).numpy().data)


def parking_types(mesh: Mesh, parameters: Sequence[Tensor]) -> list[TensorType]:
    """Provisional layouts for parameters that no call has used yet, which are too many to replicate.

    Each goes to the emptiest stage, sharded along its longest dimension over every axis but `dp`.
    """
    axes = [Axis(name, size) for name, size in mesh.items() if name not in ("dp", STAGE_AXIS)]
    loads = [0] * mesh.get(STAGE_AXIS, 1)
    types = []
    for parameter in parameters:
        type = TensorType.of(parameter.dtype, parameter.shape)
        if type.numel >= MIN_PARKED_ELEMENTS:
            longest, stage = max(type.shape), loads.index(min(loads))
            loads[stage] += type.nbytes
            sharded = type.with_dim(type.shape.index(longest), Dim.split(longest, *axes))
            type = sharded.on(stage_set([stage], len(loads)))
        types.append(type)
    return types


@cache
def _check_state_before_first_steps() -> None:
    """Optimizer state that followed its parameter to the meta device has lost its values."""
    register_optimizer_step_pre_hook(_check_state)


def _check_state(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if optimizer in _checked:
        return
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor) and not parameter.is_meta and isinstance(state, dict):
            for name in (name for name, value in state.items() if isinstance(value, Tensor) and value.is_meta):
                raise Error(
                    f"{type(optimizer).__name__}'s state {name!r} was made or loaded while the model was on the meta "
                    "device, and has no values; make or load this optimizer after the model's first call"
                )
    _checked.add(optimizer)
