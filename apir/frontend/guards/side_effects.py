"""Finding what a trace has changed in Python's state, telling that from other threads' changes, and undoing it."""

from __future__ import annotations

import array
import operator
import random
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import BuiltinMethodType, CellType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from apir.frontend.graph_break import GraphBreak
from apir.frontend.guards.bytecode import MUTATORS, StateWrite, contents_of, reachable, variables
from apir.frontend.guards.fingerprint import MISSING, Fingerprint, cell_contents, is_namespace
from apir.frontend.guards.scalars import plain
from apir.frontend.structure import attributes_of, is_opaque, set_attribute, slots_of, tensor_attributes
from apir.frontend.torch_internals import FLAT_WEIGHTS, hooks_of, is_real, members_of
from apir.frontend.user_code import is_user_module, running_line
from apir.ir.graph import Location
from apir.overrides import own_entry
from apir.rng import get_state, set_state

Contents = dict[Any, Any]
ARRAYS = (numpy.ndarray, bytearray, array.array)
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator)
PASSED = "that was passed to it"
CONTAINERS = (list, dict, set, deque)
_PER_THREAD = (threading.local, ContextVar)
_EMPTY = (*CONTAINERS, int, float, str)
_ANY = object()


class ClassPatch:
    """What a trace puts into a class for a while. It is no change of the model's."""

    covered: Any
    """The class's own entry, or `MISSING`."""


@dataclass(frozen=True, eq=False)
class StateRef:
    """Mutable Python state, read and written as a dict whatever holds it."""

    owner: Any
    what: str
    """For messages. `{}` stands for a key of the contents."""
    read: Callable[[], Contents]
    write: Callable[[Contents], object]
    is_generator: bool = False
    entries: Any = None
    """The dict that holds the contents, if there is one."""

    def put(self, key: Any, value: Any) -> None:
        """Set one entry, or remove it with `MISSING`. Where it can be done, the others are not touched."""
        if self.entries is not None:
            base: Any = OrderedDict if isinstance(self.entries, OrderedDict) else dict
            base.pop(self.entries, key, None) if value is MISSING else base.__setitem__(self.entries, key, value)
        elif type(self.owner) is list:
            self.owner[key : key + 1] = [] if value is MISSING else [value]
        else:
            self.write({name: item for name, item in (self.read() | {key: value}).items() if item is not MISSING})


def state_refs_in(value: Any) -> Iterator[StateRef]:
    kind = type(value)
    if isinstance(value, nn.Module):
        what = f"the attribute {{}} of a {kind.__name__}"
        for entries in (vars(value), *members_of(vars(value))):
            yield _dict_ref(value, what, entries)
        for hooks in hooks_of(vars(value)):
            yield _dict_ref(value, f"the hooks of a {kind.__name__}", hooks)
    elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        yield _generator_ref(value)
    elif isinstance(value, numpy.ndarray):
        yield StateRef(value, "a NumPy array", lambda: {0: value.copy()}, lambda new: numpy.copyto(value, new[0]))
    elif isinstance(value, bytearray | array.array):
        yield StateRef(value, "an array", lambda: {0: value[:]}, lambda new: value.__setitem__(slice(None), new[0]))
    elif isinstance(value, threading.local):
        yield _dict_ref(value, "the attribute {} of a thread-local object", vars(value))
    elif isinstance(value, ContextVar):
        yield StateRef(value, "a context variable", lambda: {0: value.get(None)}, lambda new: value.set(new[0]))
    elif isinstance(value, CellType):
        what = "a variable of an enclosing function"
        yield StateRef(value, what, partial(cell_contents, value), partial(_fill, value))
    elif isinstance(value, type):
        for each in value.__mro__:
            if is_user_module(each.__module__):
                yield _attribute_ref(each, f"the class {each.__name__}", _class_entries, setattr)
    elif isinstance(value, torch.Tensor):
        yield _attribute_ref(value, "a tensor", tensor_attributes, set_attribute)
    elif not is_opaque(kind):
        if isinstance(value, dict) and not is_namespace(value):
            yield _dict_ref(value, f"the entry {{}} of a {kind.__name__}", value)
        elif isinstance(value, list | set | deque):
            yield StateRef(value, f"a {kind.__name__}", lambda: dict(enumerate(list(value))), partial(_refill, value))
        if kind.__dictoffset__ or slots_of(kind):
            name = f"the function {value.__name__}" if kind is FunctionType else f"a {kind.__name__}"
            yield _attribute_ref(value, name, attributes_of, set_attribute)


def is_only_thread() -> bool:
    return len(sys._current_frames()) == 1


def global_generators() -> list[StateRef]:
    return [_generator_ref(random), _generator_ref(numpy.random)]


def variable_ref(namespace: dict[str, Any], name: str) -> StateRef:
    def write(contents: Contents) -> None:
        namespace.pop(name, None)
        namespace.update(contents)

    what = "the global variable {}" if "__name__" in namespace else "the attribute {} of a global object"
    return StateRef(namespace, what, partial(own_entry, namespace, name), write, entries=namespace)


