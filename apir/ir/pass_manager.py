"""The pass manager: passes, named groups of them, and the pipeline that runs them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from apir.errors import Error
from apir.ir.facts import LAYOUTS_MATCH
from apir.ir.module import Module, ModuleSnapshot
from apir.ir.verifier import verify


class Pass:
    """Subclass with a `name` and `run`. Make the subclass a dataclass to give it options."""

    name: str
    needs: tuple[str, ...] = ()
    """What earlier passes must have guaranteed."""
    guarantees: tuple[str, ...] = ()
    precedes: tuple[str, ...] = ()
    """Guarantees after which it is too late for this pass."""
    tolerance: float = 0.0
    """The relative change in results that the pass makes on purpose."""
    is_late: bool = False
    """It only refines what an earlier pass made, so `Pipeline.without` drops it along with a pass that it needs."""

    def run(self, module: Module) -> None:
        raise NotImplementedError(f"{type(self).__name__} needs a method run(self, module)")


class PassGroup(Pass):
    """Passes under one name: `PassGroup("canonicalize", [Decompose(), FoldViews()])`.

    It needs, guarantees and precedes what its members do, and its options are theirs.
    """

    def __init__(self, name: str, members: Iterable[Pass], description: str = "") -> None:
        self.name, self.members, self.description = name, _checked(members), description
        self.needs = self.guarantees = self.precedes = ()
        for each in self.members:
            self.needs += tuple(fact for fact in each.needs if fact not in self.needs + self.guarantees)
            self.guarantees += tuple(fact for fact in each.guarantees if fact not in self.guarantees)
            self.precedes += tuple(fact for fact in each.precedes if fact not in self.precedes)
        for fact in self.guarantees:
            _GROUP_THAT_GUARANTEES.setdefault(fact, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PassGroup) and (self.name, self.members) == (other.name, other.members)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(each.name for each in self.members)})"

    def run(self, module: Module) -> None:
        for each in self.members:
            each.run(module)
            _add_guarantees(each, module)

    @property
    def options(self) -> dict[str, Any]:
        """The members' options with their values. Of members that share an option, the first counts."""
        options: dict[str, Any] = {}
        for each in flatten(self.members):
            options |= {name: getattr(each, name) for name in _option_names(each) if name not in options}
        return options

    def with_options(self, **options: Any) -> PassGroup:
        """A copy in which every member that has one of these options takes the given value."""
        _check_option_names(self, options)
        return self.with_members(_with_options(each, options) for each in self.members)

    def with_members(self, members: Iterable[Pass]) -> PassGroup:
        return PassGroup(self.name, members, self.description)


class Observer:
    """Watches a pipeline run. `before` and `after` see the members of a group, and not the group."""

    needs_valid_ir = False
    """Whether the verifier must run between the members of a group too."""

    def before(self, a_pass: Pass, module: Module) -> None:
        pass

    def after(self, a_pass: Pass, module: Module) -> None:
        pass

    def before_group(self, group: PassGroup, module: Module) -> None:
        pass

    def after_group(self, group: PassGroup, module: Module) -> None:
        pass


class Pipeline:
    """A sequence of passes and groups. It never changes: its methods return a new one."""

    def __init__(self, passes: Iterable[Pass] = ()) -> None:
        self._passes = _checked(passes)

    def __iter__(self) -> Iterator[Pass]:
        return iter(self._passes)

    def __len__(self) -> int:
        return len(self._passes)

    def __repr__(self) -> str:
        return f"Pipeline({', '.join(each.name for each in self)})"

    def insert_before(self, name: str, a_pass: Pass) -> Pipeline:
        return self._edited(name, lambda found: [a_pass, found], once=True)

    def insert_after(self, name: str, a_pass: Pass) -> Pipeline:
        return self._edited(name, lambda found: [found, a_pass], once=True)

    def without(self, name: str) -> Pipeline:
        lost = set(self.find(name).guarantees)
        pipeline = self._edited(name, lambda found: [])
        for each in walk_passes(self):
            is_left = any(other.name == each.name for other in walk_passes(pipeline))
            if each.is_late and is_left and lost.intersection(each.needs):
                pipeline = pipeline.without(each.name)
        return pipeline

    def with_options(self, name: str, /, **options: Any) -> Pipeline:
        """With these options for each pass or group of that name."""
        _check_option_names(self.find(name), options)
        return self._edited(name, lambda found: [_with_options(found, options)])

    def find(self, name: str) -> Pass:
        """The first pass or group of that name."""
        for each in walk_passes(self):
            if each.name == name:
                return each
        names = dict.fromkeys(each.name for each in (*self, *walk_passes(self)))
        raise Error(f"the pipeline has no pass called {name!r}; it has {', '.join(names)}")

    def run(self, module: Module, observers: Sequence[Observer] = (), verify_each: bool | None = None) -> Module:
        """Run the passes on the module, in place, and return it.

        The verifier follows each pass that changed the module. Unless `verify_each` or an observer asks for more,
        the built-in members of a group count as one pass. With `verify_each=False` it does not run.
        """
        if verify_each is None and any(observer.needs_valid_ir for observer in observers):
            verify_each = True
        _PipelineRun(module, observers, verify_each).run_all(self._passes, group=None)
        return module

    def _edited(self, name: str, replace: Callable[[Pass], list[Pass]], once: bool = False) -> Pipeline:
        self.find(name)
        is_done = False

        def edit(passes: Iterable[Pass]) -> Iterator[Pass]:
            nonlocal is_done
            for each in passes:
                if each.name == name and not is_done:
                    is_done = once
                    yield from replace(each)
                else:
                    yield each.with_members(edit(each.members)) if isinstance(each, PassGroup) else each

        return Pipeline(edit(self))


