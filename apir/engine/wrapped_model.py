"""Calling a compiled model in more micro-batches, or with its loss inside the call, on the same weights."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

from apir.driver.compiled import CompiledForward, Variant, compiled_forward
from apir.driver.explanation import Explanation
from apir.errors import Error, warn
from apir.passes.sharding.resharding_cache import NeedsAllMicrobatches
from apir.runtime.torch_internals import without_torch_compile_wrapper
from apir.tune.job.settings import joined_count


class VariantHook:
    """A hook for the model's `forward`, which runs its calls as a variant with programs of its own."""

    def __init__(self, forward: CompiledForward, function: Callable[..., Any] | None, microbatches: int | None) -> None:
        strategy = None if microbatches is None else dataclasses.replace(forward.strategy, microbatches=microbatches)
        self.forward, self.variant = forward, Variant(function, strategy)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self.run(args, kwargs)
        except Error as error:
            if self.variant.strategy is None or (cause := _needs_full_batch(error)) is None:
                raise
            warn(f"{cause}, so the accumulated batches run as one, and accumulate= saves no memory")
            self.variant.strategy = None
            return self.run(args, kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.forward.run(args, kwargs, self.variant)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation | str:
        """The plan of a call that does not run, or else why there is none."""
        if isinstance(found := self.forward.find(args, kwargs, self.variant), str):
            return found
        _, program, sizes = found
        return Explanation(program.for_reading(sizes), program.loss is not None, self.forward.cluster)


class WrappedModel:
    """A model that the context has compiled, with the hooks that have been made for it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = without_torch_compile_wrapper(model)
        self.microbatches: int | None = None
        """Set while accumulating."""
        self._is_planned_joined = False
        """Whether "auto" has chosen the micro-batches for joined batches."""
        self._made: dict[Hashable, tuple[CompiledForward, Any, Any]] = {}

    @property
    def forward(self) -> CompiledForward:
        if (forward := compiled_forward(self.model)) is None:
            raise Error(f"the Engine's {type(self.model).__name__} is not compiled any more; make a new Engine")
        return forward

    def forget(self) -> None:
        self._made.clear()

    def get(self, purpose: Hashable, make: Callable[[CompiledForward, int | None], VariantHook]) -> Any:
        forward, key = self.forward, (purpose, self.microbatches)
        if key not in self._made or self._made[key][:2] != (forward, (forward.mesh, forward.strategy)):
            self._made[key] = forward, (forward.mesh, forward.strategy), make(forward, self.microbatches)
        return self._made[key][2]

    @contextlib.contextmanager
    def accumulating(self, batches: int, samples: int) -> Iterator[None]:
        """A call on so many joined batches runs in micro-batches as small as those of one."""
        forward = self.forward
        self._is_planned_joined |= forward.is_undecided
        count, is_planned = joined_count(forward.mesh, forward.strategy, batches, samples), forward.auto is not None
        if (self._is_planned_joined and is_planned) or count == 1 or not isinstance(forward.strategy.schedule, str):
            yield
            return
        self.microbatches = count
        try:
            with forward.intercepted(self.get("as it is", lambda forward, count: VariantHook(forward, None, count))):
                yield
        finally:
            self.microbatches = None


def _needs_full_batch(error: BaseException | None) -> BaseException | None:
    while error is not None and not isinstance(error, NeedsAllMicrobatches):
        error = error.__context__
    return error
