"""The allow-list: the C functions and the objects whose behaviour guards cover. To use any other is a graph break."""

from __future__ import annotations

import bdb
import datetime
import decimal
import enum
import inspect
import io
import logging
import multiprocessing.queues
import queue
import random
import re
import socket
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar, Token
from types import CodeType, FrameType, MethodType, ModuleType
from typing import Any

import numpy
import torch
from torch import nn

from apir.frontend.guards.attribute_reads import is_taking_notes
from apir.frontend.guards.bytecode import (
    CodeInfo,
    NameLoad,
    attributes_named,
    contents_of,
    reachable,
    tables_of,
    variables,
)
from apir.frontend.guards.checks import Query, Read
from apir.frontend.guards.fingerprint import ATOMS, has_hidden_state, is_namespace
from apir.frontend.structure import READ_BY_NAME, is_internal, is_opaque, per_class
from apir.frontend.user_code import CodeOrigin, is_followed_module, is_user_module, origin_of_frame

SENDS = "it prints, or writes to a file or queue. Return the value, and do that outside"
LOCKS = "it takes a lock, which a program would not. Take it outside the model"
LOGS = "it logs. Return the value, and log it outside"
DRAWS_ENTROPY = (
    "it takes random numbers from the operating system, which would be frozen at their first values. "
    "Draw them outside the model and pass them in, or use torch's"
)
GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, numpy.random.BitGenerator)
PYTHONS = random.random.__self__  # type: ignore[attr-defined]
_PURE_MODULES = {
    "builtins", "math", "cmath", "_operator", "_functools", "itertools", "_collections", "_abc", "_bisect", "_heapq",
    "_struct", "_sre", "_string", "_codecs", "_json", "_warnings", "_weakref", "_contextvars", "_typing", "_statistics",
    "_hashlib", "_blake2", "_md5", "_sha1", "_sha2", "_sha256", "_sha512", "binascii", "zlib", "unicodedata", "numpy",
    "_decimal", "_opcode", "_csv",
}  # fmt: skip
_IMPURE_NAMES = {"print", "input", "open", "breakpoint", "globals", "fromfile", "tofile", "dump", "now", "utcnow"}
_IMPURE_NAMES |= {"today", "locked", "manual_seed", "seed", "initial_seed"}
_PURE_FUNCTIONS = {
    "sys": {"exc_info", "exception", "intern", "getrecursionlimit", "getsizeof", "_getframe", "is_finalizing", "audit"},
    "_thread": {"allocate_lock"},
    "posix": {"fspath", "_path_normpath", "cpu_count"},
}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_VALUES = (
    *ATOMS, float, complex, type(...), type(NotImplemented), type, enum.Enum, decimal.Decimal, re.Pattern, re.Match,
    datetime.date, datetime.time, datetime.timedelta, numpy.dtype, numpy.ufunc, BaseException, inspect.Signature,
    CodeType, types.GenericAlias, types.UnionType, types.GetSetDescriptorType, types.MemberDescriptorType,
    types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType,
    torch.jit.ScriptFunction, Token, logging.Logger, *_LOCKS, torch.layout, torch.memory_format, torch.qscheme,
    torch.finfo, torch.iinfo,
)  # fmt: skip
"""Nothing about them changes, or nothing that a model can compute with."""
_PURE_RECEIVERS = (
    *_VALUES, tuple, list, dict, set, frozenset, deque, OrderedDict, defaultdict, slice, bytearray, super, property,
    numpy.ndarray, numpy.generic, torch.Tensor, ContextVar, types.GeneratorType, types.MappingProxyType,
    type({}.keys()), type({}.items()),
)  # fmt: skip
_FUNCTION_PARTS = ("cython_function_or_method", "_ArrayFunctionDispatcher", "_tuplegetter", "PyCapsule")
_SENDING_NAMES = ("write", "writelines", "writerow", "writerows", "send", "sendall", "sendto", "put", "put_nowait")
_CHANNELS = (io.IOBase, socket.socket, queue.SimpleQueue)
_WAITS = "it waits for another thread, or takes from a queue. Pass the item in as an argument"
BREAKING_CODE = {
    **{id(each.__code__): SENDS for each in (queue.Queue.put, multiprocessing.queues.Queue.put, torch.save)},
    **{id(each.__code__): _WAITS for each in (queue.Queue.get, threading.Condition.wait, threading.Thread.start)},
    id(bdb.Bdb.set_trace.__code__): "it starts the debugger",
}
"""By `id`."""
_TORCH_STATE = re.compile("[Mm]emory(?!_format)|[Rr]ng|RNG")
_TORCH_SETTER = re.compile("_?set_(?!.*(grad|autocast|sdp|view_replay|multithreading|dispatch|torch_function|dtype))")
"""Those that a trace follows are left out."""
_TORCH_GETTER = re.compile("_?(cuda_)?(get|is)[_A-Z](?!grad_enabled|inference_mode|autocast|tracing)")
_EXCUSED = ("logging", "warnings", "_py_warnings", "importlib", "_frozen_importlib", "linecache", "platform")
_SYSTEM = ("posix", "nt", "io", "_io", "_socket", "_posixsubprocess", "_signal", "_sqlite3", "_thread")
_ONLY_ASK = ("fspath", "stat", "lstat", "getcwd", "getpid", "urandom", "get_ident", "acquire", "release", "__exit__")


