"""The model's Python must not be able to tell that its tensors are sharded."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from apir.frontend.patches import as_uncompiled
from apir.frontend.shadows import Shadows, uncompiled_type
from apir.frontend.sources import is_user_file
from apir.frontend.torch_internals import restore_forgotten_arguments

_ASK_FOR_TYPES = frozenset({"type", "__class__"})


@contextlib.contextmanager
def disguised() -> Iterator[None]:
    """Each function that uses `type` gets one for which a sharded tensor is a plain one."""
    with as_uncompiled(), Shadows({"type": uncompiled_type}) as shadows:
        debugger = sys.gettrace()

        def on_call(frame: FrameType, event: Any, arg: Any) -> Any:
            if not _ASK_FOR_TYPES.isdisjoint(frame.f_code.co_names) and is_user_file(frame.f_code.co_filename):
                shadows.cast_over(frame.f_code, frame.f_globals)
            return debugger and debugger(frame, event, arg)

        sys.settrace(on_call)
        try:
            with _UntracedOps(on_call, debugger):
                yield
        finally:
            if sys.gettrace() is on_call:
                sys.settrace(debugger)


class _UntracedOps(TorchFunctionMode):
    """Most of the Python that runs is apir's own, inside ops, and tracing would slow it down."""

    def __init__(self, tracer: Any, debugger: Any) -> None:
        super().__init__()
        self._tracer, self._debugger = tracer, debugger

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        restore_forgotten_arguments(function, kwargs := kwargs or {})
        if sys.gettrace() is not self._tracer:
            return function(*args, **kwargs)
        sys.settrace(self._debugger)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(self._tracer)
