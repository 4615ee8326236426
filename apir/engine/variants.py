"""Calling a compiled model in more micro-batches, or with its loss inside the call, on the same weights."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

from apir.driver.auto import AutoForward
from apir.driver.compile import TunedForward
from apir.driver.compiled import CompiledForward
from apir.driver.explanation import Explanation
from apir.errors import Error, warn
from apir.frontend.capture import is_inside_a_call
from apir.ir.mesh import Mesh
from apir.passes.sharding.resharding_cache import NeedsAllMicrobatches
from apir.runtime.torch_internals import without_torch_compile_wrapper
from apir.strategy import Strategy
from apir.tune.job.adapting import joined_count


class Variant(CompiledForward):
    """It has programs of its own, and shares the rest with the model's `forward`."""

    def __init__(self, main: CompiledForward, function: Callable[..., Any] | None, microbatches: int | None) -> None:
        vars(self).update(vars(main))
        self.forget_programs()
        self.main, self.own_forward = main, function or main.own_forward
        if microbatches is not None:
            self.strategy = dataclasses.replace(main.strategy, microbatches=microbatches)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_inside_a_call():
            return self.main(*args, **kwargs)
        try:
            returned = self.run(args, kwargs)
        except Error as error:
            if self.strategy is self.main.strategy or (cause := _needs_whole_batch(error)) is None:
                raise
            warn(f"{cause}, so the accumulated batches run as one, and accumulate= saves no memory")
            self.strategy = self.main.strategy
            returned = self.run(args, kwargs)
        self.main.last, self.main.refusals.last = self.last, self.refusals.last
        return returned

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return super().__call__(*args, **kwargs)

    def explain(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation | str:
        """The plan of a call that does not run, or else why there is none."""
        if isinstance(found := self._find(args, kwargs), str):
            return found
        _, program, sizes = found
        return Explanation(program.for_reading(sizes), program.loss is not None, getattr(self.main, "cluster", None))


class Variants:
    def __init__(self, model: nn.Module) -> None:
        self.model = without_torch_compile_wrapper(model)
        self.microbatches: int | None = None
        """Set while accumulating."""
        self._is_planned_whole = False
        """Whether "auto" has chosen the micro-batches for joined batches."""
        self._made: dict[Hashable, tuple[CompiledForward, Any, Any]] = {}

    @property
    def main(self) -> CompiledForward:
        forward = vars(self.model).get("forward")
        if not isinstance(forward, CompiledForward):
            raise Error(f"the Engine's {type(self.model).__name__} is not compiled any more; make a new Engine")
        return forward.main if isinstance(forward, Variant) else forward

    @property
    def is_undecided(self) -> bool:
        """Whether "auto" has yet to choose the mesh."""
        return isinstance(self.main, AutoForward) and self.main.request is not None and not self.main.placing.placed

    @property
    def own_mesh(self) -> Mesh:
        """The one by which the user's data is cut. Under "auto" each process loads its own rows, on any mesh."""
        if isinstance(main := self.main, TunedForward):
            return main.own_mesh
        return Mesh(dp=-1) if isinstance(main, AutoForward) else main.mesh

    @property
    def asked_for(self) -> tuple[Mesh, Strategy]:
        """What a search's candidates change."""
        if isinstance(main := self.main, TunedForward) and main.surveyed is not None:
            return main.own_mesh, main.surveyed
        if isinstance(main, AutoForward) and main.request is not None:
            return main.mesh, main.request.strategy
        return main.mesh, main.strategy

    def decide(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_undecided and isinstance(main := self.main, AutoForward) and main.request is not None:
            main._choose(main.request, args, kwargs)

    def forget(self) -> None:
        self._made.clear()

    def get(self, purpose: Hashable, make: Callable[[CompiledForward, int | None], Variant]) -> Any:
        main, key = self.main, (purpose, self.microbatches)
        if key not in self._made or self._made[key][:2] != (main, (main.mesh, main.strategy)):
            self._made[key] = main, (main.mesh, main.strategy), make(main, self.microbatches)
        return self._made[key][2]

    @contextlib.contextmanager
    def installed(self, variant: Variant) -> Iterator[None]:
        earlier, self.model.forward = self.model.forward, variant
        try:
            yield
        finally:
            self.model.forward = earlier

    @contextlib.contextmanager
    def accumulating(self, batches: int, rows: int) -> Iterator[None]:
        """A call on so many joined batches runs in micro-batches as small as those of one."""
        main = self.main
        self._is_planned_whole |= self.is_undecided
        count, is_planned = joined_count(main.mesh, main.strategy, batches, rows), isinstance(main, AutoForward)
        if (self._is_planned_whole and is_planned) or count == 1 or not isinstance(main.strategy.schedule, str):
            yield
            return
        self.microbatches = count
        try:
            with self.installed(self.get("as it is", lambda main, count: Variant(main, None, count))):
                yield
        finally:
            self.microbatches = None


def _needs_whole_batch(error: BaseException | None) -> BaseException | None:
    while error is not None and not isinstance(error, NeedsAllMicrobatches):
        error = error.__context__
    return error
