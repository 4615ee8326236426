"""Tracing the ops of a model's own subclasses of `Tensor`.

A wrapper is not faked. Its own code runs, and the trace records what that does to the inner tensors. A subclass with
data loses its class when it is sharded, so it is traced as an ordinary tensor, once that is shown to change nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apir.containers import tree_flatten, tree_leaves, tree_map_only
from apir.errors import Error
from apir.frontend import torch_internals as internals
from apir.frontend.inner_tensors import is_wrapper_class, map_inner, own_class
from apir.frontend.structure import per_class, tensor_attributes
from apir.frontend.user_code import Unwatched, running_line


def check_can_be_faked(real: Tensor, is_input: bool, what: str) -> None:
    kind: Any = own_class(real)
    if kind is not None and (is_input or internals.overrides_dispatch(kind)):
        advice = "" if is_input or is_wrapper_class(kind) else ", or give the class __tensor_flatten__"
        raise Error(f"{what} is a {kind.__name__}, whose own ops cannot be captured; use a plain tensor{advice}")


def checked_frozen(wrapper: Tensor) -> Tensor:
    """For a parameter, a twin. A trace that is kept would otherwise hold it, and `model.to()` could not swap it."""
    with Unwatched(), internals.untraced():
        if wrapper.requires_grad and wrapper.is_leaf:
            raise Error(
                f"at {running_line()}, a {type(wrapper).__name__} requires a gradient, which its inner tensors cannot "
                "take. Freeze it with requires_grad_(False)"
            )
        if not isinstance(wrapper, nn.Parameter):
            return wrapper
        twin = map_inner(lambda inner: inner, wrapper)
        vars(twin).update(tensor_attributes(wrapper))
        return twin


def is_for_a_wrapper(types: Iterable[type]) -> bool:
    """Whether a call is yet to be shown to a wrapper's own `__torch_function__`."""
    return any(map(_is_wrapper_with_functions, types)) and internals.subclasses_see_functions()


@per_class
def _is_wrapper_with_functions(kind: Any) -> bool:
    return is_wrapper_class(kind) and kind.__torch_function__ is not internals.NO_TORCH_FUNCTION


def instance_like(real: Tensor) -> Tensor | None:
    """One of its own class, without data. None for an ordinary tensor."""
    if (kind := own_class(real)) is None:
        return None
    with internals.untraced():
        instance: Tensor = torch.empty(real.shape, dtype=real.dtype, device="meta").as_subclass(kind)
    vars(instance).update(tensor_attributes(real))
    return instance


def check_passed_on(function: Any, args: Any, kwargs: Any, instances: Mapping[int, Tensor]) -> None:
    """Raise unless the subclasses only pass this call on. `instances` has one for each of their fake tensors, by id."""
    with Unwatched():
        kinds = tuple(
            {type(instances[id(each)]): None for each in tree_leaves((args, kwargs)) if id(each) in instances}
        )
        if not kinds or not internals.subclasses_see_functions():
            return
        args, kwargs = tree_map_only(Tensor, lambda each: instances.get(id(each), each), (args, kwargs))
    name = getattr(function, "__name__", function)
    for kind in kinds:
        with _Spy() as spy:
            try:
                result = kind.__torch_function__(function, kinds, args, kwargs)
                is_same = result is spy.result or (result is None and name == "__set__")
            except Exception:
                is_same = False
        with Unwatched():
            if not (is_same and spy.saw_only(function, args, kwargs)):
                raise Error(
                    f"at {running_line()}, a {kind.__name__} has its own {name}, which cannot be captured. Use a "
                    "plain tensor, or a wrapper subclass with __tensor_flatten__"
                )


class _Spy(TorchFunctionMode):
    """It notes calls, and runs none."""

    def __init__(self) -> None:
        super().__init__()
        with internals.untraced():
            self.result, self._calls = torch.empty(0, device="meta"), list[Any]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls.append((function, tuple(args), kwargs or {}))
        return self.result

    def saw_only(self, function: Any, args: Any, kwargs: Any) -> bool:
        (seen, seen_tree), (given, tree) = tree_flatten(self._calls), tree_flatten([(function, tuple(args), kwargs)])
        return seen_tree == tree and seen[0] == given[0] and all(map(operator.is_, seen[1:], given[1:]))