def problem_with_call(function: Any) -> str | None:
    """Why a trace cannot stand for a call of this C function."""
    name, receiver = function.__name__, function.__self__
    if name not in _IMPURE_NAMES and isinstance(receiver, _PURE_RECEIVERS):
        return None
    module = str(function.__module__ or type(receiver).__module__)
    if isinstance(receiver, GENERATORS):
        return DRAWS_ENTROPY if isinstance(receiver, random.SystemRandom) else None
    if isinstance(receiver, torch.Generator):
        return "it seeds a random generator, or reads its state. Do that outside the model"
    if name == "urandom":
        return DRAWS_ENTROPY
    if name == "print" or (name in _SENDING_NAMES and (isinstance(receiver, _CHANNELS) or "row" in name)):
        return SENDS
    package = module.partition(".")[0]
    is_pure = package in _PURE_MODULES or name in _PURE_FUNCTIONS.get(module, ())
    is_setter = isinstance(receiver, ModuleType) and _TORCH_SETTER.match(name)
    is_pure |= package == "torch" and not (is_setter or _TORCH_STATE.search(name) or isinstance(receiver, torch.Event))
    # A method of `object`, bound to an instance of a class that is written in Python.
    is_pure |= function.__module__ is None and name.startswith("__") and hasattr(object, name)
    if is_pure and name not in _IMPURE_NAMES:
        return None
    called = function.__qualname__ if function.__module__ in (None, "builtins") else f"{module}.{name}"
    return f"it calls {called}(), whose result or effect apir cannot check. Do that outside, and pass the value in"


def is_setting_of_torch(function: Any) -> bool:
    """Whether it may read a global setting other than those of `ambient_modes`. A guard can then call it again."""
    return str(function.__module__).startswith("torch") and bool(_TORCH_GETTER.match(function.__name__))


def is_excused(frame: FrameType | None) -> bool:
    """Whether the call is a library's own business, such as the time in a warning, and none of the model's."""
    is_torchs = frame is not None and str(frame.f_globals.get("__name__")).startswith("torch")
    while frame is not None and (source := origin_of_frame(frame)) is not CodeOrigin.USER:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _EXCUSED:
            return True
        if source is CodeOrigin.INTERNAL and not is_torchs and not is_taking_notes(frame):
            return True
        frame = frame.f_back
    return False


def may_act(function: Any) -> bool:
    """Whether it is unsafe to call with made-up values, or on a path that the real call may not take."""
    module = function.__module__ or type(function.__self__).__module__
    return (
        function.__name__ in ("input", "breakpoint")
        or module.startswith("torch")
        or (module in _SYSTEM and function.__name__ not in _ONLY_ASK)
    )


def problem_with_object(value: Any) -> str | None:
    """Why a trace cannot stand for code that uses an object from before the call."""
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        return problem_with_call(value)
    if kind in _LOCKS:
        return LOCKS
    if kind.__name__ == "cython_function_or_method" and value.__module__ == "numpy.random":
        return None if value is numpy.random.default_rng else _problem_with_class(numpy.random.RandomState)
    if kind is dict and is_namespace(value):
        return "it looks a name up in sys.modules or in a dict of globals. Import it, or pass it in"
    return _problem_with_class(kind)


