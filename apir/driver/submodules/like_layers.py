"""The program caches of like layers, which use each other's programs and share a limit on compiles."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from apir.comm import World
from apir.driver.dynamism import Compile
from apir.driver.program import Program
from apir.driver.program_cache import COMPILES_BEFORE_WARNING, ProgramCache
from apir.errors import CheckError, Error, RuleMistake
from apir.frontend.graph_break import GraphBreak, RaisedAfterSideEffect
from apir.frontend.guards.fingerprint import Focus
from apir.frontend.guards.invocation import Invocation
from apir.frontend.inner_tensors import flat_parameters
from apir.ir.sizes import Values
from apir.tensor import type_of

CALLS_FOR_A_COMPILE = 64
"""After its first few programs, a submodule earns one more with this many calls."""


@dataclass
class LikeLayers:
    """Submodules of one class whose paths differ only in their numbers. The guards decide what they do share."""

    lenders: list[LayerCache] = field(default_factory=list)
    """Those that have compiled something."""

    def may_compile(self) -> bool:
        return all(each.compiles < COMPILES_BEFORE_WARNING + each.calls // CALLS_FOR_A_COMPILE for each in self.lenders)


class LayerCache(ProgramCache):
    """Whatever keeps a submodule from being compiled is a graph break, since its Python can run in any case."""

    def __init__(self, layers: LikeLayers) -> None:
        super().__init__()
        self.calls = self.compiles = 0
        self._layers, self._last = layers, self
        """And the cache that has served the last call."""

    @property
    def focus(self) -> Focus | None:
        return next(iter(self._last._foci), None)

    def find(self, invocation: Invocation, setting: Hashable) -> tuple[Program, Values] | None:
        self.calls += 1
        setting = setting, _layouts(invocation)
        for cache in dict.fromkeys([self._last, *self._layers.lenders]):
            found = ProgramCache.find(cache, invocation, setting)
            if found is not None and (cache is self or not found[0].capture.takes_ids):
                self._last = cache
                return _checked(found, invocation)
        return None

    def add(self, invocation: Invocation, setting: Hashable, world: World, build: Compile) -> tuple[Program, Values]:
        if not self._layers.may_compile():
            raise GraphBreak("cannot capture the model once and for all: its arguments or what it reads keep changing")
        try:
            found = super().add(invocation, (setting, _layouts(invocation)), world, build)
        except (GraphBreak, CheckError, RuleMistake):
            raise
        except Error as error:
            raise GraphBreak(f"cannot compile it: {error}") from error
        except Exception as error:
            raise RaisedAfterSideEffect(f"cannot capture a call that raises {type(error).__name__}") from error
        if not self.compiles:
            self._layers.lenders.append(self)
        self.compiles, self._last = self.compiles + 1, self
        return _checked(found, invocation)


def _layouts(invocation: Invocation) -> Hashable:
    """Like layers may rest on other stages, and the model's first call moves parameters."""
    return tuple(map(type_of, flat_parameters(invocation.model).values()))


def _checked(found: tuple[Program, Values], invocation: Invocation) -> tuple[Program, Values]:
    """The Python around a submodule may give it tensors that share memory, which a program cannot write to."""
    if found[0].updates:
        try:
            found[0].capture.arguments(invocation)
        except Error as error:
            raise RaisedAfterSideEffect(f"cannot compile it: {error}") from error
    return found