def _generator_ref(owner: Any) -> StateRef:
    what = "Python's" if owner is random or isinstance(owner, random.Random) else "NumPy's"
    return StateRef(owner, what, lambda: {0: get_state(owner)}, lambda new: set_state(owner, new[0]), is_generator=True)


def _dict_ref(owner: Any, what: str, entries: Any) -> StateRef:
    base: Any = OrderedDict if isinstance(entries, OrderedDict) else dict

    def write(contents: Contents) -> None:
        base.clear(entries)
        for key, value in contents.items():
            base.__setitem__(entries, key, value)

    return StateRef(owner, what, lambda: dict(list(base.items(entries))), write, entries=entries)


def _attribute_ref(owner: Any, name: str, read: Callable[[Any], Contents], assign: Callable[..., None]) -> StateRef:
    def write(contents: Contents) -> None:
        now = read(owner)
        for key in now.keys() - contents.keys():
            (type if isinstance(owner, type) else object).__delattr__(owner, key)
        for key, value in contents.items():
            if now.get(key, MISSING) is not value:
                assign(owner, key, value)

    entries = vars(owner) if read is attributes_of and not slots_of(type(owner)) else None
    return StateRef(owner, f"the attribute {{}} of {name}", partial(read, owner), write, entries=entries)


def _class_entries(kind: type) -> Contents:
    entries = ((name, x.covered if isinstance(x, ClassPatch) else x) for name, x in vars(kind).copy().items())
    return {name: value for name, value in entries if not name.startswith("__") and value is not MISSING}


def _fill(cell: CellType, contents: Contents) -> None:
    if contents:
        cell.cell_contents = contents["value"]
    else:
        del cell.cell_contents


def _refill(collection: Any, contents: Contents) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(contents.values())


class StateChange(NamedTuple):
    ref: StateRef
    key: Any
    value: Any
    """The new value, or `MISSING` if the entry was removed."""

    def apply(self) -> None:
        self.ref.put(self.key, self.value)

    def graph_break(self, location: Location, when: str) -> GraphBreak:
        if self.ref.is_generator:
            return GraphBreak(
                f"cannot capture the model at {location}: it draws {self.ref.what} random numbers, which would be "
                "frozen at their first values. Draw them outside the model and pass them in, or use torch's"
            )
        what = self.ref.what.replace("{}", repr(self.key))
        advice = "" if when == PASSED else ". Return the value from forward, or keep it in a buffer (register_buffer)"
        return GraphBreak(f"cannot capture the model at {location}: it changes {what} {when}{advice}")


class StateSnapshot:
    """`is_own` says whether an entry that has changed was changed by the trace, and not by another thread."""

    def __init__(self, is_own: Callable[[StateRef, Any], bool], refs: Iterable[StateRef] = ()) -> None:
        self._is_own = is_own
        self.contents: dict[StateRef, Contents] = {}
        self.extend(refs)

    def extend(self, refs: Iterable[StateRef]) -> None:
        self.contents.update({ref: ref.read() for ref in refs if ref not in self.contents})

    def changes(self) -> list[StateChange]:
        """In an order in which applying them one by one gives the present state."""
        found = []
        for ref, before, now, keys in self._differences():
            keys = [key for key in keys if not _same(before.get(key, MISSING), now.get(key, MISSING))]
            keys = [key for key in keys if not (key in FLAT_WEIGHTS and isinstance(ref.owner, nn.RNNBase))]
            moved = _moved_to_end(before, now) if isinstance(ref.owner, dict) else []
            moved = [key for key in moved if key in keys or self._is_own(ref, key)]
            # Removing an item of a list renumbers those after it.
            found += [StateChange(ref, key, MISSING) for key in reversed(keys) if key not in now]
            found += [StateChange(ref, key, MISSING) for key in moved if key in before]
            found += [StateChange(ref, key, now[key]) for key in keys if key in now and key not in moved]
            found += [StateChange(ref, key, now[key]) for key in moved]
        return found

    def restore(self) -> None:
        for ref, before, now, keys in reversed(list(self._differences())):
            if isinstance(ref.owner, set | deque) and ref.entries is None and keys:
                ref.write(before)
                continue
            for key in [*(key for key in reversed(keys) if key not in before), *(key for key in keys if key in before)]:
                ref.put(key, before.get(key, MISSING))
            if list(now := ref.read()) != list(before) and now.keys() == before.keys():
                ref.write({key: now[key] for key in before})

    def holds(self) -> bool:
        """Whether no thread has changed anything that a guard looks at."""
        guarded = (ref for ref in self.contents if not ref.is_generator and not _is_function_of_torch(ref.owner))
        return all(
            now.keys() == old.keys() and all(_same(plain(old[x]), plain(now[x])) for x in old)
            for old, now in ((self.contents[ref], ref.read()) for ref in guarded)
        )

    def _differences(self) -> Iterator[tuple[StateRef, Contents, Contents, list[Any]]]:
        """With the keys of the entries to which the trace has given another object."""
        for ref, before in self.contents.items():
            now, is_copy = ref.read(), ref.is_generator or isinstance(ref.owner, ARRAYS)
            same = _same if is_copy else operator.is_
            keys = [key for key in before | now if not same(before.get(key, MISSING), now.get(key, MISSING))]
            if keys or list(now) != list(before):
                yield ref, before, now, [key for key in keys if self._is_own(ref, key) or _is_fake(now.get(key))]


