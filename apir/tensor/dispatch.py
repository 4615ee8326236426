"""Choosing, once for each op, how it runs on sharded tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tag, Tensor

from apir.accelerators import is_accelerator
from apir.comm import World
from apir.comm.checksums import checksum
from apir.dialect.aten import aten_op
from apir.dialect.schema import find_op, overloads
from apir.dialect.torch_internals import OpOverload, assert_all, schema_of
from apir.dialect.value_checks import condition_of, may_check, waits_for_device
from apir.errors import Error
from apir.frontend.torch_internals import running_autograd_node
from apir.ir.traits import Trait
from apir.rng import default_generator
from apir.tensor import elementwise, foreach, views
from apir.tensor.by_rule import compute, is_expanding
from apir.tensor.deferred import sparing_deferred
from apir.tensor.gathered import run_gathered, warn_of_gathering, written_names
from apir.tensor.history import has_usual_history, recording
from apir.tensor.sharded import Handler, ShardedTensor, first_sharded, source_for
from apir.tensor.sparse import with_sparse_operands
from apir.tensor.torch_internals import composite_kernel

aten = torch.ops.aten
_FILLS = {aten.fill, aten.zero, aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like}
"""They take only the shape of their operand, which is as good as being elementwise."""
_NEW = {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}


def handler_for(op: OpOverload) -> Handler:
    handler = _handler_for(op)
    general = partial(_checked, op, handler) if may_check(op) else handler
    general = recording(op, general if op.is_view or composite_kernel(op) else with_sparse_operands(op, general))
    if handler is not views.alias and Tag.inplace_view not in op.tags and composite_kernel(op) is None:
        general = sparing_deferred(op, general)
    kind = getattr(handler, "func", None)
    # A division checks its divisor only under a rounding mode, and the fast path takes no such argument.
    is_unchecked = not may_check(op) or op.overloadpacket in (aten.div, aten.div_)
    if kind in (elementwise.elementwise, elementwise.elementwise_in_place) and is_unchecked and has_usual_history(op):
        return elementwise.with_fast_path(op, general, in_place=kind is elementwise.elementwise_in_place)
    return general


def _handler_for(op: OpOverload) -> Handler:
    packet, written = op.overloadpacket, written_names(op)
    if "c10d" in op.namespace:
        advice = "apir does the communication; drop DistributedDataParallel, or pass apir.full(x) or apir.local(x)"
        return partial(_refuse, op, advice)
    if op in (aten.detach.default, aten.alias.default, aten.lift_fresh.default):
        return views.alias
    if (kernel := composite_kernel(op)) is not None:
        # In inference mode, and inside another op, autograd is not there to do this.
        return lambda args, kwargs: kernel(*args, **kwargs)
    if (handler := foreach.handler_for(op)) is not None:
        return handler
    if op is aten.native_batch_norm.default:
        return _batch_norm
    if op is aten.index_put_.default:
        return partial(_assign, partial(_compute_and_write, op, aten.index_put.default))
    if op is aten.copy_.default:
        return _copy
    if packet in _NEW and not written:
        return partial(elementwise.new_tensor, op)
    if packet is aten.is_same_size:
        return lambda args, kwargs: op(*map(views.geometry_of, args))
    if Tag.nondeterministic_seeded in op.tags:
        return partial(_random, op)
    if op.is_view or op is aten._unsafe_view.default:
        return partial(views.view, op)
    if not written:
        return partial(elementwise.elementwise if _is_elementwise(op) else compute, op)
    functional = _functional(op)
    if Tag.inplace_view in op.tags or packet in (aten.resize_, aten.resize_as_, aten.set_):
        if functional is not None and functional.is_view:
            return partial(views.view_in_place, functional)
        return partial(_refuse, op, "it has no memory of its own to resize or replace; make a new tensor")
    if functional is None:
        return partial(_gather_and_write, op)
    if written == ["self"] and _is_elementwise(functional):
        return partial(elementwise.elementwise_in_place, op)
    return partial(_compute_and_write, op, functional)


def _is_elementwise(op: OpOverload) -> bool:
    schema = schema_of(op)
    if [str(result.type) for result in schema.returns] != ["Tensor"]:
        return False
    if any(argument.kwarg_only and "Tensor" in str(argument.type) for argument in schema.arguments):
        return False
    # A custom op goes by its rule, whatever its traits, so that all ranks raise if one does.
    has_trait = op.namespace == "aten" and Trait.POINTWISE in aten_op(op).traits
    return has_trait or Tag.pointwise in op.tags or op.overloadpacket in _FILLS


def _functional(op: OpOverload) -> OpOverload | None:
    """The op that returns what an in-place or `out=` op writes."""

    def inputs(each: OpOverload) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in schema_of(each).arguments if not argument.is_out]

    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = find_op(f"{op.namespace}.{name}")
    for other in overloads(packet) if packet else ():
        has_all_results = len(schema_of(other).returns) == len(written_names(op)) == len(schema_of(op).returns)
        if not written_names(other) and has_all_results and inputs(other) == inputs(op):
            return other
    return None


def _compute_and_write(op: OpOverload, functional: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    named = aten_op(op).schema.named(args, kwargs)
    targets = [named[name] for name in written_names(op)]
    if not all(isinstance(target, ShardedTensor) for target in targets):
        return run_gathered(op, args, kwargs)
    results = functional(*args, **{name: value for name, value in kwargs.items() if name not in written_names(op)})
    results = [results] if isinstance(results, Tensor) else results
    if any((new.shape, new.dtype) != (target.shape, target.dtype) for new, target in zip(results, targets)):
        # The op itself knows whether to cast, to compute in another dtype, or to refuse.
        return run_gathered(op, args, kwargs)
    for target, new in zip(targets, results):
        target.copy_(new)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _assign(in_general: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`x[mask] = number` works elementwise, and so needs no gathering."""
    target, indices, value, *accumulate = args
    mask = indices[0] if len(indices) == 1 else None
    is_fill = not value.dim() and value.dtype == target.dtype and not any(accumulate)
    if is_fill and mask is not None and mask.dtype == torch.bool and mask.shape == target.shape:
        return target.masked_fill_(mask, value)
    return in_general(args, kwargs)