@per_class
def _problem_with_class(kind: Any) -> str | None:
    if issubclass(kind, random.SystemRandom):
        return DRAWS_ENTROPY
    if issubclass(kind, GENERATORS):
        return (
            f"it draws {'Python' if issubclass(kind, random.Random) else 'NumPy'}'s random numbers, which would be "
            "frozen at their first values. Draw them outside the model and pass them in, or use torch's"
        )
    if issubclass(kind, io.IOBase):
        return "it reads or writes to a file. Do that outside the model"
    is_hidden, is_iterator = has_hidden_state(kind), issubclass(kind, Iterator) and kind not in weakref.ProxyTypes
    if is_iterator and (is_hidden or not is_user_module(kind.__module__)):
        return "it advances an iterator that outlives the call. Pass the item in as an argument"
    is_function = kind.__name__ in _FUNCTION_PARTS or kind.__module__ == "pybind11_builtins"
    is_known = kind is object or is_function or issubclass(kind, (*_VALUES, ModuleType, *READ_BY_NAME))
    if not is_hidden or is_known or is_internal(kind) or hasattr(kind, "__members__") or kind.__module__ == "typing":
        return None
    return f"it uses a {kind.__name__}, whose state apir cannot check. Read it outside the model, and pass the value in"


class UnguardableObjects:
    """Objects that no guard covers, such as iterators and shared memory. The model may hold them, but not use them."""

    def __init__(self) -> None:
        self._problems: dict[int, str] = {}
        """By `id`, for each such object and for whatever gives one to code that names nothing."""
        self._names: set[str] = set()
        """Those of the attributes, keys and globals that hold one of these."""
        self._objects: list[Any] = []
        self._scanned = self._reads = 0

    def __bool__(self) -> bool:
        return bool(self._problems)

    def problem_with(self, value: Any) -> str | None:
        if self and type(value) in (tuple, MethodType):  # These are made anew, so no fingerprint lists them.
            return next((x for x in map(self.problem_with, contents_of(value)) if x and x is not LOCKS), None)
        return self._problems.get(id(value))

    def adopt(self, objects: list[Any], reads: Iterable[Read | Query]) -> None:
        self._objects += objects
        if found := {id(each): problem for each in objects if (problem := problem_with_object(each))}:
            self._problems |= found
            self._scanned = self._reads = 0
        if not self:
            return
        fresh, self._scanned = self._objects[self._scanned :], len(self._objects)
        holders, known = [(each, held) for each in reversed(fresh) if (held := _given_freely(each))], 0
        while known != len(self._problems):
            known = len(self._problems)
            for each, held in holders:
                if id(each) not in self._problems and (problem := self.problem_with(held)):
                    self._problems[id(each)] = problem
        for each in (each for each in fresh if not is_opaque(type(each))):
            for entries in [each] if type(each) is dict else _own_tables(each):
                self._names.update(key for key, value in list(entries.items()) if self.problem_with(value))
        reads = list(reads)
        self._names.update(
            x.names[-1] for x in reads[self._reads :] if type(x) is Read and self.problem_with(x.value())
        )
        self._reads = len(reads)

    def names_in(self, frame: FrameType, found: CodeInfo) -> set[str]:
        """Those by which a function that is starting may come to one."""
        own = {name for name, value in frame.f_locals.items() if self.problem_with(value)}
        return (own | self._names) & found.loaded

    def held_by(self, owners: Iterable[Any]) -> Any:
        """One among their attributes, or None."""
        held = (each for owner in owners for entries in _own_tables(owner) for each in list(entries.values()))
        return next((each for each in held if self.problem_with(each) not in (None, LOCKS)), None)

    def used_by(self, load: NameLoad, frame: FrameType, found: CodeInfo, returned: list[Any]) -> Any:
        """The one that the instruction is about to load, or None. `returned` is what calls on its line gave."""
        if load.owner == ():
            values = variables(frame, load.names)
        else:
            if load.owner is None:
                near = reachable([*variables(frame, found.loaded), *returned], found.names)
                owners = [each for each in near if not isinstance(each, ModuleType)]
            else:
                owners = variables(frame, load.owner[:1])
                for name in load.owner[1:]:
                    owners = [each for owner in owners for each in attributes_named(owner, (name,))] + returned
            values = [value for owner in owners for value in attributes_named(owner, load.names)]
            values += [each[name] for each in owners if type(each) is dict for name in load.names if name in each]
        # The key that follows is a load of its own.
        values = [each for each in values if not (load.is_indexed and type(each) is dict) or problem_with_object(each)]
        return next((each for each in values if self.problem_with(each)), None)


def _own_tables(value: Any) -> list[dict[str, Any]]:
    return [each for each in tables_of(value) if type(each) is dict]


def _given_freely(value: Any) -> tuple[Any, ...]:
    """A library's methods are not followed, so they may hand out any attribute of their object."""
    kind = type(value)
    is_plain = kind.__module__ in ("builtins", "types", "argparse") or issubclass(kind, nn.Module)
    if is_plain or is_opaque(kind) or is_followed_module(kind.__module__):
        return tuple(contents_of(value))
    return *contents_of(value), *(each for entries in _own_tables(value) for each in entries.values())