def reaches_fake_tensor(value: Any, known: Fingerprint) -> bool:
    return not all(map(is_real, reachable_tensors(value, known)))


def _is_function_of_torch(value: Any) -> bool:
    """Some, such as `checkpoint`, keep a wrapper in an attribute from their first call on."""
    return type(value) is FunctionType and str(value.__globals__.get("__name__")).startswith("torch.")


def _is_fake(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_real(value)


def reachable_tensors(value: Any, known: Fingerprint | None = None) -> list[torch.Tensor]:
    """The tensors that can be reached from a value, without passing through the objects of `known`."""
    found = Fingerprint(known)
    start = len(found.objects)
    found.add(value)
    return [each for each in found.objects[start:] if isinstance(each, torch.Tensor)]


def _moved_to_end(before: Contents, now: Contents) -> list[Any]:
    """The keys from the first that is not where setting and removing entries would have left it."""
    keys, expected = list(now), (key for key in before | now if key in now)
    positions = {key: index for index, key in enumerate(keys)}
    return next((keys[index:] for index, key in enumerate(expected) if positions[key] != index), [])


def _same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now) or isinstance(now, torch.Tensor):
        return False
    prints = Fingerprint(), Fingerprint()
    prints[0].add(before)
    prints[1].add(now)
    pairs = zip(prints[0].objects, prints[1].objects)
    return prints[0].items == prints[1].items and all(a is b for a, b in pairs if isinstance(a, torch.Tensor))


class Writes:
    """The entries that the traced code may have written to, each with the line."""

    def __init__(self) -> None:
        self.is_alone = is_only_thread()
        self._lines: dict[tuple[int, Any], Location] = {}

    def is_own(self, ref: StateRef, key: Any) -> bool:
        is_private = isinstance(ref.owner, _PER_THREAD) or _is_fake(ref.owner)
        if self.is_alone or is_private or self.line_of(ref, key) is not None:
            return True
        # To read a defaultdict can add an empty entry.
        return isinstance(ref.owner, defaultdict) and type(value := ref.owner.get(key)) in _EMPTY and not value

    def line_of(self, ref: StateRef, key: Any) -> Location | None:
        holders = (CellType,) if type(ref.owner) is CellType else (ref.entries, ref.owner)
        found = (self._lines.get((id(holder), each)) for each in (key, _ANY) for holder in holders)
        return next(filter(None, found), None)

    def names_set_on(self, objects: Iterable[Any]) -> tuple[set[str], list[Any]]:
        """The names of the attributes that may have been set, and the objects on which any may have."""
        own = {id(each): each for each in objects}
        keys = [(own[holder], key) for holder, key in self._lines if holder in own]
        return {key for _, key in keys if type(key) is str}, [each for each, key in keys if key is _ANY]

    def note_instruction(self, write: StateWrite, frame: FrameType, returned: list[Any]) -> None:
        """`returned` is what the calls on its line have given."""
        key: Any = _ANY if write.key is None else write.key
        if write.variable is not None and type(given := frame.f_locals.get(write.variable)) in (str, int):
            key = given
        if write.kind == "name":
            return self.note([frame.f_locals], key)
        if write.kind in ("global", "cell"):
            return self.note([frame.f_globals if write.kind == "global" else CellType], key)
        found = reachable([*variables(frame, write.names), *returned], write.names)
        if write.kind == "attribute":
            # A module's `__setattr__` is Python, and will show the key.
            found = [each for each in found if key is not _ANY or not issubclass(type(each), nn.Module)]
            self.note([*found, *(vars(each) for each in found if type(each).__dictoffset__)], key)
        else:
            kinds = CONTAINERS if write.kind == "item" else (list, set, deque)
            self.note([each for each in found if issubclass(type(each), kinds) and type(each) is not list], key)
            self.note([each for each in found if issubclass(type(each), (list, *ARRAYS))])

    def note_held(self, objects: list[Any]) -> None:
        """A mutator that the model holds may be called from C."""
        for each in objects:
            function = each.func if type(each) is partial else each
            if type(function) is BuiltinMethodType and function.__name__ in (*MUTATORS, "setattr"):
                self.note(reachable(contents_of(each), ()))

    def note_method(self, receiver: Any, name: str) -> None:
        # A view writes to its base.
        written = reachable([receiver], ()) if isinstance(receiver, ARRAYS) else [receiver]
        self.note(written, len(receiver) if name == "append" and type(receiver) is list else _ANY)

    def note(self, holders: list[Any], key: Any = _ANY) -> None:
        if holders:
            line = running_line()
            self._lines.update(((id(holder), key), line) for holder in holders)
