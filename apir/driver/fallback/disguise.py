"""The Python that runs in eager fallback must not be able to tell that its tensors are sharded."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from apir.frontend.guards.builtin_overrides import BuiltinOverrides, uncompiled_type
from apir.frontend.patches import as_uncompiled
from apir.frontend.torch_internals import restore_forgotten_arguments
from apir.frontend.user_code import is_user_file

_ASK_FOR_TYPES = frozenset({"type", "__class__"})


class Disguise(TorchFunctionMode):
    """Each function that uses `type` gets one for which a sharded tensor is an ordinary one.

    It finds them by tracing. As a mode it stops that inside ops, where most of the Python that runs is apir's own.
    """

    @contextmanager
    def worn(self) -> Iterator[None]:
        self._caller = sys._getframe(2)  # Past `contextmanager`.
        self._put_on()
        try:
            with self:
                yield
        finally:
            self._take_off()
            del self._caller, self._tracer

    @contextmanager
    def lifted(self) -> Iterator[None]:
        self._take_off()
        try:
            yield
        finally:
            self._put_on()

    def _put_on(self) -> None:
        self._patches, self._debugger, self._tracer = ExitStack(), sys.gettrace(), self._on_call
        self._patches.enter_context(as_uncompiled())
        self._builtins = self._patches.enter_context(BuiltinOverrides({"type": uncompiled_type}))
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._caller:
            self._install_for(frame)
            frame = frame.f_back
        sys.settrace(self._tracer)

    def _take_off(self) -> None:
        if sys.gettrace() is self._tracer:
            sys.settrace(self._debugger)
        self._patches.close()

    def _on_call(self, frame: FrameType, event: Any, arg: Any) -> Any:
        self._install_for(frame)
        return self._debugger and self._debugger(frame, event, arg)

    def _install_for(self, frame: FrameType) -> None:
        if not _ASK_FOR_TYPES.isdisjoint(frame.f_code.co_names) and is_user_file(frame.f_code.co_filename):
            self._builtins.install_for(frame.f_code, frame.f_globals)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        restore_forgotten_arguments(function, kwargs := kwargs or {})
        if sys.gettrace() is not self._tracer:
            return function(*args, **kwargs)
        sys.settrace(self._debugger)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(self._tracer)
