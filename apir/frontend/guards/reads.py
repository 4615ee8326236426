"""The state that the traced code can read: what its functions mention, and all that can be reached from there."""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from apir.frontend.guards.bytecode import analyze
from apir.frontend.guards.checks import Query, Read, steps
from apir.frontend.guards.fingerprint import CACHED_FUNCTION, Fingerprint
from apir.frontend.guards.side_effects import StateRef, state_refs_in, variable_ref
from apir.frontend.structure import READ_BY_NAME
from apir.frontend.user_code import is_followed_module, is_own_module
from apir.overrides import Override

_OF_DATACLASSES = ("__post_init__", "__dataclass_fields__")
_SPECIAL = {name for name in (*dir(type), *dir(dict), *dir(torch.Tensor), *_OF_DATACLASSES) if name.startswith("__")}
"""Every class has some of these. One is guarded when it runs."""


class Reads:
    """`keep` is given each `StateRef` that the code can write to, and `adopt` each object, before the code can."""

    def __init__(
        self, state: Fingerprint, keep: Callable[[Iterable[StateRef]], None], adopt: Callable[[list[Any]], None]
    ) -> None:
        self.state, self._keep, self._announce = Fingerprint(state), keep, adopt
        self.found: dict[tuple[int, tuple[Any, ...]], Read | Query] = {}
        self.names = {"forward", "__call__"}
        self.caches: dict[int, Any] = {}
        """Functions under `functools.cache`, by the `id` of their code."""
        self._holders: list[tuple[Any, set[str]]] = []
        """Classes and dicts of attributes, each with those of its names that no code has mentioned yet."""
        self._codes: set[CodeType] = set()
        """Those of the functions whose closures are guarded, or made by the trace."""
        self._adopted = 0
        self._namespaces: dict[int, tuple[dict[str, Any], bool]] = {}
        """By `id`, the globals of the code that has run, and whether they were made during the call."""

    def watch(self, *values: Any) -> None:
        for value in values:
            self.state.add(value)
        self._adopt_objects()

    def inherit(self, earlier: Reads) -> None:
        """What an earlier part of the same trace has read, as it is now."""
        self.names |= earlier.names
        self._codes |= earlier._codes
        self._namespaces |= earlier._namespaces
        for key, read in earlier.found.items():
            self._read(*read) if type(read) is Read else self.found.setdefault(key, read)
        self._adopt_objects()

    def learn(self, code: CodeType, namespace: dict[str, Any]) -> None:
        found = analyze(code)
        self.names |= found.names - _SPECIAL
        self._codes.update(each for each in code.co_consts if type(each) is CodeType)
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = namespace, code.co_name == "<module>" and not self._is_state(namespace)
        for chain in found.chains:
            if not self._namespaces[id(namespace)][1]:
                self._read(namespace, chain)
            if chain[0] not in namespace or type(namespace[chain[0]]) is Override:
                self._read(vars(builtins), chain[:1])
        if ("sys", "modules") in found.chains:
            for name in (each for each in code.co_consts if isinstance(each, str)):
                self.ask(dict.__contains__, sys.modules, name)
        self.watch(*(sys.modules.get(each) for name in found.imports for each in _meanings(name, namespace)))

    def _is_state(self, namespace: dict[str, Any]) -> bool:
        """Whether the globals of an `exec` or `eval` are from before the call. If not, they count as locals."""
        owners = [sys.modules.get(str(namespace.get("__name__"))), *self.state.objects]
        return any(
            each is namespace
            or (type(each) is FunctionType and each.__globals__ is namespace)
            or (type(each).__dictoffset__ and vars(each) is namespace)
            for each in owners
        )

    def guards_closure_of(self, code: CodeType) -> bool:
        if code not in self._codes:
            # Python calls these with no mention, and a decorator may have given them other names.
            for holder, unread in list(self._holders):
                for name in [each for each in unread if each.startswith("__") and isinstance(holder, type)]:
                    if isinstance(getattr(holder, name, None), FunctionType) and code not in self._codes:
                        reached = Fingerprint(self.state)
                        reached.add(getattr(holder, name))
                        if code in reached.items:
                            self._read(holder, (name,))
            self._adopt_objects()
        return code in self._codes

    def read_attribute(self, owner: Any, name: str) -> None:
        """By a name that was computed, or that may be missing."""
        kind = type(owner)
        if issubclass(kind, (ModuleType, *READ_BY_NAME)):
            self._read(vars(owner), (name,))
        holder = owner if issubclass(kind, type) else kind
        if id(holder) in self.state.numbers and is_followed_module(holder.__module__) and name not in _SPECIAL:
            self._read(holder, (name,))
        self._adopt_objects()

    def read_special_method(self, owners: list[Any], name: str) -> None:
        """Python has called it, with no mention."""
        for kind in map(type, owners):
            if (id(kind), (name,)) not in self.found and id(kind) in self.state.numbers:
                self._read(kind, (name,))
                self._adopt_objects()

    def read_all(self, kind: type) -> None:
        for each in kind.__mro__:
            if is_followed_module(each.__module__):
                self.found[id(each), ()] = Query(vars, (each,))
                self.watch(each, *(value for name, value in vars(each).items() if not name.startswith("__")))

    def ask(self, function: Callable[..., Any], *args: Any) -> None:
        key = id(getattr(function, "__func__", function)), tuple(map(id, args))
        self.found.setdefault(key, Query(function, args))

    def value_of(self, namespace: dict[str, Any], chain: tuple[str, ...]) -> Any:
        return Read(namespace, chain[: len(list(steps(namespace, chain)))]).value()

    def guards(self) -> list[Read | Query]:
        """With one for each class of the user's own, in which a mentioned name that is missing may appear."""
        names = frozenset(self.names)
        classes = (each for each in self.state.objects if isinstance(each, type) and is_own_module(each.__module__))
        return [*self.found.values(), *(Query(_count_among, (vars(each), names)) for each in classes)]

    def _read(self, root: Any, chain: tuple[str, ...]) -> None:
        path = list(steps(root, chain))
        read = Read(root, chain[: len(path)])
        if self.found.setdefault((id(root), read.names), read) is read:
            for holder, name in path:
                if isinstance(holder, type):
                    self.state.add(holder)
                elif type(holder.get(name)) is not Override:
                    self._keep([variable_ref(holder, name)])
            self.state.add(read.value())

    def _adopt_objects(self) -> None:
        start = self._adopted
        while True:
            for holder, unread in self._holders:
                for name in sorted(unread & self.names):
                    unread.remove(name)
                    self._read(holder, (name,))
            if self._adopted == len(self.state.objects):
                break
            fresh, self._adopted = self.state.objects[self._adopted :], len(self.state.objects)
            for value in fresh:
                self._adopt(value)
        self._announce(self.state.objects[start:])

    def _adopt(self, value: Any) -> None:
        self._keep(state_refs_in(value))
        if isinstance(value, ModuleType):
            if value.__name__.partition(".")[0] not in ("torch", "apir", "builtins"):
                self._holders.append((vars(value), set(vars(value))))
        elif isinstance(value, type):
            # `super()` reaches those of the bases' attributes that the class hides.
            for each in (lineage := [each for each in value.__mro__ if is_followed_module(each.__module__)]):
                self.state.add(each)
            self._holders.append((value, set().union(*map(vars, lineage))))
        elif not isinstance(value, torch.Tensor):
            self.state.add(type(value))
            if isinstance(value, READ_BY_NAME):
                self._holders.append((vars(value), set(vars(value))))
            if isinstance(value, operator.attrgetter | operator.methodcaller):
                given = value.__reduce__()[1]
                self.names.update(name for each in given if isinstance(each, str) for name in each.split("."))
            if isinstance(value, FunctionType):
                self._codes.add(value.__code__)
            if isinstance(value, CACHED_FUNCTION) and hasattr(value.__wrapped__, "__code__"):
                self.caches[id(value.__wrapped__.__code__)] = value


def _count_among(entries: Any, names: frozenset[str]) -> int:
    return len(names.intersection(entries))


def _meanings(name: str, namespace: dict[str, Any]) -> list[str]:
    """The modules that an import of the name may give, whether it is absolute or relative."""
    parts = str(namespace.get("__package__") or "").split(".")
    relative = [".".join(filter(None, (*parts[:end], name))) for end in range(1, len(parts) + 1)]
    return [name, name.partition(".")[0], *relative]
