"""Tensors that are made of other tensors, as quantized weights are. apir captures, shards and saves the inner ones.

A *wrapper* follows PyTorch's protocol for subclasses: it has no data, and `__tensor_flatten__` names its inner tensors.
Other subclasses have data of their own, and may keep more tensors, such as scales, in their attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from apir.frontend.structure import is_opaque, per_class, tensor_attributes
from apir.frontend.torch_internals import overrides_ops

LARGEST_TABLE = 256
"""An inner tensor with no more elements, such as a format's table of values, counts as a buffer and is replicated."""
OWN_CLASS = "_own_class"


class OwnClass(NamedTuple):
    """An attribute of a sharded tensor: the subclass that it had, and gets back when it is replicated."""

    kind: type


@per_class
def is_wrapper_class(kind: Any) -> bool:
    return hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__") and not is_opaque(kind)


def is_wrapper(value: Any) -> bool:
    return is_wrapper_class(type(value))


@per_class
def _has_own_ops(kind: Any) -> bool:
    return overrides_ops(kind) and not is_opaque(kind)


def unsharded_class(tensor: Tensor) -> type:
    return noted.kind if (noted := vars(tensor).get(OWN_CLASS)) else type(tensor)


def own_class(tensor: Tensor) -> type | None:
    """Its class, from before it was sharded, if that has its own idea of what ops do."""
    return kind if _has_own_ops(kind := unsharded_class(tensor)) else None


def inner_tensors(tensor: Tensor) -> list[tuple[str, Tensor]]:
    """Those that have data, however deep, with their dotted paths. An ordinary tensor has none."""
    if is_wrapper(tensor):
        return [each for name in _names_in(tensor) for each in _held(tensor, name, set())]
    if own_class(tensor) is None:
        return []
    return [each for name in tensor_attributes(tensor) for each in _held(tensor, name, {id(tensor)})]


def _names_in(wrapper: Any) -> list[str]:
    return wrapper.__tensor_flatten__()[0]


def _held(owner: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    value = getattr(owner, name)
    if id(value) in seen or callable(value):  # Such as the module that has the tensor.
        return
    if isinstance(value, Tensor) and not is_wrapper(value):
        yield name, value
    elif not is_opaque(type(value)):
        for inner in _names_in(value) if is_wrapper(value) else list(getattr(value, "__dict__", ())):
            yield from ((f"{name}.{path}", each) for path, each in _held(value, inner, seen | {id(value)}))


def flattened(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """With inner tensors after their owners, named like `weight.scale`, and without the wrappers."""
    for name, value in named:
        if not is_wrapper(value):
            yield name, value
        if isinstance(value, Tensor):
            yield from ((f"{name}.{path}", each) for path, each in inner_tensors(value))


def is_table(inner: Tensor) -> bool:
    return inner.numel() <= LARGEST_TABLE


def _parameters_and_tables(model: nn.Module, remove_duplicate: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    own = dict(model.named_parameters(remove_duplicate=remove_duplicate))
    flat = dict(flattened(own.items()))
    tables = {name: flat.pop(name) for name in [name for name in flat if name not in own and is_table(flat[name])]}
    return flat, tables


def flat_parameters(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """`named_parameters()`, flattened: the tensors that get layouts."""
    return _parameters_and_tables(model, remove_duplicate)[0]


def flat_buffers(model: nn.Module, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """`named_buffers()`, flattened, and the parameters' tables."""
    buffers = dict(flattened(model.named_buffers(remove_duplicate=remove_duplicate)))
    return buffers | _parameters_and_tables(model, remove_duplicate)[1]


def flat_state(model: nn.Module) -> dict[str, Tensor]:
    return dict(flattened((*model.named_parameters(), *model.named_buffers())))


def flat_state_dict(state: dict[str, Any]) -> dict[str, Any]:
    """For a checkpoint, from `state_dict(keep_vars=True)`. What a module adds about such a tensor is left out."""
    owners = tuple(f"{name}." for name, each in state.items() if isinstance(each, Tensor) and inner_tensors(each))
    if not owners:
        return state
    flat = type(state)(flattened(item for item in state.items() if not item[0].startswith(owners)))
    # Two formats may have the same tensors, so each gets a key that the other lacks.
    flat.update({f"{name}({_format_of(state[name[:-1]])})": None for name in owners})
    vars(flat).update(vars(state))
    return flat


def _format_of(tensor: Tensor) -> str:
    words = sorted(value for value in tensor_attributes(tensor).values() if type(value) is str)
    return " ".join([(own_class(tensor) or type(tensor)).__name__, *words])


def map_inner(function: Callable[[Tensor], Any], tensor: Any) -> Any:
    """`function(tensor)`, or for a wrapper, a new one around the results for its inner tensors. None stays None."""
    if not is_wrapper(tensor):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    inner = {name: map_inner(function, getattr(tensor, name)) for name in names}
    if any(each is None for each in inner.values()):
        return None
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
