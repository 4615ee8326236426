"""One call of a model, and the key under which its capture is cached."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from apir.frontend.guards.builtin_overrides import uncompiled_type
from apir.frontend.guards.fingerprint import Fingerprint, arrangement_of, geometry_of
from apir.frontend.structure import containers_along, flatten, leaf_paths, unflatten
from apir.frontend.torch_internals import ambient_modes, global_hooks


class Invocation:
    """`forward` is the model's own bound `forward`, or the model itself if its hooks are to be captured too."""

    def __init__(
        self, model: nn.Module, forward: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.model, self.forward = model, forward
        self.ahead: dict[Any, Any] = {}
        """What has been computed from the call's tensors before its program runs."""
        self._given = tuple(args), dict(kwargs)
        self._tree, self._leaves = flatten(self._given)
        self.inputs: list[torch.Tensor] = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        self.state = Fingerprint()
        self.state.add_root(model, with_hooks=forward is model)
        self.state.add(forward)
        self.state.add(tuple(tuple(hooks.values()) for hooks in global_hooks()))
        self.first_argument_object = len(self.state.objects)
        """The objects of `state` from here on are reached only through the call's arguments."""
        for leaf in self._leaves:
            if isinstance(leaf, torch.Tensor):
                self.state.add_without_sizes(leaf)
                self.state.items.append(uncompiled_type(leaf))
                self.state.items += (leaf.is_leaf, arrangement_of(leaf), tuple(min(size, 2) for size in leaf.shape))
            else:
                self.state.add(leaf)
        self.family: Hashable = (self._tree, ambient_modes(), tuple(self.state.items))
        """Equal for calls that differ only in those sizes of their inputs that are more than 1."""
        self.geometries = tuple(map(geometry_of, self.inputs))
        self.key: Hashable = self.family, self.geometries

    def again(self) -> Invocation:
        """The same call, in the state of now."""
        again = Invocation(self.model, self.forward, *self.with_inputs(self.inputs))
        again.ahead = self.ahead
        return again

    def passed_objects(self, given: tuple[Any, Any] | None = None) -> list[Any]:
        """All but tensors that only the arguments reach. `given` is from `with_inputs`, which copies some of them."""
        own = (each for each in self.state.objects[self.first_argument_object :] if not isinstance(each, torch.Tensor))
        return [*containers_along(self._tree, given or self._given), *own]

    def first_occurrences(self) -> list[int]:
        """For each input, the number of the first that is the same tensor."""
        first: dict[int, int] = {}
        return [first.setdefault(id(tensor), number) for number, tensor in enumerate(self.inputs)]

    def with_inputs(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call's `args` and `kwargs`, with other tensors for `inputs`."""
        rest = iter(tensors)
        leaves = (next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self._leaves)
        return unflatten(self._tree, leaves.__next__)

    def input_names(self) -> list[str]:
        forward = self.model.forward if self.forward is self.model else self.forward
        if self.forward is self.model and not _positional_names(forward)[0]:
            forward = type(self.model).forward.__get__(self.model)
        pairs = zip(self._leaves, leaf_paths(self._tree))
        return names_of(forward, [path for leaf, path in pairs if isinstance(leaf, torch.Tensor)])


def names_of(forward: Callable[..., Any], paths: Sequence[tuple[Any, ...]]) -> list[str]:
    """A name for each path into `(args, kwargs)`."""
    named, rest = _positional_names(forward)
    names = []
    for is_keyword, first, *inner in paths:
        if not is_keyword:
            first = named[first] if first < len(named) else f"{rest}.{first - len(named)}"
        names.append(".".join(map(str, (first, *inner))))
    return names


def _positional_names(forward: Callable[..., Any]) -> tuple[list[str], str]:
    """The names of the positional parameters, and of the one that takes the rest."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    return named, next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), "args")
