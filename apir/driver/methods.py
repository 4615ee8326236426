"""Methods besides `forward` that libraries give their models, and that would otherwise go round the mesh."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from torch import nn

from apir.comm import World
from apir.driver.compiled import CompiledForward, compiled_forward, compiled_in
from apir.driver.placing import Placing
from apir.driver.publishing import save_pretrained
from apir.driver.submodules.calls import Submodules
from apir.errors import Error
from apir.frontend.capture import is_inside_a_call
from apir.ir.types import TensorType
from apir.strategy import Strategy


def install_methods(model: nn.Module) -> None:
    """As instance attributes, like the compiled `forward`. One that the user has set stays."""
    if (forward := compiled_forward(model)) is not None:
        forward.submodules = submodules = Submodules(forward)
        submodules.install()
    for kind in (Generate, SavePretrained) if _generators_in(model) else (SavePretrained,):
        if kind.name not in vars(model) and hasattr(type(model), kind.name):
            setattr(model, kind.name, kind(model))
    for hint in (each for each in (NoSync, SetRequiresGradientSync) if not hasattr(model, each.name)):
        setattr(model, hint.name, hint(model))


def remove_methods(model: nn.Module) -> None:
    if (forward := compiled_forward(model)) is not None and isinstance(forward.submodules, Submodules):
        forward.submodules.remove()
    for name in [name for name, value in vars(model).items() if isinstance(value, _Method)]:
        delattr(model, name)


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """A hint while accumulating: `.grad` stays partial until the next `backward()` outside it, or until it is read.

    Results are the same without it. It does nothing to a model that is not compiled.
    """
    if not isinstance(model, nn.Module):
        raise Error(f"apir.no_sync takes the model, not a {type(model).__name__}")
    accumulations = [each.accumulation for each in compiled_in(model) if each.may_defer()]
    for accumulation in accumulations:
        accumulation.depth += 1
    try:
        yield
    finally:
        for accumulation in accumulations:
            accumulation.depth -= 1


class _Method:
    name: ClassVar[str]

    def __init__(self, model: nn.Module) -> None:
        self.model = model


class NoSync(_Method):
    """That of DistributedDataParallel."""

    name = "no_sync"

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return no_sync(self.model)


class SetRequiresGradientSync(_Method):
    """That of `fully_shard`."""

    name = "set_requires_gradient_sync"

    def __call__(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        for forward in compiled_in(self.model):
            forward.switch_sync(requires_gradient_sync)


class _OfTheClass(_Method):
    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return getattr(type(self.model), self.name).__get__(self.model)


class SavePretrained(_OfTheClass):
    """Every rank calls it, and rank 0 writes."""

    name = "save_pretrained"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return save_pretrained(self.model, args, kwargs)


class Generate(_OfTheClass):
    """A wrapper, such as one that adds adapters, leaves generation to the model inside. That is compiled meanwhile."""

    name = "generate"

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self._forwards: dict[str, CompiledForward] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = compiled_forward(self.model)
        with contextlib.ExitStack() as stack:
            if outer is not None and not is_inside_a_call():
                for path, inner in _generators_in(self.model).items():
                    stack.enter_context(self._compiled(outer, f"{path}.", inner))
            return self.__wrapped__(*args, **kwargs)

    @contextlib.contextmanager
    def _compiled(self, outer: CompiledForward, prefix: str, inner: nn.Module) -> Iterator[None]:
        wanted = inner, outer.mesh, _strategy_inside(outer.strategy, prefix, inner), vars(inner).get("forward")
        forward = self._forwards.get(prefix)
        if forward is None or (forward.model, forward.mesh, forward.strategy, forward.own_forward) != wanted:
            forward = self._forwards[prefix] = CompiledForward(*wanted[:3])
            forward.submodules = Submodules(forward)
        inner.forward = forward
        forward.placing = placing = _PlacingInside(outer.placing, prefix, forward.placing)
        try:
            yield
        finally:
            del inner.forward
            if forward.own_forward is not None:
                inner.forward = forward.own_forward
            placing.hand_back()
            if forward.last is not None or forward.outcomes:
                outer.last, outer.outcomes = forward.last, forward.outcomes


class _PlacingInside(Placing):
    """The wrapper's record of where the parameters rest, under the names that the inner model knows."""

    def __init__(self, outer: Placing, prefix: str, earlier: Placing) -> None:
        super().__init__(earlier.model)
        self._outer, self._prefix = outer, prefix
        inside = {name.removeprefix(prefix): t for name, t in outer.placed.items() if name.startswith(prefix)}
        self.placed = earlier.placed | inside
        self.parked = {name.removeprefix(prefix) for name in outer.parked if name.startswith(prefix)}

    def give_values(self, planned: Mapping[int, TensorType], world: World, device: torch.device) -> bool:
        """It is the wrapper that was asked to initialize or load them."""
        return self._outer.give_values(planned, world, device)

    def hand_back(self) -> None:
        """A parameter that stayed replicated binds the wrapper to nothing, not even to a mesh."""
        self._outer.placed.update((self._prefix + name, t) for name, t in self.placed.items() if not t.is_replicated)
        self._outer.parked.difference_update(self._prefix + name for name in self.placed)


def _generators_in(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost submodules that can generate, unless they are compiled already."""
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if path and hasattr(type(module), "generate") and not any(path.startswith(f"{each}.") for each in found):
            found[path] = module
    return {path: each for path, each in found.items() if compiled_forward(each) is None}


def _strategy_inside(strategy: Strategy, prefix: str, inner: nn.Module) -> Strategy:
    """The same choices, under the names that the inner model knows."""
    shard = {
        glob.escape(name): axes
        for pattern, axes in strategy.shard.items()
        for name, _ in inner.named_parameters(remove_duplicate=False)
        if fnmatchcase(prefix + name, pattern)
    }
    stages = None
    if strategy.stages is not None and all(name.startswith(prefix) for name in strategy.stages):
        stages = tuple(name.removeprefix(prefix) for name in strategy.stages)
    return dataclasses.replace(strategy, shard=shard, stages=stages, inputs={})
