"""Passes, and pipelines of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from apir.errors import Error
from apir.ir.collector import collector_paused
from apir.ir.module import Module
from apir.ir.verifier import verify


class Pass:
    """Subclass with a `name` and `run`. Make the subclass a dataclass to give it options."""

    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()
    """What earlier passes must have guaranteed."""
    guarantees: ClassVar[tuple[str, ...]] = ()
    precedes: ClassVar[tuple[str, ...]] = ()
    """Guarantees after which it is too late for this pass."""
    tolerance: float = 0.0
    """The relative change in results that the pass makes on purpose."""

    def run(self, module: Module) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a method run(self, module)")


class Observer:
    """Watches a pipeline run."""

    def before(self, a_pass: Pass, module: Module) -> None:
        pass

    def after(self, a_pass: Pass, module: Module) -> None:
        pass


class Pipeline:
    """A sequence of passes. It never changes: its methods return a new one."""

    def __init__(self, passes: Iterable[Pass] = ()) -> None:
        self._passes = tuple(passes)
        for each in self._passes:
            if not isinstance(each, Pass):
                hint = f"; write {each.__name__}()" if isinstance(each, type) else ""
                raise Error(f"a pipeline takes instances of apir.Pass, not {each!r}{hint}")
            if not isinstance(getattr(each, "name", None), str):
                raise Error(f"the pass {type(each).__name__} needs a name")

    def __iter__(self) -> Iterator[Pass]:
        return iter(self._passes)

    def __len__(self) -> int:
        return len(self._passes)

    def __repr__(self) -> str:
        return f"Pipeline({', '.join(each.name for each in self)})"

    def insert_before(self, name: str, a_pass: Pass) -> Pipeline:
        index = self._index(name)
        return Pipeline((*self._passes[:index], a_pass, *self._passes[index:]))

    def insert_after(self, name: str, a_pass: Pass) -> Pipeline:
        index = self._index(name) + 1
        return Pipeline((*self._passes[:index], a_pass, *self._passes[index:]))

    def without(self, name: str) -> Pipeline:
        self._index(name)
        return Pipeline(each for each in self if each.name != name)

    def run(self, module: Module, observers: Sequence[Observer] = (), verify_each: bool = True) -> Module:
        """Run the passes on the module, in place, and return it."""
        for each in self:
            self._check_order(each, module)
            for observer in observers:
                observer.before(each, module)
            with collector_paused():
                each.run(module)
            module.guarantees += [fact for fact in each.guarantees if fact not in module.guarantees]
            if verify_each:
                try:
                    verify(module)
                except Error as error:
                    raise Error(f"the pass {each.name} left the IR invalid: {error}") from error
            for observer in reversed(observers):
                observer.after(each, module)
        return module

    def _index(self, name: str) -> int:
        names = [each.name for each in self]
        if name not in names:
            raise Error(f"the pipeline has no pass called {name!r}; it has {', '.join(names)}")
        return names.index(name)

    def _check_order(self, a_pass: Pass, module: Module) -> None:
        for fact in a_pass.needs:
            if fact not in module.guarantees:
                raise Error(f"{a_pass.name} runs too early: it needs {fact!r}{_from(fact)}")
        for fact in a_pass.precedes:
            if fact in module.guarantees:
                raise Error(f"{a_pass.name} runs too late: the module already has {fact!r}{_from(fact)}")


def _from(fact: str) -> str:
    pending = Pass.__subclasses__()
    for each in pending:
        if fact in each.guarantees:
            return f", which {each.name} guarantees"
        pending += each.__subclasses__()
    return ""