def _copy(args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    target, source, *rest = args
    return elementwise.elementwise_in_place(aten.copy_.default, (target, source_for(target, source), *rest), kwargs)


def _gather_and_write(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    warn_of_gathering(op, args, kwargs)
    return run_gathered(op, args, kwargs)


def _random(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Drawn in full, so that the numbers are those of one device. Attention without dropout draws nothing."""
    definition = aten_op(op)
    may_split = not written_names(op) and kwargs.get("generator") is None
    if may_split and not definition.uses_generator(*definition.bind(args, kwargs)):
        return compute(op, args, kwargs)
    leader = first_sharded(args, kwargs)
    own = definition.schema.named(args, kwargs).get("generator") or default_generator(leader.device)
    return run_gathered(op, args, kwargs, _rank_0s(leader.world, own, str(op)))


def _rank_0s(world: World, own: torch.Generator, what: str) -> torch.Generator | None:
    """A copy of rank 0's generator, if this rank's is in another state. That then stays as it is."""
    if world.is_embedded or not world.handshake(what, fingerprint=checksum([state := own.get_state()])).differing:
        return None
    world.broadcast([first := state.clone()], what)
    return None if torch.equal(first, state) else torch.Generator(own.device).set_state(first)


def _batch_norm(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In terms of the ops that have rules, which return the running statistics and do not write to them."""
    x, weight, bias, mean, variance, training, momentum, eps = args
    if mean is None or variance is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if not training:
        return aten._native_batch_norm_legit_no_training.default(x, weight, bias, mean, variance, momentum, eps)
    *results, new_mean, new_variance = aten._native_batch_norm_legit_functional.default(*args)
    mean.copy_(new_mean)
    variance.copy_(new_variance)
    return tuple(results)


def _refuse(op: OpOverload, advice: str, args: Sequence[Any], kwargs: dict[str, Any]) -> NoReturn:
    raise Error(f"{op} cannot run on a ShardedTensor: {advice}")


def _checked(op: OpOverload, handler: Handler, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A shard's kernel may not see what is wrong, such as an index that no rank's rows hold."""
    if not is_expanding.get() and running_autograd_node() is None:
        named = aten_op(op).schema.named(args, kwargs)
        masks = condition(torch.ops.aten, named) if (condition := condition_of(op, named)) else []
        if is_accelerator(first_sharded(args, kwargs).device) and not waits_for_device(op):
            for mask in masks:
                assert_all(mask.all(), f"{op} got a value that is out of range")
        elif named.get("check_errors") or not all(mask.all() for mask in masks):
            return run_gathered(op, args, kwargs)
    return handler(args, kwargs)