def walk_passes(passes: Iterable[Pass]) -> Iterator[Pass]:
    """Every pass and group, each group before its members."""
    for each in passes:
        yield each
        if isinstance(each, PassGroup):
            yield from walk_passes(each.members)


def flatten(passes: Iterable[Pass]) -> list[Pass]:
    """With each group's members in its place. Running these does the same."""
    return [each for each in walk_passes(passes) if not isinstance(each, PassGroup)]


def is_builtin(a_pass: Pass) -> bool:
    return all(type(each).__module__.startswith("apir.") for each in flatten([a_pass]))


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """A graph is many small objects that stay alive. Searching them for garbage again and again finds none."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _PipelineRun:
    def __init__(self, module: Module, observers: Sequence[Observer], verify_each: bool | None) -> None:
        self._module, self._observers, self._verify_each = module, observers, verify_each
        self._verified: ModuleSnapshot | None = None
        self._verified_layouts = False

    def run_all(self, passes: Sequence[Pass], group: PassGroup | None) -> None:
        module = self._module
        for index, each in enumerate(passes):
            _check_order(each, module)
            if isinstance(each, PassGroup):
                for observer in self._observers:
                    observer.before_group(each, module)
                self.run_all(each.members, each)
                for observer in reversed(self._observers):
                    observer.after_group(each, module)
                continue
            for observer in self._observers:
                observer.before(each, module)
            with gc_paused():
                each.run(module)
                _add_guarantees(each, module)
                if group is None or self._verify_each or not is_builtin(each):
                    self._verify(each)
                elif index + 1 == len(passes) or not is_builtin(passes[index + 1]):
                    self._verify(group)
            for observer in reversed(self._observers):
                observer.after(each, module)

    def _verify(self, culprit: Pass) -> None:
        if self._verify_each is False:
            return
        snapshot, layouts_match = ModuleSnapshot(self._module), LAYOUTS_MATCH in self._module.guarantees
        if snapshot == self._verified and layouts_match == self._verified_layouts:
            return
        try:
            verify(self._module)
        except Error as error:
            raise Error(f"the pass {culprit.name} left the IR invalid: {error}") from error
        self._verified, self._verified_layouts = snapshot, layouts_match


def _checked(passes: Iterable[Pass]) -> tuple[Pass, ...]:
    passes = tuple(passes)
    for each in passes:
        if not isinstance(each, Pass):
            hint = f"; write {each.__name__}()" if isinstance(each, type) else ""
            raise Error(f"a pipeline takes instances of apir.Pass, not {each!r}{hint}")
        if not isinstance(getattr(each, "name", None), str):
            raise Error(f"the pass {type(each).__name__} needs a name")
    return passes


def _option_names(a_pass: Any) -> list[str]:
    if isinstance(a_pass, PassGroup):
        return list(a_pass.options)
    fields = dataclasses.fields(a_pass) if dataclasses.is_dataclass(a_pass) else ()
    return [field.name for field in fields if field.init]


def _check_option_names(a_pass: Pass, given: Iterable[str]) -> None:
    known = _option_names(a_pass)
    if unknown := set(given) - set(known):
        raise Error(f"{a_pass.name} has no option {min(unknown)!r}; it has {', '.join(known) or 'none'}")


def _with_options(a_pass: Any, options: dict[str, Any]) -> Pass:
    own = {name: options[name] for name in _option_names(a_pass) if name in options}
    if isinstance(a_pass, PassGroup):
        return a_pass.with_options(**own)
    return dataclasses.replace(a_pass, **own) if own else copy.copy(a_pass)


def _add_guarantees(a_pass: Pass, module: Module) -> None:
    module.guarantees += [fact for fact in a_pass.guarantees if fact not in module.guarantees]


def _check_order(a_pass: Pass, module: Module) -> None:
    for fact in a_pass.needs:
        if fact not in module.guarantees:
            raise Error(f"{a_pass.name} runs too early: it needs {fact!r}{_source_of(fact)}")
    for fact in a_pass.precedes:
        if fact in module.guarantees:
            raise Error(f"{a_pass.name} runs too late: the module already has {fact!r}{_source_of(fact)}")


_GROUP_THAT_GUARANTEES: dict[str, str] = {}
"""For messages: groups are instances, so `Pass.__subclasses__` does not find them."""


def _source_of(fact: str) -> str:
    if fact in _GROUP_THAT_GUARANTEES:
        return f", which {_GROUP_THAT_GUARANTEES[fact]} guarantees"
    pending = Pass.__subclasses__()
    for each in pending:
        if fact in each.guarantees:
            return f", which {each.name} guarantees"
        pending += each.__subclasses__()
    return ""
