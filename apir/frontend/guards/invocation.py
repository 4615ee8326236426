"""One call of a model, and the key under which its capture is cached."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from apir.frontend.guards.builtin_overrides import uncompiled_type
from apir.frontend.guards.fingerprint import Fingerprint, Focus, arrangement_of, geometry_of
from apir.frontend.guards.identity import LastFingerprints, Outline
from apir.frontend.structure import containers_along, flatten, leaf_paths, unflatten
from apir.frontend.torch_internals import ambient_modes, global_hooks


class _View(NamedTuple):
    state: Fingerprint
    first_argument_object: int
    """The objects of `state` from here on are reached only through the call's arguments."""
    family: Hashable
    """Equal for calls that differ only in `state.scalars`, and in those sizes of their inputs that are more than 1."""


class Invocation:
    """`forward` is the model's own bound `forward`, or the model itself if its hooks are to be captured too."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        focus: Focus | None = None,
        last: LastFingerprints | None = None,
    ) -> None:
        """With a `focus`, `state` leaves out the attributes of the model that a trace has not read."""
        self.model, self.forward = model, forward
        self.ahead: dict[Any, Any] = {}
        """What has been computed from the call's tensors before its program runs."""
        self._given = tuple(args), dict(kwargs)
        self._containers: list[Any] = []
        self._tree, self._leaves = flatten(self._given, containers=self._containers)
        self.inputs: list[torch.Tensor] = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        self.geometries = tuple(map(geometry_of, self.inputs))
        self._views: dict[Focus | None, _View] = {}
        self._look(focus, last)

    def _look(self, focus: Focus | None, last: LastFingerprints | None = None) -> None:
        if focus not in self._views:
            self._views[focus] = self._view(focus, last)
        self.focus = focus
        self.state, self.first_argument_object, self.family = self._views[focus]

    def _of_the_model(self, focus: Focus | None) -> Fingerprint:
        model, forward, state = self.model, self.forward, Fingerprint()
        state.focus = focus
        state.add_root(model, with_hooks=forward is model)
        state.add(forward)
        state.add(tuple(tuple(hooks.values()) for hooks in global_hooks()))
        return state

    def _view(self, focus: Focus | None, last: LastFingerprints | None) -> _View:
        if last is None:
            own = self._of_the_model(focus)
            outline = Outline(own.outline())
        else:
            own, outline = last.get(
                focus, (self.model, self.forward), global_hooks(), partial(self._of_the_model, focus)
            )
        state = Fingerprint(own)
        # A call may return an argument, with all its attributes.
        first_argument_object, state.focus = len(state.objects), None
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, torch.Tensor):
                state.add_without_sizes(leaf)
                is_contiguous = leaf.layout is torch.strided and leaf.is_contiguous()
                state.items += (
                    uncompiled_type(leaf),
                    leaf.is_leaf,
                    is_contiguous or arrangement_of(leaf),
                    tuple([size if size < 2 else 2 for size in leaf.shape]),
                )
            else:
                state.add_entry(self._leaves, index, leaf)
        state.focus = focus
        family = self._tree, ambient_modes(), outline, tuple(state.outline())
        state.put_behind(own)
        return _View(state, first_argument_object, family)

    @property
    def key(self) -> Hashable:
        return self.family, self.geometries, tuple(repr(scalar[3]) for scalar in self.state.scalars)

    def under(self, focus: Focus | None) -> Invocation:
        """The same call. Its state is as it was when it was first looked at with this focus."""
        if focus is self.focus:
            return self
        other = copy.copy(self)
        other._look(focus)
        return other

    def allowed(self, focus: Focus | None) -> Focus | None:
        """The focus, unless it hides that the model holds an object which it is also passed."""
        views = self, self.under(focus)
        return focus if len({len(each.state.objects) - each.first_argument_object for each in views}) == 1 else None

    def again(self) -> Invocation:
        """The same call, in the state of now."""
        again = Invocation(self.model, self.forward, *self.with_inputs(self.inputs), self.focus)
        again.ahead = self.ahead
        return again

    def passed_objects(self, given: tuple[Any, Any] | None = None) -> list[Any]:
        """All but tensors that only the arguments reach. `given` is from `with_inputs`, which copies some of them."""
        own = (each for each in self.state.objects[self.first_argument_object :] if not isinstance(each, torch.Tensor))
        return [*(containers_along(self._tree, given) if given else self._containers), *own]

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
